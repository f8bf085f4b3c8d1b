"""Today's operator takes over from the real operator of the first release, which comes from Git's history."""

import pytest

from e2e.first_release import first_release
from e2e.waiting import eventually
from omni_operator.api import labels
from tests.support.operator_process import OperatorProcess, altered_commands
from tests.support.pipelines import conditions_of, three_stages


@pytest.fixture
def old_commands(tmp_path):
    roots = [str(first_release() / root) for root in ("operator", "worker_image")]
    return altered_commands(tmp_path, f"import sys\nsys.path[:0] = {roots}")


def running(pipeline):
    """Its pods, and the generations of its Deployments, which any change of their specs would raise."""
    deployments = pipeline.items("Deployment")
    return pipeline.pod_uids(), {
        each["metadata"]["uid"]: each["metadata"]["generation"] for each in deployments
    }


# A shallow clone lacks the release. tests/operator/plan/test_upgrade.py has samples of what it stores.
@pytest.mark.soak
@pytest.mark.usefixtures("kubelet")
def test_an_upgrade_and_its_rollback_change_no_pod(
    api, control_plane, old_commands, new_pipeline, proxy, tmp_path
):
    pipelines = plain, one_node, one_pod, scaled, bad_rollout, invalid = [new_pipeline() for _ in range(6)]
    old = OperatorProcess(proxy.kubeconfig, tmp_path / "old.log", commands=old_commands)
    with old:
        one_node.create(connector={}, replicas=2)
        one_pod.create(connector={"sharedMemory": {"scope": "Pod"}})
        scaled.create(stages=three_stages(talker={"autoscaling": {"maxReplicas": 4}}))
        for pipeline in (plain, bad_rollout, invalid):
            pipeline.create()
        for pipeline in pipelines:
            pipeline.settle()
        api.patch("OmniStage", scaled.namespace, "demo-talker", {"spec": {"replicas": 3}}, "scale")
        scaled.eventually(lambda: len(scaled.pod_uids()) == 5 and scaled.is_settled())
        bad_rollout.edit(image="bad:1").wait_for("Stalled")
        eventually(lambda: len(bad_rollout.pod_uids()) == 6)
        invalid.edit(profile="no-such-profile").wait_for("Stalled")
    before, reasons = list(map(running, pipelines)), list(map(reason_of, pipelines))
    assert not any("lastGoodRevision" in pipeline.get()["status"] for pipeline in pipelines)

    with OperatorProcess(proxy.kubeconfig, tmp_path / "new.log", "--worker-image=worker:new"):
        for pipeline in pipelines:
            pipeline.eventually(lambda each=pipeline: each.get()["status"]["lastGoodRevision"])
        assert list(map(running, pipelines)) == before
        assert list(map(reason_of, pipelines)) == reasons

    with old:
        for pipeline in pipelines:
            pipeline.eventually(lambda each=pipeline: "lastGoodRevision" not in each.get()["status"])
        assert list(map(running, pipelines)) == before

    with OperatorProcess(proxy.kubeconfig, tmp_path / "new.log", "--worker-image=worker:new"):
        plain.eventually(lambda: plain.get()["status"]["lastGoodRevision"])
        (head,) = plain.items("Pod", f"{labels.ROLE}=head")
        plain.edit(servedModelNames=["renamed"]).settle()
        control_plane.kubectl.within(plain.namespace).run("omni", "rollout", "undo", "demo")
        (again,) = plain.settle().items("Pod", f"{labels.ROLE}=head")
        assert again["spec"]["containers"][0]["image"] == head["spec"]["containers"][0]["image"]
        assert again["metadata"]["labels"] == head["metadata"]["labels"]


def reason_of(pipeline):
    return conditions_of(pipeline.get())["Ready"]["reason"]
