"""Reads a release of the engine as text. Nothing of it is imported, so it needs none of its dependencies."""

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import yaml

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

_PACKAGES = ("vllm", "vllm_omni")
_TOP_LEVEL_NAME = re.compile(r"^(?:class|def|async def) (\w+)", re.MULTILINE)
_ROUTE_METHODS = frozenset(
    {"add_api_route", "add_api_websocket_route", "api_route", "websocket"}
    | {"delete", "get", "patch", "post", "put"}
)
# The servers that `vllm serve --omni` can start, and the routes that a model adds to them.
_SERVER_CODE = re.compile(r"vllm/entrypoints/(?!launchers/dp_)|vllm_omni/(?!experimental/)")
_FLAG_CODE = re.compile(
    r"vllm/engine/|vllm/entrypoints/(cli/serve|launchers|openai)|vllm_omni/entrypoints/cli/serve"
)


class Definition(NamedTuple):
    # Such as vllm_omni/engine/orchestrator.py:812.
    place: str
    node: ast.ClassDef | Function

    @property
    def code(self) -> str:
        """Without what cannot change how it runs: comments, layout and the docstring."""
        body = self.node.body[1:] if ast.get_docstring(self.node) else self.node.body
        signature = [] if isinstance(self.node, ast.ClassDef) else [self.node.args]
        return "\n".join(map(ast.unparse, [*self.node.decorator_list, *signature, *body]))


class Source:
    def __init__(self, site_packages: Path) -> None:
        self._root = site_packages
        self._tree = cache(lambda file: ast.parse(self._texts[file]))

    def named(self, name: str) -> list[Definition]:
        """The top-level classes and functions."""
        return [
            Definition(f"{file}:{node.lineno}", node)
            for file in self._files_by_name.get(name, ())
            for node in self._tree(file).body
            if isinstance(node, ast.ClassDef | Function) and node.name == name
        ]

    def methods(self, class_name: str) -> dict[str, Definition]:
        """With the inherited ones."""
        return {
            node.name: Definition(f"{owner.place.partition(':')[0]}:{node.lineno}", node)
            for owner in reversed(self._lineage(class_name))
            for node in owner.node.body
            if isinstance(node, Function)
        }

    def fields(self, class_name: str) -> dict[str, str]:
        """Each field of a dataclass, with its default."""
        return {
            ast.unparse(node.target): ast.unparse(node.value) if node.value else ""
            for owner in reversed(self._lineage(class_name))
            for node in owner.node.body
            if isinstance(node, ast.AnnAssign)
        }

    def routes(self) -> dict[str, str]:
        """Where each path is declared."""
        found = {}
        for file, call, path in self._calls(_SERVER_CODE, re.compile("fastapi"), "/"):
            if isinstance(call.func, ast.Attribute) and call.func.attr in _ROUTE_METHODS:
                prefix = re.search(r'APIRouter\(\s*prefix="([^"]+)"', self._texts[file])
                found[f"{prefix[1] if prefix else ''}{path}"] = f"{file}:{call.lineno}"
        return found

    def flags(self) -> dict[str, str]:
        """Each flag that is spelled out, with its default. The others are made from fields."""
        return {
            flag: next((ast.unparse(each.value) for each in call.keywords if each.arg == "default"), "")
            for _, call, flag in self._calls(_FLAG_CODE, re.compile("add_argument"), "--")
            if isinstance(call.func, ast.Attribute) and call.func.attr == "add_argument"
        }

    def profiles(self) -> dict[str, object]:
        files = sorted((self._root / "vllm_omni" / "deploy").glob("*.yaml"))
        return {file.stem: yaml.safe_load(file.read_text()) for file in files}

    def _lineage(self, class_name: str, seen: frozenset[str] = frozenset()) -> list[Definition]:
        """The class, and then its bases."""
        found = []
        for own in () if class_name in seen else self.named(class_name):
            if isinstance(own.node, ast.ClassDef):
                bases = (ast.unparse(base).rpartition(".")[2] for base in own.node.bases)
                found += [own, *(each for base in bases for each in self._lineage(base, seen | {class_name}))]
        return found

    def _calls(
        self, files: re.Pattern[str], mention: re.Pattern[str], start: str
    ) -> Iterator[tuple[str, ast.Call, str]]:
        """Each call whose first argument is a text with that start."""
        for file, text in self._texts.items():
            if files.match(file) and mention.search(text):
                for node in ast.walk(self._tree(file)):
                    match node:
                        case ast.Call(args=[ast.Constant(value=str(first)), *_]) if first.startswith(start):
                            yield file, node, first

    @cached_property
    def _texts(self) -> dict[str, str]:
        files = (file for package in _PACKAGES for file in sorted((self._root / package).rglob("*.py")))
        return {str(file.relative_to(self._root)): file.read_text() for file in files}

    @cached_property
    def _files_by_name(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        for file, text in self._texts.items():
            for name in set(_TOP_LEVEL_NAME.findall(text)):
                files.setdefault(name, []).append(file)
        return files
