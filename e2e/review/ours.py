"""What the worker assumes of the engine, read from the worker's own source."""

import ast
from enum import StrEnum
from pathlib import Path

import omni_worker.engine
from e2e.review.source import Definition, Function, Source
from omni_worker.engine.api_rules import refuse_administration, state_on_one_head

CONNECTOR_BASE = "SharedMemoryConnector"
# Methods of the base class that use none of its state, so the connector can inherit them.
HARMLESS_METHODS = frozenset({"deserialize_obj", "serialize_obj"})

_HOOKS = Path(omni_worker.engine.__file__).parent
_OPEN_ROUTES = frozenset(Path(__file__).with_name("open-routes.txt").read_text().split())


class RouteClass(StrEnum):
    ADMINISTRATION = "administration"
    ONE_HEAD = "state on one head"
    OPEN = "open"


def route_class(path: str) -> RouteClass | None:
    if refuse_administration(path, exposed=False):
        return RouteClass.ADMINISTRATION
    if state_on_one_head("POST", path.replace("{response_id}", "resp_1")):
        return RouteClass.ONE_HEAD
    return RouteClass.OPEN if path in _OPEN_ROUTES else None


def connector_methods() -> set[str]:
    classes = (node for node in ast.walk(_parse(_HOOKS / "connector.py")) if isinstance(node, ast.ClassDef))
    connector = next(node for node in classes if node.name == "OperatorConnector")
    return {node.name for node in connector.body if isinstance(node, Function)}


def hooked(engine: Source) -> dict[str, Definition]:
    """The engine's functions that a hook file names in quotes, with their class if they have one."""
    found: dict[str, Definition] = {}
    for nodes in _hook_files():
        quoted = {
            node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
        }
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for name in sorted(quoted | attributes):
            found |= {f"{name}.{m}": own for m, own in engine.methods(name).items() if m in quoted}
        found |= {name: own for name in _wrapped(nodes, owner="module") for own in engine.named(name)}
    return found


def wrapped_names() -> set[str]:
    return {name for nodes in _hook_files() for name in _wrapped(nodes)}


def _wrapped(nodes: list[ast.AST], owner: str | None = None) -> list[str]:
    names = []
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name("around"), args=[first, ast.Constant(value=str(name))]):
                names += [name] if owner in (None, ast.unparse(first)) else []
    return names


def _hook_files() -> list[list[ast.AST]]:
    return [
        list(ast.walk(_parse(file))) for file in sorted(_HOOKS.glob("*.py")) if "around(" in file.read_text()
    ]


def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_text())
