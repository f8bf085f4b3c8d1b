"""Edits, faults and upgrades in any order, with the planner's promises checked at every reconcile."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from omni_operator.api import labels
from omni_operator.plan.model import Node
from omni_operator.plan.objects import label, node_of
from omni_operator.resolve.resolver import resolve
from tests.support.simulation import BAD_IMAGE, Simulation, catalog, with_no_profile, with_stages_together

NODES = {"a": 12, "b": 12, "c": 12}
STAGES = ("thinker", "talker", "code2wav")
CONNECTORS = st.sampled_from([{}, {"type": "Mooncake", "mooncake": {"protocol": "TCP"}}])
BUDGETS = st.sampled_from([(1, 0), (0, 1), (2, 1)]).map(lambda b: {"maxSurge": b[0], "maxUnavailable": b[1]})
LAYOUTS = st.sampled_from(
    [
        [],
        [{"name": "code2wav", "gpus": 1}],
        [{"name": "code2wav", "gpus": 1}, {"name": "talker", "shareGpusWith": "code2wav"}],
    ]
)
# Reconciles that follow an event. With none, two events come as one.
PAUSES = st.sampled_from([0, 1, 3, 8, 15])
MOST_STEPS_TO_CONVERGE = 400


def revision_of(instance):
    return instance.rpartition("-")[0]


class Life(RuleBasedStateMachine):
    @initialize(connector=CONNECTORS, replicas=st.integers(1, 2), budget=BUDGETS)
    def create(self, connector, replicas, budget):
        self.cluster = Simulation(dict(NODES), connector=connector, replicas=replicas, rollout=budget)
        self.catalog = ExitStack()
        self.connector = connector
        # The revisions in the order in which they last became the target, and those that have served.
        self.targets, self.served, self.last_good = [], set(), None
        self.wait(10)

    @rule(image=st.sampled_from([None, "worker:1", "worker:2"]), layout=LAYOUTS, pause=PAUSES)
    def good_edit(self, image, layout, pause):
        self.cluster.edit(image=image, stages=layout, profile=None, connector=self.connector)
        self.wait(pause)

    @rule(edit=st.sampled_from([{"profile": "no-such"}, {"connector": {"type": "Pigeon"}}]), pause=PAUSES)
    def invalid_edit(self, edit, pause):
        self.cluster.edit(**edit)
        self.wait(pause)

    @rule(pause=PAUSES)
    def edit_that_never_starts(self, pause):
        self.cluster.edit(image=BAD_IMAGE, profile=None, connector=self.connector)
        self.wait(pause)

    @rule(replicas=st.integers(0, 3), budget=BUDGETS, history=st.integers(0, 2), pause=PAUSES)
    def scale_instances(self, replicas, budget, history, pause):
        self.cluster.edit(replicas=replicas, rollout=budget | {"historyLimit": history})
        self.wait(pause)

    @rule(stage=st.sampled_from(STAGES), replicas=st.integers(1, 2), pause=PAUSES)
    def scale_a_stage(self, stage, replicas, pause):
        if ("OmniStage", f"demo-{stage}") in self.cluster.children:
            self.cluster.scale(stage, replicas)
        self.wait(pause)

    @rule(index=st.integers(0, 9), pause=PAUSES)
    def lose_a_pod(self, index, pause):
        if self.cluster.pods:
            self.cluster.pods.pop(index % len(self.cluster.pods))
        self.wait(pause)

    @rule(node=st.sampled_from(sorted(NODES)), ready=st.booleans(), pause=PAUSES)
    def lose_or_regain_a_node(self, node, ready, pause):
        self.cluster.nodes[node] = Node(ready=ready)
        for pod in self.cluster.pods:
            if node_of(pod) == node and not ready:
                self.cluster.set_condition(pod, "Ready", "False")
        self.wait(pause)

    @rule(resolver=st.sampled_from([resolve, with_stages_together, with_no_profile]), pause=PAUSES)
    def change_the_catalog(self, resolver, pause):
        self.catalog.close()
        self.catalog.enter_context(catalog(resolver))
        self.wait(pause)

    @rule(image=st.sampled_from(["default:1", "default:2"]), down=st.integers(0, 10), pause=PAUSES)
    def restart_the_operator(self, image, down, pause):
        """It comes back with another default image, and with only what the API server has."""
        cluster = self.cluster
        for _ in range(down):
            cluster.tick()
        cluster.installation = replace(cluster.installation, worker_image=image)
        cluster.children = {name: json.loads(json.dumps(child)) for name, child in cluster.children.items()}
        self.wait(pause)

    def teardown(self):
        if not hasattr(self, "cluster"):
            return
        self.catalog.close()
        cluster = self.cluster.edit(image="worker:3", profile=None, connector=self.connector)
        cluster.nodes = dict.fromkeys(NODES, Node())
        # Room for any instance, since a rollout that has none is meant to wait.
        cluster.gpus = dict.fromkeys(NODES, 64)
        for _ in range(MOST_STEPS_TO_CONVERGE):
            self.wait(1)
            if all(c["status"] == "True" for c in map(cluster.condition, ("Ready", "Scaled")) if c):
                break
        self.wait(2)
        assert len(cluster.capacity()) == len(cluster.instances()) == cluster.pipeline["spec"]["replicas"]
        assert cluster.images() <= {"worker:3"}
        cluster.writes.clear()
        self.wait(2)
        assert cluster.writes == []

    def wait(self, steps):
        for _ in range(steps):
            self.reconcile()
            self.cluster.tick()

    def reconcile(self):
        cluster = self.cluster
        instances, capacity = cluster.instances(), cluster.capacity()
        asked = {label(s, labels.STAGE): s["spec"]["replicas"] for s in cluster.of_kind("OmniStage")}
        target = cluster.reconcile().target
        if not target.problems:
            self.accepted = cluster.pipeline["spec"]
        wanted, budget = self.accepted["replicas"], self.accepted["rollout"]
        needed = max(wanted - budget["maxUnavailable"], 0)

        assert len(cluster.instances()) <= wanted + budget["maxSurge"], "the surge budget"
        left = {name: ready for name, ready in capacity.items() if name in cluster.instances()}
        assert len(left) >= min(len(capacity), needed), "the unavailability budget"

        # Of each stage, the instances that are needed keep the replicas that they had and that are asked for.
        for stage in STAGES if instances - cluster.instances() else ():
            most = min([*(r for s, r in asked.items() if s == stage), self.wanted_replicas(stage)])
            sizes = {name: min(ready[stage], most) for name, ready in capacity.items()}
            # Where sizes differ, the largest old instance stops first, so only the smallest are promised.
            had = sorted(sizes, key=lambda name: (revision_of(name) == target.revision.name, sizes[name]))
            kept = sorted((sizes[name] for name in left), reverse=True)
            assert sum(kept[:needed]) >= sum(sizes[name] for name in had[:needed]), f"capacity of {stage}"

        self.targets = [
            *(name for name in self.targets if name != target.revision.name),
            target.revision.name,
        ]
        self.served |= set(map(revision_of, capacity))
        if target.revision.name in map(revision_of, capacity):
            self.last_good = target.revision.name
        if self.last_good:
            # An instance of a later revision may have come up after the spec had moved on.
            good = cluster.pipeline["status"]["lastGoodRevision"]
            assert good in self.served & set(self.targets[self.targets.index(self.last_good) :])
            for kind in ("ControllerRevision", "ConfigMap"):
                assert (kind, f"demo-{good}") in cluster.children, "the last good revision"

    def wanted_replicas(self, stage):
        status = self.cluster.pipeline["status"]
        total = next(each["replicas"] for each in status["stages"] if each["name"] == stage)
        return total // max(status["desiredReplicas"], 1)


@pytest.mark.parametrize("lives", [25, pytest.param(1000, marks=pytest.mark.soak)])
def test_the_planner_keeps_its_promises_in_any_order_of_events(lives):
    run_state_machine_as_test(Life, settings=settings(max_examples=lives, stateful_step_count=15))
