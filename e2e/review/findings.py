"""Compares two releases of the engine, in the places where the product depends on it."""

from collections.abc import Iterator, Mapping

from e2e.review import ours
from e2e.review.source import Source

# Their fields are the keys of `engine`, and the flags that are not spelled out.
_SETTINGS = (
    "DeployConfig",
    "StageDeployConfig",
    "OmniEngineArgs",
    "OmniDiffusionConfig",
    "DiffusionParallelConfig",
    "OmniDiffusionSamplingParams",
    "FrontendArgs",
)


def findings(old: Source, new: Source) -> dict[str, list[str]]:
    """The lines to read, by heading."""
    return {
        "Hooked functions whose code changed": list(_changed_hooks(old, new)),
        "Methods of the connector's base class": list(_connector_methods(old, new)),
        "Routes": list(_routes(old, new)),
        "Flags": _changes(old.flags(), new.flags()),
        "Keys": [
            f"{name}.{line}" for name in _SETTINGS for line in _changes(old.fields(name), new.fields(name))
        ],
        "Profiles": _changes(old.profiles(), new.profiles()),
    }


def _changed_hooks(old: Source, new: Source) -> Iterator[str]:
    before, after = ours.hooked(old), ours.hooked(new)
    for name in sorted(before | after):
        if name not in after:
            yield f"{name}: gone from {before[name].place}"
        elif name not in before:
            yield f"{name}: new at {after[name].place}"
        elif before[name].code != after[name].code:
            yield f"{name}: changed at {after[name].place}"


def _connector_methods(old: Source, new: Source) -> Iterator[str]:
    before, own = old.methods(ours.CONNECTOR_BASE), ours.connector_methods()
    for name, method in sorted(new.methods(ours.CONNECTOR_BASE).items()):
        if name.startswith("_") or name in ours.HARMLESS_METHODS:
            continue
        if name not in own:
            yield f"{name}: our connector lacks it, at {method.place}"
        elif name not in before:
            yield f"{name}: new at {method.place}, and our connector has it"


def _routes(old: Source, new: Source) -> Iterator[str]:
    before = old.routes()
    for path, place in sorted(new.routes().items()):
        if (kind := ours.route_class(path)) is None:
            yield f"{path}: has no class, at {place}"
        elif path not in before:
            yield f"{path}: new at {place}, and classed as {kind}"


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [
        f"{name}: {'gone' if name not in after else 'new' if name not in before else 'changed'}"
        for name in sorted({*before, *after})
        if name not in before or name not in after or before[name] != after[name]
    ]
