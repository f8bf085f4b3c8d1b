"""Helm takes the first release to this one and back, as docs/upgrade.md describes."""

import pytest

from e2e.cluster.lifecycle import chart_removed, chart_values, helm
from e2e.first_release import first_release
from e2e.images.local import FIRST_OPERATOR, FIRST_TAG, FIRST_WORKER, WORKER
from e2e.paths import CHART, ROOT
from e2e.support import manifests
from e2e.support.pipeline import START_TIMEOUT_SECONDS
from e2e.support.traffic import traffic
from e2e.waiting import eventually
from omni_operator.api import labels

pytestmark = pytest.mark.soak


def first_chart():
    return first_release() / CHART.relative_to(ROOT)


@pytest.fixture
def first_release_installed(cluster):
    for image in (FIRST_OPERATOR, FIRST_WORKER):
        cluster.load_image(image)
    with chart_removed(cluster):
        # The CRDs have stayed, and another scenario's Argo CD may own their fields.
        helm(cluster, "install", first_chart(), "--force-conflicts", values=chart_values(FIRST_TAG))
        yield


def upgrade(cluster):
    tags = "--set=image.tag=dev,workerImage.tag=dev,crds.install=true"
    helm(cluster, "upgrade", CHART, "--reset-then-reuse-values", tags)


def containers(pipeline):
    """A restarted container has a new id."""
    return {each["containerID"] for pod in pipeline.pods() for each in pod["status"]["containerStatuses"]}


def images(pipeline):
    return {each["image"] for pod in pipeline.pods() for each in pod["spec"]["containers"]}


def wait_for_a_pass(pipeline, limit):
    """Makes an edit that restarts nothing, so that the status must come from the operator that runs now."""
    pipeline.patch({"rollout": {"maxSurge": limit}})
    pipeline.wait_ready()


@pytest.mark.usefixtures("first_release_installed")
def test_an_upgrade_a_rollout_and_a_rollback_fail_no_request(cluster, deploy, record_property):
    pipeline = deploy(manifests.speech("tts", image=None)).wait_ready()
    old = containers(pipeline)
    assert images(pipeline) == {FIRST_WORKER}

    with traffic(pipeline) as tally:
        tally.wait_for_more()
        upgrade(cluster)
        wait_for_a_pass(pipeline, 2)
        assert pipeline.status()["lastGoodRevision"]
        tally.wait_for_more()
        assert containers(pipeline) == old

        pipeline.kubectl.run("omni", "restart", pipeline.name)
        eventually(lambda: images(pipeline) == {WORKER}, START_TIMEOUT_SECONDS)
        pipeline.wait_ready()
        new = containers(pipeline)
        tally.wait_for_more()

        helm(cluster, "rollback")
        wait_for_a_pass(pipeline, 3)
        assert "lastGoodRevision" not in pipeline.status()
        tally.wait_for_more()
        assert containers(pipeline) == new

    record_property("requests", tally.requests)
    assert (tally.failed, tally.hung) == ([], [])


@pytest.mark.usefixtures("first_release_installed")
def test_newer_fields_survive_going_back_only_if_the_crds_stay(cluster, deploy, kubectl):
    def mounts_keys():
        return any("secret" in volume for pod in keyed.pods() for volume in pod["spec"]["volumes"])

    def service_is_on_the_router():
        return labels.ROUTER in kubectl.get("service", routed.name)["spec"]["selector"]

    upgrade(cluster)
    kubectl.run("create", "secret", "generic", "callers", "--from-literal=shop=key-of-this-test")
    keyed = deploy(manifests.stand_in("keyed", apiKeysSecretRef={"name": "callers"}))
    routed = deploy(manifests.stand_in("routed", router={}))
    pods, keyed_pods = routed.wait_ready().pod_uids(), keyed.wait_ready().pod_uids()
    assert service_is_on_the_router()

    helm(cluster, "upgrade", first_chart(), "--set=crds.install=false", values=chart_values(FIRST_TAG))
    assert "apiKeysSecretRef" in eventually(lambda: keyed.conditions()["Stalled"])["message"]
    assert (routed.pod_uids(), keyed.pod_uids()) == (pods, keyed_pods)
    assert mounts_keys()
    assert routed.api().get("/health").ok

    upgrade(cluster)
    keyed.wait_ready(may_stall=True)
    helm(cluster, "rollback", "1")
    eventually(lambda: "apiKeysSecretRef" not in keyed.get()["spec"])
    eventually(lambda: keyed.pods() and not mounts_keys())
    eventually(lambda: not service_is_on_the_router())
    assert routed.wait_ready().pod_uids() == pods
    assert kubectl.find("omnirouter", "routed-router")
