"""Makes a stage's parallel sizes follow its GPUs, and refuses those that cannot."""

import math
from typing import Final

from omni_operator.catalog import parallel
from omni_operator.catalog.deploy import without_nulls
from omni_operator.catalog.load import load_catalog
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.review import Review, count_of
from omni_worker.contract.plan import Settings, StageKind

# These split one part of a diffusion model over GPUs that the stage already has.
WITHIN_WORLD: Final = ("vae_patch_parallel_size", "text_encoder_tp_size")
_SEQUENCE: Final = "sequence_parallel_size"
_NOT_WITH_HSDP: Final = parallel.axes(StageKind.AUTOREGRESSIVE)
_AUTO: Final = -1
_EXPERTS: Final = "enable_expert_parallel"


def fit_parallelism(
    stage: StageInput, settings: Settings, pipeline: Settings, gpus: int, review: Review
) -> Settings:
    stated = without_nulls(parallel.flattened(stage.entry.engine))
    fixed = {*stated, *pipeline.keys() - parallel.flattened(settings).keys()}
    world = max(gpus, 1)
    if stage.kind is StageKind.DIFFUSION and parallel.flattened(settings).get(parallel.HSDP):
        settings = _with(settings, _sharded(pipeline | settings, fixed, world))
        _check_hsdp(stage, pipeline | settings, world, review)
    elif parallel.world_size(pipeline | settings, stage.kind) != world:
        changes = _fitted(parallel.degrees(pipeline | settings, stage.kind), fixed, world)
        settings = _with(settings, changes)
    flat = parallel.flattened(settings)
    settings = _with(
        settings, {k: world for k in WITHIN_WORLD if k not in fixed and parallel.degree(flat.get(k)) > world}
    )
    _check(stage, pipeline | settings, gpus, review)
    return settings


def in_one_form(settings: Settings, pipeline: Settings) -> Settings:
    """For a diffusion model with no pipeline, the engine drops all flat sizes beside `parallel_config`."""
    nested = settings.get(parallel.NESTED)
    if not isinstance(nested, dict):
        return settings
    keys = load_catalog().diffusion_keys.nested[parallel.NESTED]
    flat = {key: value for key, value in (pipeline | settings).items() if key in keys}
    rest = {key: value for key, value in settings.items() if key not in keys}
    return rest | {parallel.NESTED: flat | without_nulls(nested)}


