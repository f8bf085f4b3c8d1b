"""Instances follow their own release, whatever today's spec and catalog say."""

import copy
from dataclasses import replace
from itertools import pairwise

import pytest

from omni_operator.api import labels
from omni_operator.plan.model import Node
from omni_operator.plan.objects import label, node_of
from omni_operator.plan.steps import MOST_PER_PASS, MOST_UNPLACED
from omni_operator.render.settings import Installation
from tests.support.simulation import (
    BAD_IMAGE,
    QWEN3_TTS,
    Simulation,
    catalog,
    with_no_profile,
    with_stages_together,
)

NEW_IMAGE = "example.com/worker:2"
ANYWHERE = {"type": "Mooncake", "mooncake": {"protocol": "TCP"}}
AUTOSCALED_TALKER = [{"name": "talker", "autoscaling": {"maxReplicas": 4}}]
# The first fails the spec's own rules, and the second only the catalog's.
INVALID_EDITS = [{"engine": {"long": "x" * 300_000}}, {"profile": "no-such-profile"}]
invalid_edits = pytest.mark.parametrize("invalid", INVALID_EDITS, ids=["unreadable", "unresolvable"])


def keeps(cluster, stage, replicas):
    def check():
        assert cluster.replicas(stage) >= replicas

    return check


@pytest.mark.parametrize("connector", [{}, ANYWHERE], ids=["one-node", "anywhere"])
def test_a_rollout_keeps_the_replicas_of_a_scaled_stage(connector):
    cluster = Simulation(stages=AUTOSCALED_TALKER, connector=connector).run().scale("talker", 4).run()
    cluster.edit(image=NEW_IMAGE).run(check=keeps(cluster, "talker", 4))
    assert (cluster.images(), cluster.replicas("talker")) == ({NEW_IMAGE}, 4)


@pytest.mark.parametrize("connector", [{}, ANYWHERE], ids=["one-node", "anywhere"])
def test_a_rollout_with_no_room_for_those_replicas_is_stuck(connector):
    cluster = Simulation(gpus={"a": 5, "b": 2}, stages=AUTOSCALED_TALKER, connector=connector)
    cluster.run().scale("talker", 4).run()
    cluster.edit(image=NEW_IMAGE).run(40, check=keeps(cluster, "talker", 4))
    assert cluster.condition("Ready")["reason"] == "RolloutStuck"
    cluster.edit(rollout={"maxUnavailable": 1}).run(40)
    assert (cluster.images(), cluster.replicas("talker")) == ({NEW_IMAGE}, 4)


@pytest.mark.parametrize("gpus", [{"a": 3, "b": 2}, {"a": 2, "b": 3}])
def test_the_largest_old_instance_stops_first_so_that_a_full_cluster_can_roll(gpus):
    cluster = Simulation(gpus=gpus, stages=AUTOSCALED_TALKER, replicas=2, rollout={"maxUnavailable": 1})
    before = cluster.run().scale("talker", 4).run().capacity()
    smaller, larger = sorted(before, key=lambda name: before[name]["talker"])
    assert before[smaller]["talker"] < before[larger]["talker"]
    cluster.edit(image=NEW_IMAGE).reconcile()
    assert cluster.instances() & before.keys() == {smaller}
    assert cluster.run(80).images() == {NEW_IMAGE}


def test_a_rollout_whose_room_goes_to_an_old_instances_waiting_replicas_names_a_cure_that_works():
    cluster = Simulation(
        gpus={"a": 5, "b": 2}, stages=AUTOSCALED_TALKER, replicas=2, rollout={"maxUnavailable": 1}
    )
    cluster.run().scale("talker", 4).run().edit(image=NEW_IMAGE).run(80)
    assert "Raise spec.rollout.maxUnavailable" in cluster.condition("Ready")["message"]
    assert cluster.edit(rollout={"maxUnavailable": 2}).run(80).images() == {NEW_IMAGE}


def test_a_lost_instance_starts_with_fewer_replicas_where_all_do_not_fit():
    cluster = Simulation(gpus={"a": 5, "b": 2}).run().scale("talker", 4).run()
    cluster.nodes["a"] = Node(ready=False)
    assert cluster.run(40).replicas("talker") == 1
    assert cluster.condition("Scaled")["reason"] == "ReplicaDoesNotFit"


@pytest.mark.parametrize(
    "edit",
    [
        {"stages": [{"name": "code2wav", "gpus": 1}, {"name": "talker", "shareGpusWith": "code2wav"}]},
        {"model": QWEN3_TTS},
    ],
    ids=["regrouped", "another-model"],
)
def test_an_old_instance_keeps_its_counts_until_it_stops(edit):
    cluster = Simulation().run().scale("talker", 3).run()
    (old,) = cluster.instances()

    def whole():
        assert old not in cluster.instances() or cluster.capacity()[old]["talker"] == 3

    cluster.edit(**edit).run(check=whole)
    assert old not in cluster.instances()
    assert ("OmniStage", "demo-talker") not in cluster.children


