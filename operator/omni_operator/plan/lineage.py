"""Children that outlived their pipeline: after `kubectl delete --cascade=orphan`, or in a restored backup.

Their selectors and pods hold the UID of the pipeline that made them, and changing it would restart every
pod. So the pipeline that adopts them goes on using that UID in labels, and has its own only in references.
"""

from contextlib import suppress

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.api.parse import ROUTER_KIND
from omni_operator.plan.model import Observed, Writes
from omni_operator.plan.objects import is_deleted, label, name_of
from omni_operator.render.owner import UNKNOWN_UID, Owner


def is_orphan_of(pipeline: str, manifest: Manifest) -> bool:
    """Labels alone are not enough, as a copy that somebody made has them too. A copy has another name."""
    references = manifest["metadata"].get("ownerReferences") or ()
    return (
        not any(reference.get("controller") for reference in references)
        and not is_deleted(manifest)
        and label(manifest, labels.MANAGED_BY) == labels.MANAGER
        and label(manifest, labels.PIPELINE) == names.label_value(pipeline)
        and label(manifest, labels.PIPELINE_UID) not in ("", UNKNOWN_UID)
        and name_of(manifest) in {names.child_name(pipeline, *parts) for parts in _name_parts(manifest)}
    )


def _name_parts(manifest: Manifest) -> list[list[str]]:
    """What follows the pipeline's name in the name of a child with these labels."""
    scope = label(manifest, labels.INSTANCE) or label(manifest, labels.REVISION)
    parts = list(filter(None, (scope, label(manifest, labels.STAGE))))
    if router := label(manifest, labels.ROUTER):
        return [["via", router]]
    if manifest.get("kind") == ROUTER_KIND:
        return [["router"]]
    return [parts, [*parts, "extra" if parts else "heads"]]


def selected_uid(child: Manifest) -> str | None:
    """The UID by which a child selects or stamps pods, read from a field that nobody can change."""
    # Anyone may store any data in a ControllerRevision.
    with suppress(LookupError, TypeError):
        if child["kind"] == "Deployment":
            return str(child["spec"]["selector"]["matchLabels"][labels.PIPELINE_UID])
        if child["kind"] == "ControllerRevision":
            return str(child["data"]["workloads"][0]["template"]["metadata"]["labels"][labels.PIPELINE_UID])
    return None


def owner_of(observed: Observed) -> Owner:
    """The Owner, with the UID that its oldest Deployment (else its oldest revision) selects pods by."""
    owner = Owner.of(observed.pipeline)
    oldest = min(
        (child for child in observed.children if selected_uid(child) and not is_deleted(child)),
        key=lambda child: (child["kind"] != "Deployment", child["metadata"].get("creationTimestamp", "")),
        default=None,
    )
    return Owner(owner.name, owner.namespace, owner.uid, selected_uid(oldest) if oldest else None)


def inheritance(observed: Observed, owner: Owner) -> Writes | None:
    """What must be written before anything else can be planned."""
    if orphans := [each for each in observed.orphans if is_orphan_of(owner.name, each)]:
        return Writes(adopt=orphans)
    # A backup was restored beside what the pipeline had already started. No Service selects these.
    strays = [
        c for c in observed.children if selected_uid(c) not in (None, owner.pod_uid) and not is_deleted(c)
    ]
    return Writes(delete=strays) if strays else None
