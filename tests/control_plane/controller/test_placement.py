"""Placeholders and preferences, as the real scheduler and admission judge them."""

import pytest

from omni_operator.api import labels
from omni_operator.render.affinity import ZONE
from tests.support.pipelines import ANYWHERE, conditions_of, three_stages

pytestmark = pytest.mark.usefixtures("operator")

ONE_NODE = {"type": "SharedMemory"}


def in_pool(name):
    return {"spec": {"nodeSelector": {"pool": name}}}


def kubectl_of(control_plane, pipeline):
    return control_plane.kubectl.within(pipeline.namespace)


@pytest.mark.parametrize("connector", [ONE_NODE, ANYWHERE], ids=["one-node", "anywhere"])
def test_instances_prefer_other_zones_and_nodes(kubelet, pipeline, connector):
    pool = pipeline.namespace
    zones = {f"{pool}-{name}": zone for name, zone in {"a": "east", "b": "east", "c": "west"}.items()}
    for node, zone in zones.items():
        kubelet.add_node(node, gpus=64, labels={"pool": pool, ZONE: zone})

    def nodes_of_heads():
        return {pod["spec"]["nodeName"] for pod in pipeline.settle().items("Pod", f"{labels.ROLE}=head")}

    pipeline.create(replicas=2, connector=connector, podTemplate=in_pool(pool))
    assert {zones[node] for node in nodes_of_heads()} == {"east", "west"}
    pipeline.edit(replicas=3)
    assert nodes_of_heads() == set(zones)


def test_a_limit_range_that_refuses_only_the_placeholder_names_the_cure(control_plane, pipeline):
    limits = [{"type": "Pod", "max": {"cpu": "4"}}]
    kubectl_of(control_plane, pipeline).apply(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "pods"}, "spec": {"limits": limits}}
    )
    resources = {"resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "2"}}}
    stages = [stage | resources for stage in three_stages()]

    stalled = pipeline.create(connector=ONE_NODE, stages=stages).wait_for("Stalled")

    assert stalled["reason"] == "PlaceholderTooLarge"
    assert "spec.connector.type: Auto" in stalled["message"]
    pipeline.edit(connector=ANYWHERE | {"type": "Auto"}).settle()


def test_a_quota_that_needs_limits_names_the_field(control_plane, pipeline):
    kubectl = kubectl_of(control_plane, pipeline)
    kubectl.run("create", "quota", "cpu", "--hard=limits.cpu=1000")
    pipeline.eventually(lambda: kubectl.get("quota", "cpu")["status"]["used"])

    stalled = pipeline.create().wait_for("Stalled")

    assert stalled["reason"] == "QuotaNeedsLimits"
    assert "resources.limits" in stalled["message"]


@pytest.mark.device_claims
def test_the_api_server_takes_a_placeholder_with_device_claims(pipeline):
    pod = {
        "resourceClaims": [{"name": "nic", "resourceClaimTemplateName": "nic"}],
        "containers": [{"name": "worker", "resources": {"claims": [{"name": "nic"}]}}],
    }

    pipeline.create(connector=ONE_NODE, podTemplate={"spec": pod})

    (placeholder,) = pipeline.eventually(lambda: pipeline.items("Pod"))
    assert len(placeholder["spec"]["resourceClaims"]) == len(three_stages())
    assert "Stalled" not in conditions_of(pipeline.get())
