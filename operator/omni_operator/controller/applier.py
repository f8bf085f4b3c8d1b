"""Carries out the writes of one pipeline or router, and keeps the cache abreast of them."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.controller import drift, kinds
from omni_operator.controller.cache import Cache
from omni_operator.controller.client import ApiError, Client
from omni_operator.controller.entry import Entry, Key, controller_of, is_root
from omni_operator.controller.kinds import Ref, ref_of
from omni_operator.controller.progress import Action, Progress
from omni_operator.plan.lineage import is_orphan_of
from omni_operator.plan.model import Refusal, RefusedWrite, Writes
from omni_operator.render.owner import Owner

# No object has this version. An apply that demands it creates a missing object and conflicts with any other.
_NO_VERSION: Final = "1"
_APPLY: Final = "application/apply-patch+yaml"
_MERGE: Final = "application/merge-patch+json"
_JSON_PATCH: Final = "application/json-patch+json"
_REFUSALS: Final[Mapping[int | None, Refusal]] = {
    HTTPStatus.BAD_REQUEST: Refusal.INVALID,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: Refusal.INVALID,
    HTTPStatus.UNPROCESSABLE_ENTITY: Refusal.INVALID,
    HTTPStatus.FORBIDDEN: Refusal.FORBIDDEN,
    HTTPStatus.NOT_FOUND: Refusal.UNKNOWN_KIND,
}
# The API server answers 500 to an applied object with an unknown field or a wrong type, or that etcd
# has no room for.
_MALFORMED: Final = ("failed to create typed patch object", "failed to convert new object")
_TOO_LARGE: Final = "request is too large"
_RESTORED_METADATA: Final = ("name", "namespace", "labels", "annotations")
# Error texts that mark a refusal as temporary: the object was replaced, or its namespace is being deleted.
_PASSING: Final = ("metadata.uid", "because it is being terminated", 'namespaces "')

log = logging.getLogger(__name__)


class StaleError(Exception):
    """The plan was made for a state that has passed."""


class _RefusedError(Exception):
    def __init__(self, refusal: Refusal, ref: Ref, message: str) -> None:
        self.write = RefusedWrite(refusal=refusal, kind=ref.kind.name, name=ref.name, message=message)


class Applier:
    def __init__(
        self, client: Client, cache: Cache, pipeline: Ref, key: Key, progress: Progress | None = None
    ) -> None:
        self._client = client
        self._cache = cache
        self._pipeline = pipeline
        self._key = key
        self._progress = progress or Progress()
        self._planned_stages: dict[Ref, Entry | None] = {}

    async def settle_doubts(self) -> None:
        """Re-reads the objects that the cache may have wrong. The pipeline is first, as it may be deleted."""
        doubts = self._cache.take_doubts(self._key)
        if not doubts:
            return
        try:
            await self._read(self._pipeline)
            for ref in doubts - {self._pipeline}:
                if self._cache.holds(self._key):
                    await self._read(ref)
        except ApiError:
            for ref in doubts:
                self._cache.doubt(self._key, ref)
            raise

    async def carry_out(self, writes: Writes) -> bool | RefusedWrite:
        """Returns whether anything was written, or the write that was refused.

        Call it as soon as the plan is made: it notes the OmniStages that the plan saw, before any wait.
        """
        stages = (ref_of(desired) for desired in writes.apply if desired["kind"] == kinds.STAGE.name)
        self._planned_stages = {ref: self._cache.get(ref) for ref in stages}
        wrote = False
        try:
            if writes.adopt:
                wrote = await self._adopt(writes.adopt)
            for desired in writes.checks:
                await self._apply(desired, dry_run=True)
            for desired in writes.apply:
                wrote |= await self._apply(desired, dry_run=False)
            for child in writes.delete:
                wrote |= await self._delete(child)
        except _RefusedError as error:
            # What refused this write, such as a quota, may now refuse those whose dry runs passed.
            self._progress.clear()
            return error.write
        return wrote

    async def write_status(self, observed: Manifest, status: Manifest) -> bool:
        """The observed version is a precondition, so no other generation or UID gets this status."""
        if observed.get("status") == status:
            return False
        ref = ref_of(observed)
        # Not an update, which would take every label and annotation that it left out from its manager.
        patch = [
            {
                "op": "replace",
                "path": "/metadata/resourceVersion",
                "value": observed["metadata"]["resourceVersion"],
            },
            {"op": "add", "path": "/status", "value": status},
        ]
        try:
            live = await self._client.call("patch", f"{ref.path}/status", patch, content_type=_JSON_PATCH)
        except ApiError as error:
            self._cache.doubt(self._key, ref)
            if error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise StaleError(f"{ref} has changed") from error
            raise
        self._cache.learn(ref.kind, live)
        return True

    async def _apply(self, desired: Manifest, *, dry_run: bool) -> bool:
        ref = ref_of(desired)
        # Against a newer OmniStage, the count that the plan copied would undo a scale.
        entry = self._planned_stages.get(ref, self._cache.get(ref))
        if entry and entry.owner != self._key:
            entry = await self._require_ours(ref)
        digest = drift.digest_of(_without_scale(ref, desired))
        if entry and _is_current(ref, entry, desired, digest):
            return False
        if dry_run and self._progress.has(Action.DRY_RUN, ref, digest):
            return False
        try:
            if entry and not dry_run and entry.last_applied().extended:
                await self._claim_additions(ref, entry)
            live = await self._client.call(
                "patch",
                ref.path,
                _request(ref, entry, desired, digest),
                query={"fieldManager": labels.MANAGER, "force": "true"}
                | ({"dryRun": "All"} if dry_run else {}),
                content_type=_APPLY,
            )
        except ApiError as error:
            if error.code == HTTPStatus.CONFLICT and not entry:
                await self._require_ours(ref)
            raise self._failure(ref, error) from error
        self._progress.add(Action.DRY_RUN if dry_run else Action.APPLY, ref, digest)
        if not dry_run:
            log.info("%s %s", "Updated" if entry else "Created", ref)
            self._record(ref, live, digest)
        return not dry_run

    async def _adopt(self, orphans: Sequence[Manifest]) -> bool:
        if not await self._pipeline_stays():
            self._cache.doubt(self._key, self._pipeline)
            raise StaleError(f"{self._pipeline} is being deleted")
        # Re-read namesakes that the cache shows as owned: a lagging watch must not hide some of the orphans.
        for ref in self._cache.namesakes(self._key):
            if (entry := self._cache.get(ref)) and entry.owner:
                self._cache.doubt(self._key, ref)
        reference = Owner(self._pipeline.name, self._key.namespace, self._key.uid).reference
        reference |= {"kind": self._pipeline.kind.name}
        for orphan in orphans:
            ref, metadata = ref_of(orphan), orphan["metadata"]
            references = [*(metadata.get("ownerReferences") or ()), reference]
            patch = {
                "metadata": {"resourceVersion": metadata["resourceVersion"], "ownerReferences": references}
            }
            try:
                live = await self._client.call("patch", ref.path, patch, content_type=_MERGE)
                self._cache.learn(ref.kind, live)
            except ApiError as error:
                if not _is_frozen(ref, error):
                    raise self._failure(ref, error) from error
                await self._store_again(orphan, references)
            log.info("Adopted %s", ref)
        return True

    async def _store_again(self, revision: Manifest, references: Sequence[Manifest]) -> None:
        kept = {field: revision["metadata"].get(field) for field in _RESTORED_METADATA}
        await self._delete(revision)
        await self._apply(revision | {"metadata": kept | {"ownerReferences": references}}, dry_run=False)

    def _record(self, ref: Ref, live: Manifest, digest: str) -> None:
        self._cache.learn(ref.kind, live)
        entry = self._cache.get(ref)
        # Count the object as matching even if admission changed it. Applying it again would only loop.
        if entry and (applied := entry.last_applied()) == drift.applied_to(live) and not applied.extended:
            entry.matched = digest

    async def _claim_additions(self, ref: Ref, entry: Entry) -> None:
        live = await self._client.call("get", ref.path)
        if live["metadata"]["uid"] == entry.uid and drift.applied_to(live).extended:
            await self._client.call("patch", ref.path, drift.claim_additions(live), content_type=_MERGE)

    async def _require_ours(self, ref: Ref) -> Entry:
        """Looks at an object that has a name which the pipeline needs."""
        live = await self._client.find(ref.path)
        if live is None:
            self._cache.doubt(self._key, ref)
            raise StaleError(f"{ref} has just been deleted")
        metadata = live["metadata"]
        owner = controller_of(metadata)
        uid = owner["uid"] if owner else metadata.get("labels", {}).get(labels.PIPELINE_UID)
        if uid == self._key.uid:
            self._cache.learn(ref.kind, live)
            # A child that lost its owner reference was not in the plan's view. Apply it anyway.
            if not owner and await self._pipeline_stays() and (entry := self._cache.get(ref)):
                return entry
            raise StaleError(f"{ref} exists already")
        if is_orphan_of(self._pipeline.name, live):
            self._cache.learn(ref.kind, live)
            raise StaleError(f"{ref} is still to be adopted")
        if (
            owner
            and is_root(owner)
            and (owner["kind"], owner["name"]) == (self._pipeline.kind.name, self._pipeline.name)
        ):
            self._cache.doubt(self._key, self._pipeline)
            raise StaleError(f"{ref} of a deleted pipeline of this name is still to be collected")
        holder = f"belongs to {owner['kind']} {owner['name']}" if owner else "was not made for this pipeline"
        raise _RefusedError(Refusal.NOT_OURS, ref, f"{ref} exists and {holder}")

    async def _pipeline_stays(self) -> bool:
        """False if the pipeline is being deleted, when adopting children would undo `--cascade=orphan`."""
        live = await self._client.find(self._pipeline.path)
        metadata = live["metadata"] if live else {}
        return metadata.get("uid") == self._key.uid and "deletionTimestamp" not in metadata

    async def _delete(self, child: Manifest) -> bool:
        if "deletionTimestamp" in child["metadata"]:
            return False
        ref, uid = ref_of(child), child["metadata"]["uid"]
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        try:
            answer = await self._client.call("delete", ref.path, options)
        except ApiError as error:
            if error.code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise self._failure(ref, error) from error
            answer = {}
        log.info("Deleted %s", ref)
        self._progress.add(Action.DELETE, ref, uid)
        if answer.get("metadata", {}).get("finalizers"):
            self._cache.learn(ref.kind, answer)
        else:
            self._cache.learn_deleted(ref, uid)
        return True

    async def _read(self, ref: Ref) -> None:
        cached = self._cache.get(ref)
        live = await self._client.find(ref.path)
        if cached and (live is None or live["metadata"]["uid"] != cached.uid):
            self._cache.learn_deleted(ref, cached.uid)
        if live:
            self._cache.learn(ref.kind, live)

    def _failure(self, ref: Ref, error: ApiError) -> Exception:
        if _is_frozen(ref, error):
            # The API server's message quotes all of the data, and so the values of `env`.
            return _RefusedError(Refusal.INVALID, ref, "its data is not as the operator stored it")
        refusal = _REFUSALS.get(error.code)
        if any(words in error.message for words in (*_MALFORMED, _TOO_LARGE)):
            refusal = Refusal.INVALID
        elif refusal is Refusal.UNKNOWN_KIND and ref.kind not in kinds.OPTIONAL:
            refusal = None
        if refusal and not any(words in error.message for words in _PASSING):
            return _RefusedError(refusal, ref, error.message)
        # The write may have landed, or have lost a race: only a read can tell.
        self._cache.doubt(self._key, ref)
        return (
            StaleError(f"{ref}: {error.message}") if refusal or error.code == HTTPStatus.CONFLICT else error
        )


def _is_frozen(ref: Ref, error: ApiError) -> bool:
    """Whether a ControllerRevision refused a patch. Its data is compared as bytes, so spacing counts."""
    return ref.kind.name == "ControllerRevision" and "is invalid: data: Invalid value" in error.message


def _without_scale(ref: Ref, desired: Manifest) -> Manifest:
    """An OmniStage's count is shared with whoever scales it, so it is compared by value."""
    if ref.kind is not kinds.STAGE:
        return desired
    return desired | {"spec": {key: value for key, value in desired["spec"].items() if key != "replicas"}}


def _is_current(ref: Ref, entry: Entry, desired: Manifest, digest: str) -> bool:
    if ref.kind is kinds.STAGE and entry.manifest().get("spec") != desired["spec"]:
        return False
    if entry.matched != digest and drift.matches(_without_scale(ref, desired), digest, entry.last_applied()):
        entry.matched = digest
    return entry.matched == digest


def _request(ref: Ref, entry: Entry | None, desired: Manifest, digest: str) -> Manifest:
    metadata = desired["metadata"]
    annotations = {"annotations": metadata.get("annotations", {}) | {drift.APPLIED_ANNOTATION: digest}}
    if entry is None:
        precondition = {"resourceVersion": _NO_VERSION}
    elif ref.kind is kinds.STAGE:
        precondition = {"uid": entry.uid, "resourceVersion": str(entry.version)}
    else:
        precondition = {"uid": entry.uid}
    return desired | {"metadata": metadata | annotations | precondition}
