"""Checks a model's URI, and decides who reads it."""

import re
from collections.abc import Iterable
from typing import Final

from omni_operator.api.sources import SCHEMES, ModelSource, SourceKind, parse_source
from omni_operator.api.spec import OBJECT_NAME_PATTERN, PipelineSpec
from omni_operator.catalog.known_models import FAMILIES_THAT_OPEN_FILES
from omni_operator.catalog.model import Topology
from omni_operator.resolve.review import Review, brief
from omni_worker.contract.plan import Settings, StageKind

# The engine streams from this store too, and the worker has no client for it.
_AZURE: Final = "az"
_HUB_ID: Final = r"[\w.-]+(/[\w.-]+)?"
# What must follow the scheme, and an example of it.
_FORMS: Final = {
    SourceKind.HUB: (_HUB_ID, "OWNER/NAME"),
    SourceKind.MODELSCOPE: (_HUB_ID, "OWNER/NAME"),
    SourceKind.CLAIM: (OBJECT_NAME_PATTERN.strip("^$") + "(/.*)?", "CLAIM/FOLDER"),
    SourceKind.BUCKET: (r"[\w.-]+(/.*)?", "BUCKET/FOLDER"),
    SourceKind.IMAGE: (r"[\w.:/-]+(@sha256:[0-9a-f]{64})?", "REGISTRY/NAME:TAG"),
}
_CREDENTIALS: Final = re.compile(r"^[^/]*:[^@]*@(?!sha256:)|\?.*(signature|token|credential)", re.I)


def check_source(spec: PipelineSpec, review: Review) -> None:
    source = parse_source(spec.model)
    if source.scheme:
        _check_uri(source, review)
    if spec.model_revision and source.revision not in (None, spec.model_revision):
        review.refuse("spec.modelRevision", "differs from the revision in spec.model", "Keep one of them")
    elif spec.model_revision and source.scheme and not source.is_on_a_hub:
        review.warn("spec.modelRevision", f"does nothing for {source.scheme}://", "Remove it")
    if spec.storage_secret_ref and source.kind in (SourceKind.PATH, SourceKind.CLAIM, SourceKind.IMAGE):
        is_image = source.kind is SourceKind.IMAGE
        cure = "Use imagePullSecrets in spec.podTemplate" if is_image else "Remove it"
        review.warn("spec.storageSecretRef", "does nothing, as the model is mounted and not downloaded", cure)


def _check_uri(source: ModelSource, review: Review) -> None:
    """The URI is never quoted, as it may hold a secret."""
    if not source.is_on_a_hub and _CREDENTIALS.search(source.location):
        review.refuse("spec.model", "holds credentials", "Move them to the Secret of spec.storageSecretRef")
    elif source.kind is SourceKind.OTHER:
        if source.scheme != _AZURE:
            cure = (
                f"Give a hub id such as OWNER/NAME, a path, or one of {', '.join(f'{s}://' for s in SCHEMES)}"
            )
            review.doubt("spec.model", f"nothing reads {brief(source.scheme)}:// URIs", cure)
    else:
        pattern, example = _FORMS[source.kind]
        if not re.fullmatch(pattern, source.location, re.ASCII) or ".." in source.location.split("/"):
            review.refuse(
                "spec.model", f"is not a whole {source.scheme}:// URI", f"Write {source.scheme}://{example}"
            )


def worker_fetches(
    spec: PipelineSpec, topology: Topology, settings: Iterable[Settings], review: Review
) -> bool:
    """Whether the worker copies the model's URI to a disk. Otherwise the engine streams from it."""
    source = parse_source(spec.model)
    has_diffusion = any(stage.kind is StageKind.DIFFUSION for stage in topology.stages)
    needs_files = has_diffusion or topology.family in FAMILIES_THAT_OPEN_FILES
    if source.scheme == _AZURE and needs_files:
        cause = "the engine streams az://, but these stages need the model's files on a disk"
        review.warn("spec.model", cause, "Copy the model to a claim, and use pvc://")
    if source.kind is not SourceKind.BUCKET:
        return source.kind is SourceKind.MODELSCOPE
    stated = [*(str(each.get("load_format")) for each in settings), *spec.server.args]
    if any("runai_streamer" in text or "modelexpress" in text for text in stated):
        return False
    # With neither field set, keep streaming: the spec may date from when every URI was streamed.
    return needs_files or bool(spec.storage_secret_ref or spec.cache.node)
