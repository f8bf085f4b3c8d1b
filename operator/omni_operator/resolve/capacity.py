"""What each stage needs of its GPUs and its node, from the catalog's sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog import cards, parallel
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.sizes import GIB, ModelSize, size_of
from omni_operator.resolve.engine_keys import MEMORY_SHARE
from omni_operator.resolve.pipeline import ResolvedStage, StageGroup
from omni_operator.resolve.review import Review
from omni_worker.contract.plan import Settings, StageKind
from omni_worker.contract.report import size_in_words

# Under these, each GPU holds a whole copy of the weights.
_COPYING_AXES: Final = ("ulysses_degree", "ring_degree", "allgather_degree", "cfg_parallel_size")
_CACHE_BYTES: Final = "kv_cache_memory_bytes"
# The process that drives one GPU, where the catalog has no figure for the stage.
_HOST_BYTES_PER_GPU: Final = 4 * GIB


def with_needs(
    groups: Sequence[StageGroup], spec: PipelineSpec, pipeline: Settings, review: Review
) -> tuple[StageGroup, ...]:
    size = size_of(spec.model)
    flags: Settings = {flag.partition("=")[0]: True for flag in spec.server.args if flag.startswith("--")}
    sized = []
    for group in groups:
        settings = {s.name: flags | pipeline | parallel.flattened(s.launch.engine) for s in group.stages}
        stages = tuple(_with_needs(stage, group, size, settings) for stage in group.stages)
        sized.append(replace(group, stages=stages))
        _check_named_gpus(sized[-1], spec, review)
    return tuple(sized)


def _sets(settings: Settings, word: str) -> bool:
    return any(word in key and "kv" not in key and value for key, value in settings.items())


def _weights_per_gpu(stage: ResolvedStage, size: ModelSize, settings: Settings) -> int:
    """A lower bound, and 0 where a setting makes the catalog's figure too high."""
    figure = size.gpu.get(stage.name)
    if figure is None or not stage.launch.devices or _sets(settings, "quant") or _sets(settings, "offload"):
        return 0
    copies = (
        1 if _sets(settings, "hsdp") else math.prod(parallel.degree(settings.get(a)) for a in _COPYING_AXES)
    )
    return figure.bytes * copies // len(stage.launch.devices)


def _with_needs(
    stage: ResolvedStage, group: StageGroup, size: ModelSize, settings: Mapping[str, Settings]
) -> ResolvedStage:
    own, devices = settings[stage.name], stage.launch.devices
    weights = {other.name: _weights_per_gpu(other, size, settings[other.name]) for other in group.stages}
    held = {
        s.name: (weights[s.name] + _fixed_cache(s, settings[s.name])) * s.launch.copies for s in group.stages
    }
    together = (sum(held[s.name] for s in group.stages if device in s.launch.devices) for device in devices)
    least = max(*together, weights[stage.name] / _share(stage, own), 0)
    measured = size.host.get(stage.name)
    host = max(measured.bytes if measured else 0, _HOST_BYTES_PER_GPU) * len(devices)
    if _sets(own, "offload") and (offloaded := size.gpu.get(stage.name) or size.download):
        host += offloaded.bytes
    launch = stage.launch.model_copy(update={"least_gpu_bytes": math.ceil(least) or None})
    return replace(stage, launch=launch, gpu_weight_bytes=weights[stage.name], host_bytes=host)


def _fixed_cache(stage: ResolvedStage, settings: Settings) -> int:
    """A cache of a stated size is taken whatever the stage's share of the GPU is."""
    size = settings.get(_CACHE_BYTES)
    return size if isinstance(size, int) and stage.launch.kind is StageKind.AUTOREGRESSIVE else 0


def _share(stage: ResolvedStage, settings: Settings) -> float:
    """An autoregressive stage makes its cache from what its weights leave of this share of a GPU."""
    if stage.launch.kind is not StageKind.AUTOREGRESSIVE or settings.get(_CACHE_BYTES):
        return 1
    share = settings.get(MEMORY_SHARE, load_catalog().default_memory_share)
    return share if isinstance(share, int | float) and 0 < share <= 1 else 1


def neediest(group: StageGroup) -> ResolvedStage:
    return max(group.stages, key=lambda stage: (stage.launch.least_gpu_bytes or 0, stage.gpu_weight_bytes))


def need_in_words(stage: ResolvedStage) -> str:
    least, weights = size_in_words(stage.launch.least_gpu_bytes or 0), size_in_words(stage.gpu_weight_bytes)
    why = "" if least == weights or not stage.gpu_weight_bytes else f" (its own weights take {weights})"
    return f"{stage.name} needs {least} on each GPU{why}"


def _named_gpus(group: StageGroup) -> Iterator[tuple[str, str, int | None]]:
    """The field, what it names, and the memory of that."""
    gpu = group.gpu
    for product in gpu.products or ():
        yield "products", product, cards.memory_of(product)
    if gpu.resource_name:
        yield "resourceName", gpu.resource_name, cards.memory_of(gpu.resource_name)
    if gpu.min_memory is not None and not gpu.products:
        yield "minMemory", "the smallest GPU that it admits", int(parse_quantity(gpu.min_memory))


def _check_named_gpus(group: StageGroup, spec: PipelineSpec, review: Review) -> None:
    """Only a warning, as the figures are from other runs, and the worker asks the GPU itself."""
    stage = neediest(group)
    own = next((n for n, entry in enumerate(spec.stages) if entry.gpu and entry.gpu == stage.spec.gpu), None)
    for field, name, memory in _named_gpus(group):
        if memory is not None and memory < (stage.launch.least_gpu_bytes or 0):
            is_own = own is not None and stage.spec.gpu and field in stage.spec.gpu.to_manifest()
            review.warn(
                f"spec.stages[{own}].gpu.{field}" if is_own else f"spec.gpu.{field}",
                f"{need_in_words(stage)}, and {name} has {size_in_words(memory)}",
                f"Name a larger GPU, give {stage.name} more gpus, or use a quantized model",
            )
