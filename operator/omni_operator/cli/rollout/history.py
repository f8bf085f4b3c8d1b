"""`kubectl omni rollout history`."""

import json
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.cli.errors import CommandError
from omni_operator.cli.impact import Change, changes
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.rollout.revisions import get_history, inputs_of, numbered
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import abridged, note, printable, show, table
from omni_operator.plan.history import History, Release

_MOST_CHANGES: Final = 3
_LONGEST_VALUE: Final = 48


def show_history(kubectl: Kubectl, pipeline: Pipeline, number: int | None, output: str | None) -> None:
    history = get_history(kubectl, pipeline)
    if number is not None:
        inputs = inputs_of(numbered(history, number, pipeline.name))
        if inputs is None:
            raise CommandError(f"an earlier operator stored revision {number} without its spec.")
        show_data({"spec": inputs}, output or "yaml")
    elif output:
        show_data({"items": entries(history)}, output)
    elif history.releases:
        header = ["REVISION", "NAME", "STATE", "IMAGE", "CHANGES"]
        show(table([header, *map(_row, entries(history))]))
    else:
        note(f"{pipeline.name} has no revisions yet.")


def entries(history: History) -> list[Manifest]:
    releases = list(history.releases.values())
    return [
        {
            "revision": release.number,
            "name": release.name,
            "current": release is history.last_accepted,
            "lastGood": release is history.last_good,
            "served": release.has_served,
            "image": _image(release),
            "changes": _changes(earlier, release),
        }
        for earlier, release in zip([None, *releases], releases, strict=False)
    ]


def _image(release: Release) -> str:
    return str(release.revision.workloads[0].template["spec"]["containers"][0]["image"])


def _changes(earlier: Release | None, release: Release) -> list[str]:
    """Describes what changed since `earlier`, the revision before it in the list."""
    if earlier is None:
        return []
    before, after = inputs_of(earlier), inputs_of(release)
    if earlier.revision.key == release.revision.key:
        return ["restarted"]
    if before is None or after is None:
        return ["not recorded"]
    return list(map(_in_words, changes(before, after, "spec")))


def _in_words(change: Change) -> str:
    field = change.field.removeprefix("spec.")
    if change.after is None:
        return f"{field} removed"
    # Variables and flags may hold secrets. `--revision` shows them to whoever asks.
    if ".env[" in change.field or isinstance(change.after, list | dict):
        return f"{field} {'added' if change.before is None else 'changed'}"
    value = change.after if isinstance(change.after, str) else json.dumps(change.after)
    return f"{field}={value[:_LONGEST_VALUE]}{'...' if len(value) > _LONGEST_VALUE else ''}"


def _row(entry: Manifest) -> list[str]:
    proof = "last good" if entry["lastGood"] else "served" if entry["served"] else "has not served"
    state = f"current, {proof}" if entry["current"] else proof
    changed = printable(abridged(entry["changes"], _MOST_CHANGES)).replace("\n", " ") or "-"
    return [str(entry["revision"]), entry["name"], state, entry["image"], changed]
