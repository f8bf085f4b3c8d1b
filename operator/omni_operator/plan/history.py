"""What a pipeline has accepted so far: its stored revisions, each with what was last asked of it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from pydantic import Field, ValidationError

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.spec import NetworkPolicy
from omni_operator.plan.instances import observed_instances
from omni_operator.plan.model import Observed
from omni_operator.plan.objects import annotation, is_deleted, label, name_of
from omni_operator.render.intent import Intent, StageScale
from omni_operator.render.revision import Revision, SmokeKind
from omni_worker.contract.plan import Record
from omni_worker.contract.report import SmokeOutcome


class Setback(Record):
    """Instances of the revision were withdrawn before they served, so the next one waits."""

    count: int
    until: str
    # Why the last one could not go on.
    message: str
    # It made room for another revision. Otherwise its stages did not fit where its placeholder did.
    gave_way: bool = False


class Release(Record):
    """A revision, and all that may change about it. That part is a stored format too, in an annotation."""

    revision: Revision = Field(exclude=True)
    # Raised each time that the revision becomes the target.
    number: int = Field(exclude=True)
    intent: Intent
    # An earlier operator stored the revision with no intent, so this one is made up of defaults.
    guessed: bool = False
    # Since it last became the target.
    has_served: bool = False
    smoke: SmokeOutcome | None = None
    setback: Setback | None = None
    # For a revision that was stored without its own.
    inputs: str | None = None

    @property
    def name(self) -> str:
        return self.revision.name

    @property
    def answers_smoke_request(self) -> bool:
        return self.revision.smoke is SmokeKind.KNOWN or (self.smoke is not None and self.smoke.answered)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def annotation(self) -> str:
        return self.model_dump_json(exclude_none=True)


@dataclass(frozen=True, kw_only=True)
class History:
    # By revision name. The last accepted comes last.
    releases: Mapping[str, Release] = field(default_factory=dict)
    # By revision name, the key of each one that this operator cannot read, as after a downgrade.
    unreadable: Mapping[str, object] = field(default_factory=dict)
    # By revision name, the fingerprint (if it is known) of each one that was deleted and has children left.
    remnants: Mapping[str, str | None] = field(default_factory=dict)
    # The revisions that have a Deployment.
    running: frozenset[str] = frozenset()
    # Those of them with an instance that serves or has served.
    proven: frozenset[str] = frozenset()

    @property
    def last_accepted(self) -> Release | None:
        return next(reversed(list(self.releases.values())), None)

    @property
    def last_good(self) -> Release | None:
        return next((each for each in reversed(list(self.releases.values())) if each.has_served), None)

    def find(self, key: str, restarted_at: str | None) -> Release | None:
        newest_first = reversed(list(self.releases.values()))
        return next((each for each in newest_first if each.revision.is_for(key, restarted_at)), None)


def stored_revisions(observed: Observed) -> dict[str, Manifest]:
    """The ControllerRevisions by revision name, oldest first."""
    stored = [child for child in observed.children if child["kind"] == "ControllerRevision"]
    return {_revision_name(child): child for child in sorted(stored, key=lambda child: child["revision"])}


def read_history(observed: Observed) -> History:
    """What is stored, brought up to date with what the instances have done since."""
    status = observed.pipeline.get("status") or {}
    stored = stored_revisions(observed)
    releases = read_releases(list(stored.values()), status)
    deployments = [c for c in observed.children if c["kind"] == "Deployment" and not is_deleted(c)]
    running = frozenset(label(deployment, labels.REVISION) for deployment in deployments)

    instances = observed_instances(observed, {n: r.revision for n, r in releases.items() if n in running})
    proven = frozenset(i.revision_name for i in instances if i.revision and (i.serving or i.unready_since))
    for name in proven:
        if not releases[name].has_served:
            releases[name] = releases[name].but(has_served=True)
    # A head's smoke outcome reaches the release through the status. If that is lost, the head is asked again.
    if (smoke := status.get("smokeTest")) and (tested := releases.get(smoke["revision"])):
        releases[tested.name] = tested.but(smoke=SmokeOutcome.model_validate(smoke))

    remnants: dict[str, str | None] = dict.fromkeys(running - stored.keys())
    for child in observed.children:
        if child["kind"] == "ConfigMap" and (name := label(child, labels.REVISION)) not in stored:
            remnants[name] = annotation(child, labels.FINGERPRINT_ANNOTATION)
    unreadable = {name: _data(child).get("key") for name, child in stored.items() if name not in releases}
    return History(
        releases=releases, unreadable=unreadable, remnants=remnants, running=running, proven=proven
    )


def read_releases(records: Sequence[Manifest], status: Manifest) -> dict[str, Release]:
    """Those of the ControllerRevisions that can be read, by revision name. The last accepted comes last."""
    releases = []
    for record in records:
        with suppress(ValidationError):
            releases.append(_release(record, Revision.model_validate(record.get("data")), status))
    # An operator that stored no intent did not raise the number of a revision that it went back to.
    target = status.get("revision")
    releases.sort(key=lambda each: (not each.guessed, each.guessed and each.name == target, each.number))
    return {release.name: release for release in releases}


def _release(record: Manifest, revision: Revision, status: Manifest) -> Release:
    stored = {"revision": revision, "number": record["revision"]}
    with suppress(ValueError, TypeError):
        text = annotation(record, labels.RELEASE_ANNOTATION) or ""
        return Release.model_validate(json.loads(text) | stored, extra="ignore")
    intent = Intent(
        instances=status.get("desiredReplicas", 0),
        stages={group: scale_of(revision, group) for group in revision.members},
        # The real policy is unknown, so one that has to be made again admits no API callers.
        network_policy=NetworkPolicy(api_from=[]),
    )
    return Release(revision=revision, number=record["revision"], intent=intent, guessed=True)


def scale_of(revision: Revision, group: str) -> StageScale:
    """The default scale of a group that the spec does not mention."""
    return StageScale(
        replicas=revision.groups[group].replicas if group in revision.groups else 1,
        stages=revision.members[group],
        capacity=min(stage.capacity for stage in revision.stages if stage.group == group),
    )


def _data(record: Manifest) -> Manifest:
    return record["data"] if isinstance(record.get("data"), dict) else {}


def _revision_name(record: Manifest) -> str:
    return str(_data(record).get("name") or label(record, labels.REVISION) or name_of(record))