@pytest.mark.parametrize("changed", [with_stages_together, with_no_profile])
def test_a_new_catalog_changes_nothing_that_runs_and_scaling_goes_on(changed):
    cluster = Simulation().run().scale("talker", 3).run()
    cluster.writes.clear()
    with catalog(changed):
        assert cluster.run().writes == []
        assert cluster.edit(replicas=2).run().replicas("talker") == 6
    assert cluster.condition("Ready")["status"] == "True"


def test_the_next_rollout_takes_the_new_catalog():
    cluster = Simulation().run()
    with catalog(with_stages_together):
        assert cluster.run().pipeline["status"]["gpus"] == 2
        assert cluster.edit(image=NEW_IMAGE).run().pipeline["status"]["gpus"] == 1


@invalid_edits
def test_a_bad_edit_opens_no_network_policy(invalid):
    cluster = Simulation(gpus={"a": 2, "b": 2}, networkPolicy={"apiFrom": [{"podSelector": {}}]}).run()
    (policy,) = cluster.of_kind("NetworkPolicy")
    cluster.edit(networkPolicy=None, **invalid).run()
    del cluster.children["NetworkPolicy", policy["metadata"]["name"]]
    assert cluster.run().of_kind("NetworkPolicy") == [policy]

    cluster.nodes["a"] = Node(ready=False)
    (replacement,) = cluster.run().of_kind("NetworkPolicy")
    assert replacement["metadata"]["name"] != policy["metadata"]["name"]
    assert replacement["spec"]["ingress"][1:] == policy["spec"]["ingress"][1:]


def test_an_instance_that_loses_its_node_in_a_bad_rollout_comes_back_from_the_last_good_revision():
    cluster = Simulation(gpus={"a": 2, "b": 2, "c": 2}).run()
    good = cluster.pipeline["status"]["revision"]
    cluster.edit(image=BAD_IMAGE).run()
    cluster.nodes["a"] = Node(ready=False)
    (serving,) = cluster.run().capacity()
    assert serving.startswith(good)
    assert cluster.pipeline["status"]["lastGoodRevision"] == good
    assert cluster.condition("Stalled")["reason"] == "ImageUnavailable"


def test_the_last_good_revision_comes_back_when_its_gpus_do():
    cluster = Simulation(gpus={"a": 2, "b": 2}).run()
    good = cluster.pipeline["status"]["revision"]
    cluster.edit(image=BAD_IMAGE, rollout={"historyLimit": 0}).run()
    cluster.gpus["a"] = 1
    cluster.pods = [p for p in cluster.pods if (node_of(p), label(p, labels.STAGE)) != ("a", "talker")]
    cluster.run(15)
    cluster.gpus["a"] = 2
    (serving,) = cluster.run().capacity()
    assert serving.startswith(good)


def test_a_stalled_instance_gives_its_room_to_the_last_good_revision():
    cluster = Simulation(gpus={"a": 2, "b": 2}).run()
    good = cluster.pipeline["status"]["revision"]
    cluster.edit(image=BAD_IMAGE).run()
    cluster.nodes["a"] = Node(ready=False)
    (serving,) = cluster.run(150).capacity()
    assert serving.startswith(good)
    stalled = cluster.condition("Stalled")
    assert stalled["reason"] == "GaveWay"
    assert BAD_IMAGE in stalled["message"]


def test_history_is_bounded_and_always_has_the_last_good_revision():
    cluster = Simulation(rollout={"historyLimit": 2}).run()
    targets = [cluster.pipeline["status"]["revision"]]
    for level in range(5):
        cluster.edit(image=BAD_IMAGE, servedModelNames=[f"v{level}"]).run(8)
        targets.append(cluster.pipeline["status"]["revision"])
    assert cluster.revisions() == {targets[0], *targets[-3:]}
    assert len(cluster.of_kind("ConfigMap")) == 4


def test_going_back_to_a_revision_that_still_serves_makes_it_the_last_good_one_at_once():
    cluster = Simulation().run()
    first = cluster.pipeline["status"]["lastGoodRevision"]
    cluster.edit(image=NEW_IMAGE)
    while len(cluster.capacity()) < 2:
        cluster.reconcile()
        cluster.tick()
    cluster.edit(image=None).reconcile()
    assert cluster.pipeline["status"]["lastGoodRevision"] == first


def test_going_back_to_a_kept_spec_brings_back_its_default_image():
    cluster = Simulation().run()
    images = cluster.images()
    cluster.edit(image=NEW_IMAGE).run()
    cluster.installation = replace(cluster.installation, worker_image="newer:2")
    assert cluster.edit(image=None).run().images() == images


@pytest.mark.parametrize("is_target", [True, False])
def test_a_revision_from_a_newer_operator_is_left_alone(is_target):
    cluster = Simulation().run()
    (record,), pods = cluster.of_kind("ControllerRevision"), cluster.pod_names()
    record["data"]["version"] = 2
    if not is_target:
        cluster.edit(image=NEW_IMAGE)
    cluster.run()
    assert set(pods) <= set(cluster.pod_names())
    assert record in cluster.of_kind("ControllerRevision")
    assert record["data"]["name"] in cluster.pipeline["status"]["warnings"][0]
    assert cluster.condition("Ready")["reason"] == ("UnreadableRevision" if is_target else "Serving")


