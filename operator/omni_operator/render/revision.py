"""A revision: all that was rendered for one set of inputs, stored so that it is never rendered again."""

import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from typing import Final, Literal

from pydantic.alias_generators import to_camel

from omni_operator.api import labels, names
from omni_operator.api.base import Manifest
from omni_operator.api.parse import MAX_PROBLEMS
from omni_operator.api.pod_shape import shape_problems
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.api.spec import PipelineSpec
from omni_operator.render import claims
from omni_operator.render.conflicts import conflicts
from omni_operator.render.gpus import resource_name
from omni_operator.render.launch import launch_plan
from omni_operator.render.owner import Owner
from omni_operator.render.pod import PodRenderer
from omni_operator.render.services import DEFAULT_ROUTE_TIMEOUT_SECONDS
from omni_operator.render.settings import Installation
from omni_operator.render.smoke import Precedent, is_own, smoke_request
from omni_operator.render.volumes import PLAN_FILE
from omni_operator.resolve.pipeline import ResolvedPipeline, StageGroup
from omni_worker.contract.engines import RELEASES
from omni_worker.contract.plan import ConnectorType, Record, Role

# etcd takes 1,536 KiB, which must also hold the object's metadata.
MAX_REVISION_BYTES: Final = 1400 * 2**10
# The API server stores each of these as an escape, such as `\u003c`.
_ESCAPED: Final = "<>&"
_ESCAPE_GROWTH: Final = 5

_COUNTS: Final = {"replicas": True, "autoscaling": True}
_BUDGETS: Final = {"max_surge", "max_unavailable", "history_limit"}
# A new field that no pod reads goes here and into `Intent`, or editing it would restart pods.
_OUTSIDE_PODS: Final = _COUNTS | {
    "service": True,
    "route": True,
    "network_policy": True,
    "router": True,
    "suspend": True,
    "rollout": _BUDGETS,
    "stages": {"__all__": _COUNTS},
}


class Placement(StrEnum):
    ONE_POD = "OnePod"
    ONE_NODE = "OneNode"
    PREFER_ONE_NODE = "PreferOneNode"
    ANYWHERE = "Anywhere"


class Workload(Record):
    """One Deployment of each instance."""

    stage: str
    role: Role
    # Further replicas of the first stage, whose first replica is the head.
    extra: bool = False
    gpus: int
    template: Manifest


class StageOutline(Record):
    name: str
    kind: str
    gpus: int
    capacity: int
    # The stage whose GPUs it runs on, which may be itself.
    group: str


class EdgeOutline(Record):
    source: str
    target: str
    transport: str


class GroupOutline(Record):
    # The profile's count.
    replicas: int
    gpu_resource: str


class SmokeKind(StrEnum):
    # The spec's own request.
    OWN = "Own"
    # A built-in one that is known to suit the model.
    KNOWN = "Known"
    GUESS = "Guess"


class Revision(Record):
    """A stored format: a later release must read what an earlier one wrote."""

    version: Literal[1] = 1
    name: str
    # The `revision_key` and the restart annotation that it was rendered for.
    key: str
    restarted_at: str | None = None
    profile: str | None
    # As text, so that it is restored byte for byte.
    launch_plan: str
    placement: Placement
    # The class that the operator gave the pods, which their placeholder must not have.
    handover_priority_class: str | None = None
    # The head's comes first.
    workloads: tuple[Workload, ...]
    stages: tuple[StageOutline, ...]
    edges: tuple[EdgeOutline, ...]
    # For a route that names none. Some gateways refuse a time-out, so an upgrade must not add one.
    route_timeout_seconds: int = 0
    # Revisions from the first release of the operator have none of the fields below.

    # The text that `key` is a digest of.
    inputs: str | None = None
    common_labels: dict[str, str] = {}
    engine_version: str | None = None
    groups: dict[str, GroupOutline] = {}
    smoke: SmokeKind | None = None
    # Its instances prefer nodes and zones of their own.
    spreads: bool = False
    # By name, the specs of the ResourceClaimTemplates that its pods name.
    claim_templates: dict[str, Manifest] | None = None
    # A digest of all that pods get from it, which tells apart two renderings of one key.
    fingerprint: str | None = None

    @property
    def members(self) -> dict[str, tuple[str, ...]]:
        """The stages of each group."""
        groups = dict.fromkeys(stage.group for stage in self.stages)
        return {group: tuple(stage.name for stage in self.stages if stage.group == group) for group in groups}

    def is_for(self, key: str, restarted_at: str | None) -> bool:
        # A missing restart annotation matches too: a GitOps tool may wipe it, and that must restart nothing.
        return self.key == key and restarted_at in (None, "", self.restarted_at, self.name)


