"""Where a revision's pods find their model, and what they download to."""

import math
from pathlib import PurePosixPath
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.quantity import parse_quantity
from omni_operator.api.sources import SourceKind, parse_source
from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog.sizes import GIB, size_of
from omni_operator.render import volumes
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_worker.contract.plan import Model, NodeCache

CACHE_PREPARER: Final = "prepare-cache"
# For compiled code and logs.
_SCRATCH_BYTES: Final = 2 * GIB
_OWN_CACHE_VARIABLES: Final = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")


def downloads(resolved: ResolvedPipeline) -> bool:
    source = parse_source(resolved.spec.model)
    return not resolved.spec.offline if source.is_on_a_hub else resolved.fetches


def downloads_to_pod(resolved: ResolvedPipeline) -> bool:
    """Whether weights go to the pod's own disk. A hub cache that the user moved counts as a volume."""
    spec = resolved.spec
    stated = spec.model_dump_json(include={"stages", "pod_template"})
    has_cache = spec.cache.models or spec.cache.node or any(f'"{n}"' in stated for n in _OWN_CACHE_VARIABLES)
    return downloads(resolved) and not has_cache


def shares_within_pod(resolved: ResolvedPipeline) -> bool:
    """The containers of a one-pod instance download once between them."""
    return resolved.one_pod and len(resolved.groups) > 1 and downloads_to_pod(resolved)


def disk_request(resolved: ResolvedPipeline, *, is_first_container: bool) -> int | None:
    """None for a model of unknown size."""
    download = size_of(resolved.spec.model).download
    if download is None:
        return None
    weights = download.bytes if is_first_container and downloads_to_pod(resolved) else 0
    return math.ceil(weights / GIB) * GIB + _SCRATCH_BYTES


def planned_model(resolved: ResolvedPipeline) -> Model:
    spec, node = resolved.spec, resolved.spec.cache.node
    source = parse_source(spec.model)
    names = {
        SourceKind.HUB: source.location,
        SourceKind.MODELSCOPE: f"{source.scheme}://{source.location}",
        SourceKind.CLAIM: str(
            PurePosixPath(volumes.MODEL_DIR, source.location.partition("/")[2].lstrip("/"))
        ),
        SourceKind.IMAGE: volumes.MODEL_DIR,
    }
    return Model(
        source=names.get(source.kind, spec.model),
        revision=spec.model_revision or source.revision,
        offline=spec.offline,
        cache_dir=volumes.MODEL_CACHE_DIR if spec.cache.models or shares_within_pod(resolved) else None,
        compile_cache_dir=volumes.COMPILE_CACHE_DIR if spec.cache.compile else None,
        node_cache=NodeCache(path=volumes.NODE_CACHE_DIR, max_bytes=int(parse_quantity(node.max_size)))
        if node
        else None,
        fetch=resolved.fetches,
        image=spec.model if source.kind is SourceKind.IMAGE else None,
    )


def served_names(spec: PipelineSpec) -> tuple[str, ...]:
    """Empty leaves it to the worker, which takes the plan's source."""
    source = parse_source(spec.model)
    if spec.served_model_names or not source.scheme:
        return tuple(spec.served_model_names)
    return (source.location, spec.model) if source.is_on_a_hub else (spec.model,)


def cache_preparer(worker: Manifest) -> Manifest:
    """An init container that opens the node cache to the pod. It runs as root, who owns a new host folder."""
    resources = {
        part: amounts
        for part, stated in worker["resources"].items()
        if part != "claims"
        and (amounts := {name: stated[name] for name in ("cpu", "memory") if name in stated})
    }
    return {field: worker[field] for field in ("image", "imagePullPolicy") if field in worker} | {
        "name": CACHE_PREPARER,
        "command": ["omni-worker", "prepare-cache", volumes.NODE_CACHE_DIR],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": resources,
        "securityContext": {
            "runAsUser": 0,
            "runAsNonRoot": False,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [volumes.NODE_CACHE_MOUNT],
    }