def test_a_deleted_revision_that_would_render_otherwise_is_replaced_within_the_budget():
    cluster = Simulation(replicas=2).run()
    cluster.installation = Installation(worker_image="newer:2", priority_class="handover")
    del cluster.children["ControllerRevision", cluster.of_kind("ControllerRevision")[0]["metadata"]["name"]]

    def within_budget():
        assert len(cluster.capacity()) >= 2
        assert len(cluster.instances()) <= 3

    assert cluster.run(40, check=within_budget).images() == {"newer:2"}


@invalid_edits
def test_a_held_pipeline_keeps_its_budget(invalid):
    cluster = Simulation(replicas=2, rollout={"maxSurge": 0, "maxUnavailable": 1}).run()
    cluster.edit(image=NEW_IMAGE).run(1)
    cluster.edit(rollout=None, **invalid)
    cluster.run(40, check=lambda: len(cluster.instances()) <= 2 or pytest.fail("it surged"))
    assert cluster.images() == {NEW_IMAGE}


@invalid_edits
def test_a_held_pipeline_keeps_its_counts_and_scalers(invalid):
    stages = [{"name": "talker", "replicas": 2}, {"name": "thinker", "autoscaling": {"maxReplicas": 3}}]
    cluster = Simulation(gpus={"a": 3, "small": 2, "b": 3}, stages=stages).run()
    before = copy.deepcopy(cluster.children)
    cluster.edit(stages=None, **invalid).scale("talker", 1)
    del cluster.children["OmniStage", "demo-thinker"]
    del cluster.children["HorizontalPodAutoscaler", "demo-thinker"]
    assert cluster.run().children == before

    cluster.nodes["a"] = Node(ready=False)
    assert {node_of(pod) for pod in cluster.run().pods} == {"b"}


@invalid_edits
def test_a_held_pipeline_counts_gpus_of_any_vendor(invalid):
    cluster = Simulation(gpu={"resourceName": "amd.com/gpu"}).run()
    assert cluster.edit(**invalid).run().pipeline["status"]["gpus"] == 2


@invalid_edits
def test_a_held_pipeline_follows_its_autoscaler(invalid):
    cluster = Simulation(autoscaling={"maxReplicas": 3}).run()
    assert len(cluster.edit(replicas=3, **invalid).run().capacity()) == 3


@invalid_edits
def test_a_count_that_was_never_applied_is_not_held(invalid):
    cluster = Simulation().run()
    pods = cluster.pod_names()
    cluster.edit(suspend=True, replicas=0).run()
    assert cluster.edit(suspend=None, replicas=2, **invalid).run().pod_names() == pods


@invalid_edits
def test_a_held_pipeline_heals_with_no_status(invalid):
    cluster = Simulation(gpus={"a": 2, "b": 2}).run().edit(**invalid).run()
    del cluster.pipeline["status"]
    cluster.nodes["a"] = Node(ready=False)
    assert {node_of(pod) for pod in cluster.run().pods} == {"b"}
    assert cluster.capacity()


def test_a_thousand_instances_cost_bounded_work_in_each_pass():
    cluster = Simulation(gpus={"a": 0}, replicas=1000)
    cluster.reconcile()
    assert len(cluster.instances()) == MOST_PER_PASS
    assert cluster.pipeline["status"]["desiredReplicas"] == 1000
    assert len(cluster.run(6).instances()) == MOST_UNPLACED


def test_a_placement_that_keeps_failing_backs_off_and_gives_the_schedulers_reason():
    cluster, tries = Simulation(gpus={"a": 2}), []
    for _ in range(300):
        placing = any(label(d, labels.ROLE) == labels.PLACEHOLDER_ROLE for d in cluster.of_kind("Deployment"))
        # As when a webhook adds requests to the stages alone.
        cluster.gpus["a"] = 2 if placing else 1
        before = cluster.instances()
        cluster.reconcile()
        tries += [cluster.now] * bool(cluster.instances() - before)
        cluster.tick()
    pauses = [later - earlier for earlier, later in pairwise(tries)]
    assert len(pauses) >= 3
    assert pauses == sorted(pauses)
    assert pauses[-1] > 4 * pauses[0]
    ready = cluster.condition("Ready")
    assert ready["reason"] == "PlacementFailing"
    assert "Insufficient nvidia.com/gpu" in ready["message"]


def test_common_labels_reach_every_child_and_pod():
    cluster, seen = Simulation(commonLabels={"team": "speech"}, stages=AUTOSCALED_TALKER), []
    cluster.run(check=lambda: seen.extend([*cluster.children.values(), *cluster.pods]))
    assert labels.PLACEHOLDER_ROLE in {label(each, labels.ROLE) for each in seen}
    assert {label(each, "team") for each in seen} == {"speech"}