def revision_inputs(spec: PipelineSpec) -> str:
    """What the user wrote that affects pods, as JSON with the stages by name.

    Defaults are left out, so that neither spelling one out nor a field added by a later release changes it.
    """
    inputs = spec.model_dump(mode="json", exclude_defaults=True, exclude=_OUTSIDE_PODS)  # type: ignore[arg-type]
    stages = {names.stage_name(stage.pop("name")): stage for stage in inputs.pop("stages", [])}
    for stage in stages.values():
        if "shareGpusWith" in stage:
            stage["shareGpusWith"] = names.stage_name(stage["shareGpusWith"])
    inputs["stages"] = {name: stage for name, stage in stages.items() if stage}
    return json.dumps({field: value for field, value in inputs.items() if value != {}}, sort_keys=True)


def outside_pods(spec: Manifest) -> Manifest:
    """The rest of a spec, which may be an invalid one. Each stage keeps its name."""

    def pick(values: Manifest, fields: Iterable[str]) -> Manifest:
        return {alias: values[alias] for alias in map(to_camel, fields) if alias in values}

    return pick(spec, _OUTSIDE_PODS) | {
        "rollout": pick(spec.get("rollout", {}), _BUDGETS),
        "stages": [pick(stage, ["name", *_COUNTS]) for stage in spec.get("stages", [])],
    }


def revision_key(spec: PipelineSpec) -> str:
    return names.digest(revision_inputs(spec))


def revision_name(key: str, restarted_at: str | None) -> str:
    return names.digest(f"{key} {restarted_at}") if restarted_at else key


def render_revision(
    owner: Owner,
    resolved: ResolvedPipeline,
    installation: Installation,
    restarted_at: str | None = None,
    *,
    name: str | None = None,
    precedent: Precedent | None = None,
) -> Revision:
    """Raises InvalidSpecError for the mistakes that show only in pods."""
    spec, key = resolved.spec, revision_key(resolved.spec)
    _refuse(shape_problems(spec))
    name = name or revision_name(key, restarted_at)
    plan = launch_plan(resolved, pipeline=owner.name, namespace=owner.namespace)
    request = smoke_request(resolved, plan.model, precedent)
    built_in = SmokeKind.KNOWN if request and request.required else SmokeKind.GUESS
    claiming = filter(claims.uses_claim, resolved.groups)
    templates = {claims.template_name(owner, name, group): claims.claim_spec(group) for group in claiming}
    revision = Revision(
        name=name,
        key=key,
        restarted_at=restarted_at,
        profile=resolved.profile,
        launch_plan=plan.model_copy(update={"smoke": request}).model_dump_json(),
        placement=_placement(resolved),
        handover_priority_class=installation.priority_class,
        workloads=_workloads(PodRenderer(owner, resolved, installation, name)),
        stages=_stages(resolved),
        edges=_edges(resolved),
        route_timeout_seconds=DEFAULT_ROUTE_TIMEOUT_SECONDS,
        inputs=revision_inputs(spec),
        common_labels=spec.common_labels,
        engine_version=RELEASES[spec.engine_version],
        groups=group_outlines(resolved),
        smoke=None if request is None else SmokeKind.OWN if is_own(spec.smoke_test) else built_in,
        spreads=True,
        claim_templates=templates or None,
    )
    if revision.placement is Placement.ONE_NODE:
        _refuse(conflicts(spec, {w.stage: w.template for w in revision.workloads if not w.extra}))
    text = revision.model_dump_json()
    _refuse(_size_problems(text))
    return revision.model_copy(update={"fingerprint": names.digest(text)})


