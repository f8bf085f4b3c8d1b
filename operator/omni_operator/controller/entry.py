"""One cached object, cut down to what is read and compressed: a tenth of its size as dictionaries."""

import sys
import zlib
from dataclasses import dataclass
from typing import Final, NamedTuple

from pydantic_core import from_json, to_json

from omni_operator.api import labels
from omni_operator.api.base import GROUP, Manifest
from omni_operator.api.names import label_value
from omni_operator.controller import drift, kinds
from omni_operator.controller.kinds import Kind
from omni_operator.plan.lineage import selected_uid
from omni_operator.plan.objects import label

_FASTEST: Final = 1
_UNREAD_METADATA: Final = ("managedFields", "resourceVersion")
_UNREAD_ANNOTATIONS: Final = (drift.APPLIED_ANNOTATION, "kubectl.kubernetes.io/last-applied-configuration")
_CONTAINER_FIELDS: Final = ("name", "image", "ports", "resources")


class Key(NamedTuple):
    """Identifies a pipeline or a router. The namespace keeps objects in other namespaces from matching it."""

    namespace: str
    uid: str


@dataclass(slots=True, kw_only=True)
class Entry:
    uid: str
    version: int
    # The pipeline that the object is, or the pipeline or router that it is part of.
    owner: Key | None
    node: str | None
    # For children: their pipeline label, and the UID that they select pods by if it is not the owner's.
    labelled: str | None = None
    inherited_uid: str | None = None
    # The name of the router that it is, or is labelled with.
    router: str | None = None
    body: bytes
    # For children, their `drift.Applied`.
    applied: bytes | None
    # The digest of a desired object that this is known to match.
    matched: str | None = None

    def manifest(self) -> Manifest:
        manifest: Manifest = from_json(zlib.decompress(self.body))
        manifest["metadata"]["resourceVersion"] = str(self.version)
        return manifest

    def last_applied(self) -> drift.Applied:
        assert self.applied is not None
        return drift.Applied(*from_json(zlib.decompress(self.applied)))


def entry_of(kind: Kind, live: Manifest) -> Entry:
    metadata = live["metadata"]
    owner, is_child = _owner(kind, metadata), kind in kinds.CHILDREN
    selected = selected_uid(live | {"kind": kind.name}) if owner and is_child else None
    return Entry(
        uid=metadata["uid"],
        version=version_of(live),
        owner=owner,
        labelled=(sys.intern(label(live, labels.PIPELINE)) or None) if is_child else None,
        inherited_uid=selected if owner and selected != owner.uid else None,
        router=label_value(metadata["name"]) if kind is kinds.ROUTER else label(live, labels.ROUTER) or None,
        node=_node(kind, live),
        body=_pack(_slim(kind, live)),
        applied=_pack(_applied(kind, live)) if is_child else None,
    )


def version_of(live: Manifest) -> int:
    """Kubernetes promises that the versions of one resource are ordered as numbers."""
    return int(live["metadata"]["resourceVersion"])


def controller_of(metadata: Manifest) -> Manifest | None:
    return next((owner for owner in metadata.get("ownerReferences", ()) if owner.get("controller")), None)


def is_pipeline(owner: Manifest) -> bool:
    return bool(owner["kind"] == kinds.PIPELINE.name and owner["apiVersion"].startswith(f"{GROUP}/"))


def is_root(owner: Manifest) -> bool:
    return is_pipeline(owner) or (owner["kind"], owner["apiVersion"]) == (
        kinds.ROUTER.name,
        kinds.ROUTER.api_version,
    )


def _owner(kind: Kind, metadata: Manifest) -> Key | None:
    if kind is kinds.PIPELINE:
        uid = metadata["uid"]
    elif kind is kinds.POD:
        uid = metadata.get("labels", {}).get(labels.PIPELINE_UID)
    else:
        owner = controller_of(metadata)
        uid = owner["uid"] if owner and is_root(owner) else None
    return Key(metadata["namespace"], uid) if uid and kind.namespaced else None


def _node(kind: Kind, live: Manifest) -> str | None:
    annotated = live["metadata"].get("annotations", {}).get(labels.NODE_ANNOTATION)
    node: str | None = live["spec"].get("nodeName") if kind is kinds.POD else annotated
    return node


def _applied(kind: Kind, live: Manifest) -> drift.Applied:
    applied = drift.applied_to(live)
    # Autoscalers set an OmniStage's `replicas`. That is not drift.
    return applied._replace(extended=False) if kind is kinds.STAGE else applied


def _slim(kind: Kind, live: Manifest) -> Manifest:
    if kind is kinds.NODE:
        conditions = live.get("status", {}).get("conditions", ())
        return {
            "metadata": {},
            "ready": any(each["type"] == "Ready" and each["status"] == "True" for each in conditions),
            "cordoned": live.get("spec", {}).get("unschedulable", False),
        }
    metadata = _omit(live["metadata"], _UNREAD_METADATA)
    if annotations := _omit(metadata.pop("annotations", {}), _UNREAD_ANNOTATIONS):
        metadata["annotations"] = annotations
    # Items of a list lack their type. A fixed order lets equal objects be told by their bytes.
    slim = {"apiVersion": kind.api_version, "kind": kind.name} | live | {"metadata": metadata}
    if kind.name == kinds.POD.name:
        containers = [_pick(container, _CONTAINER_FIELDS) for container in live["spec"]["containers"]]
        slim["spec"] = _pick(live["spec"], ("nodeName",)) | {"containers": containers}
    return slim


def _omit(mapping: Manifest, keys: tuple[str, ...]) -> Manifest:
    return {key: value for key, value in mapping.items() if key not in keys}


def _pick(mapping: Manifest, keys: tuple[str, ...]) -> Manifest:
    return {key: mapping[key] for key in keys if key in mapping}


def _pack(value: object) -> bytes:
    return zlib.compress(to_json(value), _FASTEST)
