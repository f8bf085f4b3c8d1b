"""Pipelines and the operator under the real Argo CD, as docs/gitops.md sets it up."""

import pytest

from e2e.cluster import lifecycle
from e2e.support import manifests
from e2e.support.api import BYTES_PER_FRAME
from e2e.support.argocd import OPERATOR, PIPELINES, argo_cd
from e2e.support.pipeline import START_TIMEOUT_SECONDS, Pipeline
from e2e.support.traffic import traffic
from e2e.waiting import consistently, eventually


@pytest.fixture(scope="module")
def models(new_namespace):
    with new_namespace() as name:
        yield name


@pytest.fixture(scope="module")
def argo(cluster, new_namespace, models):
    with new_namespace() as namespace, argo_cd(cluster, namespace) as running:
        running.create_application(PIPELINES, {"destination": {"namespace": models}})
        yield running


def prune(argo, pipeline, *others):
    argo.git.remove(pipeline.name, *others)
    argo.expect("Healthy")
    eventually(lambda: not (pipeline.children() or pipeline.kubectl.items("pods")), START_TIMEOUT_SECONDS)


def edit_by_hand(pipeline):
    """Returns once Argo CD has undone it. The field restarts nothing."""
    pipeline.patch({"rollout": {"maxSurge": 3}})
    eventually(lambda: pipeline.get()["spec"]["rollout"]["maxSurge"] == 1, START_TIMEOUT_SECONDS)


def test_a_pipeline_is_synced_rolled_refused_healed_and_pruned(argo, cluster, models):
    pipeline = Pipeline(cluster, models, "short")

    def commit(**fields):
        argo.git.write(manifests.stand_in(pipeline.name, rollout={"maxSurge": 1}, **fields))

    commit()
    tracked, first = argo.expect("Healthy")["resources"], pipeline.pod_uids()
    assert {each["name"] for each in tracked} == {"bystander", pipeline.name}
    assert len(first) == 2

    commit(stages={"vocodr": {}})
    argo.expect("Degraded", "InvalidSpec")
    assert pipeline.pod_uids() == first

    commit(servedModelNames=["second"])
    argo.expect("Healthy")
    assert pipeline.is_ready()
    assert first.isdisjoint(pipeline.pod_uids())

    edit_by_hand(pipeline)
    prune(argo, pipeline)


@pytest.mark.soak
def test_the_real_engine_fails_its_smoke_request_scales_sleeps_and_wakes(argo, cluster, models):
    pipeline = Pipeline(cluster, models, "tts")
    slow = {manifests.TALKER: manifests.slowed(0.05)}

    def commit(stages=slow, **fields):
        routed = {"router": {"name": "shared"}, "rollout": {"maxSurge": 1}}
        argo.git.write(manifests.router("shared"), manifests.speech("tts", stages=stages, **routed, **fields))

    commit()
    argo.expect("Progressing")
    health = {
        each["kind"]: each.get("health", {}).get("status") for each in argo.expect("Healthy")["resources"]
    }
    assert health == {"ConfigMap": None, "OmniPipeline": "Healthy", "OmniRouter": "Healthy"}
    first = pipeline.wait_ready().pod_uids()

    with traffic(pipeline, clients=4, pause=0) as tally:
        commit(manifests.CANNOT_ANSWER)
        argo.expect("Degraded", "SmokeTestFailed")
        commit()
        argo.expect("Healthy")
        assert pipeline.pod_uids() == first

        commit(
            autoscaling={
                "minReplicas": 0,
                "maxReplicas": 2,
                "targetConcurrency": 1,
                "scaleDownDelaySeconds": 5,
            }
        )
        argo.expect("Healthy")
        eventually(lambda: pipeline.get()["spec"]["replicas"] == 2, what="the autoscaler to add an instance")
        argo.expect("Healthy", "2 of 2")
        both = pipeline.pod_uids()
        edit_by_hand(pipeline)
        consistently(lambda: pipeline.get()["spec"]["replicas"] == 2 and pipeline.pod_uids() == both, 5)
    assert (tally.failed, tally.hung) == ([], [])

    argo.expect("Healthy", "Asleep")
    eventually(lambda: not pipeline.kubectl.items("pods", pipeline.selector), START_TIMEOUT_SECONDS)
    assert len(pipeline.api().speak(frames=3)) == 3 * BYTES_PER_FRAME
    prune(argo, pipeline, "shared")


@pytest.mark.soak
def test_the_operators_application_installs_it_and_its_deletion_leaves_pipelines_serving(
    argo, cluster, deploy
):
    operator = cluster.kubectl.within(lifecycle.OPERATOR_NAMESPACE)
    with lifecycle.chart_removed(cluster):
        argo.create_application(OPERATOR, {"source": {"helm": {"valuesObject": lifecycle.chart_values()}}})
        argo.expect("Healthy", name=OPERATOR)
        pipeline = deploy(manifests.stand_in("kept")).wait_ready()
        pods = pipeline.pod_uids()

        # Without this finalizer, Argo CD deletes none of an Application's objects.
        cascade = {"metadata": {"finalizers": ["resources-finalizer.argocd.argoproj.io"]}}
        argo.kubectl.patch("application", OPERATOR, cascade)
        argo.kubectl.delete("application", OPERATOR)

        assert not operator.items("deployments")
        assert operator.items("priorityclasses", "app.kubernetes.io/name=omni-operator")
        assert "deletionTimestamp" not in pipeline.get()["metadata"]
        assert pipeline.pod_uids() == pods
