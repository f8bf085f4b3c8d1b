"""Whether a live object is still what was applied. Pure.

Values are never compared, as the API server and webhooks rewrite them. An annotation tells whether the
desired object has changed, and `managedFields` tells whether the live one has: whoever changes or removes
a field takes it from the operator, and whoever adds one owns it.
"""

import hashlib
import json
from typing import Final, NamedTuple

from omni_operator.api.base import GROUP, Manifest
from omni_operator.api.labels import MANAGER

APPLIED_ANNOTATION: Final = f"{GROUP}/applied"

_DIGEST_BYTES: Final = 12
_IDENTITY: Final = ("name", "namespace")
# Others may write these. `kubectl rollout restart` and its like annotate the pod template.
_OPEN_FIELDS: Final[Manifest] = {
    "f:metadata": {},
    "f:status": {},
    "f:spec": {"f:template": {"f:metadata": {"f:annotations": {}}}},
}


class Applied(NamedTuple):
    """What a live object records of the operator's last apply."""

    digest: str | None
    # The fields that the operator still owns, as `fieldsV1`.
    fields: Manifest
    # Someone else has added a field.
    extended: bool


def digest_of(desired: Manifest) -> str:
    text = json.dumps(desired, sort_keys=True, check_circular=False)
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()


def applied_to(live: Manifest) -> Applied:
    metadata = live["metadata"]
    entries = metadata.get("managedFields", ())
    ours: Manifest = next((entry["fieldsV1"] for entry in entries if _is_ours(entry)), {})
    return Applied(
        digest=metadata.get("annotations", {}).get(APPLIED_ANNOTATION),
        fields=ours,
        extended=any(_additions(entry, ours) for entry in entries if not _is_ours(entry)),
    )


def matches(desired: Manifest, digest: str, applied: Applied) -> bool:
    content = {key: value for key, value in desired.items() if key not in ("apiVersion", "kind", "status")}
    content["metadata"] = {key: value for key, value in desired["metadata"].items() if key not in _IDENTITY}
    return (
        applied.digest == digest
        and not applied.extended
        and bool(applied.fields)
        and _covers(applied.fields, content)
    )


def claim_additions(live: Manifest) -> Manifest:
    """A merge patch that gives others' additions to the operator, so that its next apply removes them."""
    ours = applied_to(live).fields
    claimed = ours
    others = []
    for entry in live["metadata"]["managedFields"]:
        if not _is_ours(entry):
            additions = _additions(entry, ours)
            claimed = _union(claimed, additions)
            if rest := _without(entry.get("fieldsV1", {}), additions):
                others.append(entry | {"fieldsV1": rest})
    entry = {"manager": MANAGER, "operation": "Apply", "apiVersion": live["apiVersion"]}
    return {
        "metadata": {
            "resourceVersion": live["metadata"]["resourceVersion"],
            # Clear the annotation, so that an operator that restarts before that apply still sees drift.
            "annotations": {APPLIED_ANNOTATION: None},
            "managedFields": [entry | {"fieldsType": "FieldsV1", "fieldsV1": claimed}, *others],
        }
    }


def _is_ours(entry: Manifest) -> bool:
    return entry.get("manager") == MANAGER and entry["operation"] == "Apply" and "subresource" not in entry


def _additions(entry: Manifest, ours: Manifest) -> Manifest:
    return _without(_without(entry.get("fieldsV1", {}), _OPEN_FIELDS), ours)


def _without(fields: Manifest, removed: Manifest) -> Manifest:
    kept = {}
    for key, inner in fields.items():
        if key not in removed:
            kept[key] = inner
        elif removed[key] and (rest := _without(inner, removed[key])):
            kept[key] = rest
    return kept


def _union(first: Manifest, second: Manifest) -> Manifest:
    return first | {key: _union(first.get(key, {}), inner) for key, inner in second.items()}


def _covers(fields: Manifest, value: object) -> bool:
    if not fields:
        return True  # Owned whole.
    if isinstance(value, dict):
        return all(
            f"f:{key}" in fields and _covers(fields[f"f:{key}"], inner)
            for key, inner in value.items()
            if inner not in (None, {}, [])
        )
    if isinstance(value, list):
        members = [(json.loads(key[2:]), inner) for key, inner in fields.items() if key != "."]
        return all(
            any(_names(key, item) and _covers(inner, item) for key, inner in members) for item in value
        )
    return True


def _names(key: object, item: object) -> bool:
    """A list item's key holds defaults that the item may leave out, such as a port's protocol."""
    if isinstance(key, dict) and isinstance(item, dict):
        return all(item.get(name, value) == value for name, value in key.items())
    return key == item