def _sharded(settings: Settings, fixed: set[str], world: int) -> dict[str, int]:
    """Under HSDP, the changes to the sizes that the user did not set, so that the shards fill the GPUs."""
    flat, degrees = parallel.flattened(settings), parallel.degrees(settings, StageKind.DIFFUSION)
    changes = {axis: 1 for axis in _NOT_WITH_HSDP if axis not in fixed and degrees[axis] > 1}
    if math.prod((degrees | changes).values()) not in (1, world):
        changes |= _fitted(degrees | changes, {*fixed, *_NOT_WITH_HSDP}, world)
    shards = max(world // parallel.degree(flat.get(parallel.SHARD_GROUPS)), 1)
    # The engine works the shards out only from other sizes.
    is_derived = math.prod((degrees | changes).values()) > 1 and flat.get(parallel.SHARDS) in (None, _AUTO)
    is_open = parallel.SHARDS not in fixed or flat.get(parallel.SHARDS) == _AUTO
    return changes | ({parallel.SHARDS: shards} if is_open and not is_derived else {})


def _check_hsdp(stage: StageInput, settings: Settings, world: int, review: Review) -> None:
    path, flat = f"{stage.path}.engine", parallel.flattened(settings)
    for key in (*_NOT_WITH_HSDP, _EXPERTS):
        if flat.get(key) is True or parallel.degree(flat.get(key)) > 1:
            review.doubt(f"{path}.{key}", f"cannot go with {parallel.HSDP}", "Keep one of them")
    groups, shards = parallel.degree(flat.get(parallel.SHARD_GROUPS)), flat.get(parallel.SHARDS, _AUTO)
    gpus = count_of(world, "GPU")
    if world % groups:
        review.refuse(f"{path}.{parallel.SHARD_GROUPS}", f"does not divide {gpus}", "Change it, or the gpus")
    elif shards not in (_AUTO, world // groups):
        cause = f"times {parallel.SHARD_GROUPS} is not the stage's {gpus}"
        review.refuse(f"{path}.{parallel.SHARDS}", cause, "Remove it, or set the stage's gpus to the product")


def _fitted(degrees: dict[str, int], fixed: set[str], world: int) -> dict[str, int]:
    """Changes to the sizes that the user left open: the profile's own axis takes up the difference."""
    free = [axis for axis, size in degrees.items() if axis not in fixed and size > 1]
    if not free and parallel.TENSOR not in fixed:
        free = [parallel.TENSOR]
    if not free:
        return {}
    first, *rest = free
    for changes in ({}, dict.fromkeys(rest, 1)):
        others = math.prod(size for axis, size in (degrees | changes).items() if axis != first)
        if world % others == 0:
            return changes | {first: world // others}
    return dict.fromkeys(free, 1)


def _with(settings: Settings, sizes: dict[str, int]) -> Settings:
    nested = settings.get(parallel.NESTED)
    if not sizes or not isinstance(nested, dict):
        return {**settings, **sizes}
    # The engine derives the sequence size, so the profile's would only be stale.
    kept = {key: value for key, value in nested.items() if key != _SEQUENCE}
    flat = {key: value for key, value in settings.items() if key not in sizes}
    return {**flat, parallel.NESTED: {**kept, **sizes}}


def _check(stage: StageInput, settings: Settings, gpus: int, review: Review) -> None:
    path = f"{stage.path}.engine"
    degrees = parallel.degrees(settings, stage.kind)
    world = parallel.world_size(settings, stage.kind)
    flat = parallel.flattened(settings)
    is_talker = stage.kind is StageKind.AUTOREGRESSIVE and bool(stage.base.topology.inputs)
    if degrees[parallel.PIPELINE] > 1 and (is_talker or stage.kind is StageKind.GENERATION):
        reason = (
            "its input hook runs on every rank" if is_talker else "its runner passes nothing between ranks"
        )
        cure = "Use tensor parallelism or replicas, and set pipeline_parallel_size only on stages that can"
        review.doubt(
            f"{path}.{parallel.PIPELINE}", f"{stage.name} cannot do pipeline parallelism: {reason}", cure
        )
    if gpus and world != gpus and not (flat.get(parallel.HSDP) and math.prod(degrees.values()) == 1):
        product = " x ".join(f"{axis} {size}" for axis, size in degrees.items() if size > 1)
        need = f"the parallel sizes ({product or 'all 1'}) need {count_of(world, 'GPU')}"
        cause = f"{need}, but {stage.name} has {gpus}"
        review.refuse(path, cause, f"Set its gpus to {world}, or make the sizes multiply to {gpus}")
    for key in WITHIN_WORLD:
        if parallel.degree(flat.get(key)) > world:
            review.refuse(f"{path}.{key}", f"is above the stage's {count_of(world, 'GPU')}", "Lower it")
    for key, value in stage.entry.engine.items():
        if value is not None and key != parallel.NESTED and key in degrees and flat.get(key) != value:
            review.refuse(f"{path}.{key}", f"differs from {parallel.NESTED}.{key}", "Keep one of them")
    if stage.kind is StageKind.DIFFUSION:
        _check_sequence_parallelism(stage, degrees, review)


def _check_sequence_parallelism(stage: StageInput, degrees: dict[str, int], review: Review) -> None:
    split, gathered = degrees["ulysses_degree"] * degrees["ring_degree"], degrees["allgather_degree"]
    rivals = ["ring_degree"] if load_catalog().gathers_beside_ulysses else ["ulysses_degree", "ring_degree"]
    if gathered > 1 and any(degrees[rival] > 1 for rival in rivals):
        cause = f"cannot go with {' or '.join(rivals)}"
        review.doubt(f"{stage.path}.engine.allgather_degree", cause, "Keep one of them")
    if parallel.flattened(stage.entry.engine).get(_SEQUENCE) not in (None, split * gathered):
        cause = "is ignored: the engine derives it from ulysses_degree, ring_degree and allgather_degree"
        review.refuse(f"{stage.path}.engine.{_SEQUENCE}", cause, "Set one of those instead")