def group_outlines(resolved: ResolvedPipeline) -> dict[str, GroupOutline]:
    return {
        group.name: GroupOutline(replicas=group.default_replicas, gpu_resource=resource_name(group.gpu))
        for group in resolved.groups
    }


def revision_objects(
    owner: Owner, revision: Revision, stored: Manifest | None, number: int, release: str | None = None
) -> list[Manifest]:
    """The ControllerRevision, with the data of `stored` if that exists, and the launch plan's ConfigMap.

    With a `release`, the text of its annotation, a stored one also takes the new `number`.
    """
    name = owner.child_name(revision.name)
    own = {labels.REVISION: revision.name}
    record = {
        "revision": stored["revision"] if stored and release is None else number,
        "data": stored["data"] if stored else revision.model_dump(mode="json", exclude_none=True),
    }
    plan = {"immutable": True, "data": {PLAN_FILE.name: revision.launch_plan}}
    state = {labels.RELEASE_ANNOTATION: release} if release else None
    fingerprint = {labels.FINGERPRINT_ANNOTATION: revision.fingerprint} if revision.fingerprint else None
    return [
        owner.child("apps/v1", "ControllerRevision", name, record, labels=own, annotations=state),
        owner.child("v1", "ConfigMap", name, plan, labels=own, annotations=fingerprint),
    ]


def _refuse(problems: Iterator[Problem]) -> None:
    if found := list(islice(problems, MAX_PROBLEMS)):
        raise InvalidSpecError(found)


def _size_problems(text: str) -> Iterator[Problem]:
    size = len(text.encode()) + _ESCAPE_GROWTH * sum(map(text.count, _ESCAPED))
    if size > MAX_REVISION_BYTES:
        yield Problem(
            "spec",
            f"would take {size >> 10} KiB to store, and the limit is {MAX_REVISION_BYTES >> 10} KiB. Each "
            "pod has a copy of its values, in which `<`, `>` and `&` take six bytes",
            "Move long values to a ConfigMap, and mount it with podTemplate",
        )


def _placement(resolved: ResolvedPipeline) -> Placement:
    if resolved.one_pod:
        return Placement.ONE_POD
    return {
        ConnectorType.SHARED_MEMORY: Placement.ONE_NODE,
        ConnectorType.AUTO: Placement.PREFER_ONE_NODE,
        ConnectorType.MOONCAKE: Placement.ANYWHERE,
    }[resolved.connector.type]


def _workloads(pods: PodRenderer) -> tuple[Workload, ...]:
    def workload(*groups: StageGroup, role: Role = Role.WORKER, extra: bool = False) -> Workload:
        gpus = sum(group.gpus for group in groups)
        template = pods.template(groups, role)
        return Workload(stage=groups[0].name, role=role, extra=extra, gpus=gpus, template=template)

    if pods.resolved.one_pod:
        return (workload(*pods.resolved.groups, role=Role.HEAD),)
    first, *others = pods.resolved.groups
    return (workload(first, role=Role.HEAD), *map(workload, others), workload(first, extra=True))


def _stages(resolved: ResolvedPipeline) -> tuple[StageOutline, ...]:
    groups = {stage.name: group.name for group in resolved.groups for stage in group.stages}
    return tuple(
        StageOutline(
            name=stage.name,
            kind=stage.launch.kind.value,
            gpus=len(stage.launch.devices),
            capacity=stage.capacity,
            group=groups[stage.name],
        )
        for stage in resolved.stages
    )


def _edges(resolved: ResolvedPipeline) -> tuple[EdgeOutline, ...]:
    connector = resolved.connector
    transport = connector.protocol if connector.type is ConnectorType.MOONCAKE else connector.type
    stages = {stage.launch.id: stage.name for stage in resolved.stages}
    return tuple(
        EdgeOutline(
            source=stages[edge.source],
            target=stages[edge.target],
            transport=transport.value if edge.wired else "Head",
        )
        for edge in resolved.edges
    )
