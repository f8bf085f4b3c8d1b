"""Operators here have the chart's rights and no more, and reach the API server through a proxy."""

import itertools

import pytest

from tests.support.api import KINDS, Api
from tests.support.api_proxy import ApiProxy
from tests.support.chart_rights import grant_chart_rights
from tests.support.operator_fixtures import api, kubelet  # noqa: F401
from tests.support.operator_process import OperatorProcess
from tests.support.pipelines import Pipeline

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def operator_kubeconfig(control_plane):
    return grant_chart_rights(control_plane, "operator-everywhere")


@pytest.fixture(scope="module")
def proxy(operator_kubeconfig, tmp_path_factory):
    with Api(operator_kubeconfig) as own, ApiProxy(own, tmp_path_factory.mktemp("proxy")) as running:
        yield running


@pytest.fixture(scope="module")
def operator_flags():
    """A module overrides this to give its operator more flags."""
    return []


@pytest.fixture(scope="module")
def shared_operator(proxy, kubelet, operator_flags, tmp_path_factory):  # noqa: F811
    log = tmp_path_factory.mktemp("operator") / "operator.log"
    # A test may leave the writes of many pipelines hanging at once.
    with OperatorProcess(proxy.kubeconfig, log, "--concurrency=64", *operator_flags) as running:
        yield running


@pytest.fixture
def operator(shared_operator, proxy):
    """One for the whole module, as it takes seconds to start. It must never fail unexpectedly."""
    earlier = len(shared_operator.log.read_text().splitlines())
    if shared_operator.process.poll() is not None:
        shared_operator.start()
    yield shared_operator
    proxy.heal()
    print(*shared_operator.log.read_text().splitlines()[earlier:], sep="\n")
    records = shared_operator.records()[earlier:]
    assert not [each for each in records if "error" in each and each["logger"].startswith("omni_operator")]


@pytest.fixture
def new_pipeline(api):  # noqa: F811
    """Gives a pipeline that is still to be created, in a new namespace."""
    made = []

    def make():
        namespace = f"controller-{next(_numbers)}"
        api.call("create", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        made.append(Pipeline(api, namespace))
        return made[-1]

    yield make
    # The namespaces stay: emptying one costs the control plane more than a test does.
    for each in made:
        for kind in ("OmniPipeline", "OmniRouter"):
            api.call("delete", KINDS[kind].path(each.namespace))


@pytest.fixture
def pipeline(new_pipeline):
    return new_pipeline()
