"""The children that a pipeline should have, given its instances, and those that should go."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.parse import ROUTER_KIND
from omni_operator.plan.capacity import Counts, counts_of, floors_of, replaced_counts, reserved_counts
from omni_operator.plan.history import Release
from omni_operator.plan.instances import Instance
from omni_operator.plan.lineage import owner_of
from omni_operator.plan.model import Observed, Writes
from omni_operator.plan.objects import condition, identity, is_deleted, label
from omni_operator.plan.placement import ready_for_handover
from omni_operator.plan.target import Target
from omni_operator.plan.traffic import Traffic
from omni_operator.render.claims import claim_templates
from omni_operator.render.instance import InstanceRenderer
from omni_operator.render.membership import Membership, attachment, membership, own_router
from omni_operator.render.merge import merge
from omni_operator.render.network import isolating_policies, network_policies
from omni_operator.render.owner import Owner
from omni_operator.render.revision import Placement, Revision, revision_objects
from omni_operator.render.scaling import instance_scalers, stage_scalers
from omni_operator.render.services import disruption_budget, routes, services
from omni_operator.render.settings import Installation
from omni_worker.contract.plan import Role

_OF_A_REVISION: Final = ("ControllerRevision", "ConfigMap")
_SHAPED_BY_INTENT: Final = ("Service", "HTTPRoute", "HorizontalPodAutoscaler", "NetworkPolicy")


@dataclass(frozen=True)
class Children:
    observed: Observed
    installation: Installation
    target: Target
    instances: Sequence[Instance]
    traffic: Traffic = field(default_factory=Traffic)

    @cached_property
    def owner(self) -> Owner:
        common = self.target.revision.common_labels if self.target.revision else {}
        return replace(owner_of(self.observed), common_labels=common)

    def writes(self, revision: Revision, stored: Mapping[str, Manifest]) -> Writes:
        """`revision` is the target's, and `stored` has the ControllerRevisions by revision name."""
        release = self._releases[revision.name]
        # Write shared objects, then the release, then pods, so that a refused object stores no release.
        wanted = self._shared(release)
        for kept in self._kept(release):
            record, plan = revision_objects(
                self.owner, kept.revision, stored.get(kept.name), kept.number, kept.annotation()
            )
            wanted += [plan, record]
        for instance in self.instances:
            if instance.revision and not instance.stopping:
                wanted += self._of_instance(instance, release)

        # Dry-run a new intent's objects first, because a stored release is the one that the planner keeps to.
        checks = [w for w in wanted if self.target.goal.is_new_intent and w["kind"] not in _OF_A_REVISION]
        if revision.name not in stored and (stored or revision.placement is Placement.ONE_NODE):
            # Dry-run Deployments too: a refused one could harm a stored release, or let a placeholder hold
            # GPUs for pods that can never be made.
            checks += InstanceRenderer(self.owner, revision, f"{revision.name}-0").deployments(
                self.target.floors
            )
        writes = Writes(checks=checks, apply=wanted, delete=self._unwanted(wanted))
        return self._only_restoring(writes) if release.guessed else writes

    @property
    def _releases(self) -> Mapping[str, Release]:
        return self.target.goal.history.releases

    @cached_property
    def _in_use(self) -> list[Release]:
        """The releases that have an instance, or may need one. The target comes last."""
        goal = self.target.goal
        names = {instance.revision_name for instance in self.instances if not instance.stopping}
        names |= {release.name for release in (goal.target, goal.fallback) if release}
        return [release for name, release in self._releases.items() if name in names]

    @cached_property
    def _counts(self) -> dict[str, Counts]:
        return {release.name: counts_of(release, self.observed) for release in self._in_use}

    def _kept(self, target: Release) -> list[Release]:
        newest = list(self._releases)[-1 - target.intent.rollout.history_limit :]
        names = {*newest, *(r.name for r in self._in_use), *(i.revision_name for i in self.instances)}
        return [release for name, release in self._releases.items() if name in names]

    def _shared(self, target: Release) -> list[Manifest]:
        # A group keeps its OmniStage while any release in use has it, and the newest of them shapes it.
        scalers = {
            group: stage_scalers(self.owner, group, scale, self._counts[release.name])
            for release in self._in_use
            if release.revision.placement is not Placement.ONE_POD
            for group, scale in release.intent.stages.items()
        }
        return [
            *self._attachments(target),
            *services(self.owner, target.intent, self.traffic.entrance),
            *routes(self.owner, target.intent, target.revision.route_timeout_seconds),
            *(scaler for of_group in scalers.values() for scaler in of_group),
            *instance_scalers(self.owner, target.intent.autoscaling, target.intent.stages),
            disruption_budget(self.owner, self._needed_pods(target.revision)),
            *(
                t
                for r in self._in_use
                for t in claim_templates(self.owner, r.name, r.revision.claim_templates)
            ),
        ]

    def _attachments(self, target: Release) -> list[Manifest]:
        owner, intent, traffic = self.owner, target.intent, self.traffic
        objects: list[Manifest] = []
        for router in sorted(traffic.joined | traffic.draining):
            objects += attachment(
                owner, router, intent, self._membership(router, target) if router in traffic.joined else None
            )
            is_ours = any(identity(child) == (ROUTER_KIND, router) for child in self.observed.children)
            if is_ours or (router == traffic.wanted and intent.router and not intent.router.name):
                objects.append(own_router(owner, intent, target.revision))
        return objects

    def _membership(self, router: str, target: Release) -> Membership:
        pipeline = self.observed.pipeline
        cause = condition(pipeline, "Available", "False") and condition(pipeline, "Ready", "False")
        return membership(
            self.owner,
            router,
            target.intent,
            [release.revision for release in reversed(self._in_use)],
            isolated=bool(isolating_policies(target.revision, self.observed.other_policies)),
            obstacle=cause["reason"] if cause else None,
        )

    def _needed_pods(self, revision: Revision) -> int:
        """The pods of the wanted instances.

        A further replica counts only once it is ready, or one that fits nowhere would block every drain.
        """
        live = sorted(
            (i for i in self.instances if not i.stopping), key=lambda instance: not instance.serving
        )
        best = live[: self.target.instances]
        present = sum(
            max(instance.ready_pods(workload), 0 if workload.extra else 1)
            for instance in best
            for workload in (instance.revision or revision).workloads
        )
        return present + (self.target.instances - len(best)) * sum(not w.extra for w in revision.workloads)

    def _of_instance(self, instance: Instance, target: Release) -> list[Manifest]:
        release = self._releases[instance.revision_name]
        renderer = InstanceRenderer(self.owner, release.revision, instance.name)
        policies = network_policies(
            renderer,
            target.intent.network_policy,
            isolated=bool(isolating_policies(release.revision, self.observed.other_policies)),
            operator_namespace=self.installation.namespace,
        )
        return [*policies, renderer.head_service(), *self._deployments(instance, renderer, release, target)]

    def _deployments(
        self, instance: Instance, renderer: InstanceRenderer, release: Release, target: Release
    ) -> list[Manifest]:
        counts = self._counts[release.name]
        # Until every stage has a pod, further replicas would compete with them for the placeholder's room.
        growing = instance.node is not None and (instance.placed or instance.unready_since is not None)
        if not instance.one_node or (growing and not instance.placeholder):
            return renderer.deployments(counts, instance.node if instance.one_node else None)

        floors = floors_of(release, counts)
        replaced = replaced_counts(release, counts, self.instances) if release is target else floors
        least = {group: max(floors[group], replaced[group]) for group in counts}
        reserved = reserved_counts(instance, self.observed, counts, floors, least)
        placeholder = renderer.placeholder(reserved)
        if reserved != floors:
            note = {labels.RESERVED_ANNOTATION: json.dumps(reserved)}
            placeholder = merge(placeholder, {"metadata": {"annotations": note}})
        if instance.node is None:
            return [placeholder]
        stages = renderer.deployments(counts if growing else reserved, instance.node)
        if instance.placeholder and not ready_for_handover(instance, reserved, self.observed.now):
            return [*stages, placeholder]
        return stages

    def _unwanted(self, wanted: Sequence[Manifest]) -> list[Manifest]:
        kept = {identity(manifest) for manifest in wanted}
        by_name = {instance.name: instance for instance in self.instances}
        # Leave alone the instances whose revision is missing, as their objects cannot be rendered.
        untouched = [i for i in self.instances if i.revision is None and not i.stopping]
        stages = {label(deployment, labels.STAGE) for i in untouched for deployment in i.deployments}
        revisions = {*self.target.goal.history.unreadable, *(i.revision_name for i in self.instances)}

        def stays(child: Manifest) -> bool:
            if instance := by_name.get(label(child, labels.INSTANCE)):
                # A stopping instance loses only its Deployments: draining pods still need their policy.
                return child["kind"] != "Deployment" if instance.stopping else instance.revision is None
            if child["kind"] == "OmniStage":
                return label(child, labels.STAGE) in stages
            return child["kind"] in _OF_A_REVISION and label(child, labels.REVISION) in revisions

        unwanted = [
            child
            for child in self.observed.children
            if identity(child) not in kept and not is_deleted(child) and not stays(child)
        ]
        # Heads first: an instance leaves the Service before any of its workers hears of it.
        return sorted(unwanted, key=lambda child: label(child, labels.ROLE) != Role.HEAD)

    def _only_restoring(self, writes: Writes) -> Writes:
        """Leaves alone the existing objects that the real intent shaped, as this intent is only a guess."""
        live = {"", *(instance.name for instance in self.instances)}
        shaped = {
            identity(child)
            for child in self.observed.children
            if child["kind"] in _SHAPED_BY_INTENT and label(child, labels.INSTANCE) in live
        }
        return Writes(
            apply=[each for each in writes.apply if identity(each) not in shaped],
            delete=[each for each in writes.delete if identity(each) not in shaped],
        )
