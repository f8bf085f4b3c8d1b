"""Says a deploy file as overrides of a profile, and checks that they resolve back to the file."""

from collections.abc import Iterator

from omni_operator.api.base import Manifest
from omni_operator.catalog.deploy import merged, without_nulls
from omni_operator.catalog.profile import Profile
from omni_operator.resolve.engine_keys import MEMORY_SHARE
from omni_operator.resolve.pipeline import ResolvedPipeline


def overrides(wanted: Profile, base: Profile) -> Manifest:
    """Only sets values. A null could unset one, but `kubectl apply` does not keep nulls."""
    moved = any(stage.seat != base.stages[name].seat for name, stage in wanted.stages.items())
    one_pod = len({stage.seat.host for stage in wanted.stages.values()}) == 1
    entries = [_entry(name, wanted, base, moved, one_pod) for name in wanted.stages]
    options: Manifest = {}
    for edge, settings in wanted.wiring.items():
        options = merged(options, _changes(base.wiring.get(edge, {}), without_nulls(settings)))
    count = next(iter(wanted.stages.values())).replicas
    return _stated(
        {
            "replicas": count if one_pod and count > 1 else None,
            "streaming": None if wanted.streaming == base.streaming else wanted.streaming,
            "engine": _changes(base.settings, wanted.settings),
            "gpu": {"mps": wanted.mps} if wanted.mps or base.mps else None,
            "connector": _stated({"options": options}),
            "stages": [entry for entry in entries if entry.keys() != {"name"}],
        }
    )


def differences(wanted: Profile, resolved: ResolvedPipeline) -> Iterator[str]:
    engine = {key: value for key, value in resolved.engine.items() if key not in ("pipeline", "async_chunk")}
    if engine != wanted.settings:
        yield "The pipeline-wide settings differ."
    for stage in resolved.stages:
        own, now = wanted.stages[stage.name], stage.launch.engine
        for key in sorted(own.settings.keys() | now.keys()):
            if own.settings.get(key) != now.get(key):
                yield f"{key} of {stage.name} becomes {now.get(key)}, so that it fits on its GPUs."
        if {variable.name: variable.value for variable in stage.spec.env} != own.env:
            yield f"The env of {stage.name} differs."
    for edge in resolved.edges:
        options = wanted.wiring.get((edge.source, edge.target))
        if wanted.topology.needs_connector(edge.source, edge.target, streaming=wanted.streaming):
            options = options or {}
        if edge.wired != (options is not None):
            change = "now has a connector" if edge.wired else "has no connector of its own"
            yield f"The edge from stage {edge.source} to {edge.target} {change}, as in the engine's own file."
        elif edge.options != without_nulls(options or {}):
            yield f"The edge from stage {edge.source} to {edge.target} takes the options of the other edges."


def _is_alone(name: str, profile: Profile) -> bool:
    return sum(stage.seat.overlaps(profile.stages[name].seat) for stage in profile.stages.values()) == 1


def _entry(name: str, wanted: Profile, profile: Profile, moved: bool, one_pod: bool) -> Manifest:
    stage, base = wanted.stages[name], profile.stages[name]
    seat = stage.seat
    hosts = seat.host == name
    engine = _changes(base.settings, stage.settings)
    entry: Manifest = {"name": name}
    if moved:
        entry |= {"gpus": seat.host_gpus} if hosts else {"shareGpusWith": seat.host}
        if seat.host_gpus > 1 and (not hosts or seat.devices != tuple(range(seat.host_gpus))):
            entry["gpuIndices"] = list(seat.devices)
    if _is_alone(name, wanted) and not _is_alone(name, profile):
        # Pin the memory share, because the resolver raises it for a stage that now has its GPU to itself.
        engine |= {key: value for key, value in stage.settings.items() if key == MEMORY_SHARE}
    if hosts and not one_pod and stage.replicas != base.replicas:
        entry["replicas"] = stage.replicas
    if stage.copies != base.copies:
        entry["copies"] = stage.copies
    env = [{"name": key, "value": value} for key, value in stage.env.items() if base.env.get(key) != value]
    return entry | _stated({"engine": engine, "env": env})


def _changes(base: Manifest, wanted: Manifest) -> Manifest:
    return {
        key: _changes(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in wanted.items()
        if key not in base or base[key] != value
    }


def _stated(fields: Manifest) -> Manifest:
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}
