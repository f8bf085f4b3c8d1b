"""Leadership, listed namespaces, and a cluster that changes under the operator."""

import pytest

from e2e.cluster.control_plane import ControlPlane, Options
from e2e.paths import CRDS
from e2e.support.programs import definition
from e2e.waiting import eventually
from omni_operator.controller import kinds
from tests.support.api import KINDS, Api
from tests.support.chart_rights import grant_chart_rights
from tests.support.convergence import count_instances, end_state
from tests.support.fake_kubelet import FakeKubelet
from tests.support.operator_process import OperatorProcess
from tests.support.pipelines import STAGES, Pipeline

LEASE = ("Lease", "operator-everywhere", "omni-operator")
ELECTED = ("--leader-elect", f"--own-namespace={LEASE[1]}")


def leads(operator):
    return operator.metric("omni_operator_leader") == 1


@pytest.mark.usefixtures("kubelet")
def test_a_standby_takes_over_and_a_deposed_leader_exits(api, operator_kubeconfig, pipeline, tmp_path):
    first, second = (OperatorProcess(operator_kubeconfig, tmp_path / name, *ELECTED) for name in "ab")
    with first:
        eventually(lambda: leads(first))
        with second:
            pipeline.create().settle()
            assert second.get("/livez")[0] == second.get("/readyz")[0] == 200
            assert (leads(second), second.writes()) == (False, 0)
            holder = api.find(*LEASE)["spec"]["holderIdentity"]

            assert first.terminate() == 0

            assert api.find(*LEASE)["spec"].get("holderIdentity") != holder
            pipeline.edit(replicas=2).settle()
            assert leads(second)
            api.patch(*LEASE, {"spec": {"holderIdentity": "another"}})
            assert second.process.wait(timeout=60) == 1
            assert "another replica holds the Lease" in second.log.read_text()
    api.delete(*LEASE)


@pytest.mark.soak
@pytest.mark.usefixtures("kubelet")
def test_a_leader_that_is_cut_off_exits_before_the_standby_starts(api, operator_kubeconfig, proxy, tmp_path):
    with OperatorProcess(proxy.kubeconfig, tmp_path / "a", *ELECTED) as first:
        eventually(lambda: leads(first))
        with OperatorProcess(operator_kubeconfig, tmp_path / "b", *ELECTED) as second:
            proxy.reset_on = "/leases"

            eventually(lambda: leads(second))

            assert first.process.poll() == 1
    proxy.heal()
    api.delete(*LEASE)


@pytest.mark.usefixtures("kubelet")
def test_listed_namespaces_need_rights_in_those_alone(control_plane, new_pipeline, tmp_path):
    *listed, other = (new_pipeline().create() for _ in range(3))
    names = [pipeline.namespace for pipeline in listed]
    kubeconfig = grant_chart_rights(control_plane, "operator-in-a-few", watched=names)

    with OperatorProcess(
        kubeconfig, tmp_path / "log", *(f"--namespace={name}" for name in names)
    ) as operator:
        for pipeline in listed:
            pipeline.settle()

        assert not other.children()
        assert operator.metric("omni_operator_api_requests_total", code="403") == 0
        assert {record["level"] for record in operator.records()} == {"info"}


@pytest.mark.usefixtures("kubelet")
def test_in_a_backlog_pods_come_before_statuses(operator_kubeconfig, new_pipeline, tmp_path):
    pipelines = [new_pipeline().create() for _ in range(5)]

    with OperatorProcess(operator_kubeconfig, tmp_path / "log", "--concurrency=1") as operator:
        for pipeline in pipelines:
            pipeline.settle()

    messages = [record["message"] for record in operator.records()]
    first_status = next(index for index, text in enumerate(messages) if text.startswith("InstanceCreated"))
    started = [text for text in messages[:first_status] if text.startswith("Created Deployment")]
    assert len(started) > 2 * len(STAGES)


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    """For tests that would disturb the shared control plane."""
    directory = tmp_path_factory.mktemp("own-cluster")
    options = Options(crds=sorted(CRDS.glob("*.yaml")), node_lifecycle=False, raised_rate_limits=True)
    with (
        ControlPlane(directory, options) as plane,
        Api(plane.kubeconfig) as api,
        FakeKubelet(api),
        OperatorProcess(plane.kubeconfig, directory / "operator.log") as operator,
    ):
        yield plane, api
        assert operator.get("/livez")[0] == 200


def test_the_gateway_api_may_come_later(own_cluster):
    plane, api = own_cluster
    pipeline = Pipeline(api, "default", "routed").create(route={"parentRefs": [{"name": "gateway"}]})
    assert pipeline.wait_for("Stalled")["reason"] == "KindNotServed"
    route = kinds.ROUTE

    plane.kubectl.apply(definition(route.group, route.name, route.plural, [route.version]))

    pipeline.settle()
    api.delete("HTTPRoute", "default", "routed")
    eventually(lambda: pipeline.items("HTTPRoute"))
    pipeline.edit(route=None).settle()
    assert not pipeline.items("HTTPRoute")


def test_the_api_server_restarts_in_a_rollout(own_cluster):
    plane, api = own_cluster
    for namespace in ("disturbed", "reference"):
        plane.kubectl.create_namespace(namespace)
    reference = Pipeline(api, "reference").create(replicas=2, image="worker:2").settle()
    pipeline = Pipeline(api, "disturbed").create(replicas=2).settle()

    pipeline.edit(image="worker:2")
    eventually(lambda: len(pipeline.items("ControllerRevision")) == 2)
    plane.restart_api_server()

    samples = []

    def is_done():
        # No watch outlives the server, so the budgets are sampled, both kinds at one version.
        pods = api.call("list", kinds.POD.path("disturbed"))
        then = {"resourceVersion": pods["metadata"]["resourceVersion"], "resourceVersionMatch": "Exact"}
        deployments = api.call("list", KINDS["Deployment"].path("disturbed"), query=then)
        samples.append(count_instances(deployments["items"] + pods["items"]))
        return pipeline.is_settled() and end_state(pipeline) == end_state(reference)

    pipeline.eventually(is_done)
    assert all(instances <= 3 and serving >= 2 for instances, serving in samples), samples
