import json
import os

import yaml

from e2e.cluster.kubectl import Kubectl
from e2e.cluster.tools import KUBERNETES_VARIABLE, KUBERNETES_VERSION, OLDEST_KUBERNETES_VERSION
from e2e.paths import CHART
from e2e.waiting import eventually


def test_a_service_account_may_do_only_what_it_is_granted(control_plane, kubectl, namespace):
    account = Kubectl(control_plane.kubeconfig_for_service_account(namespace, "default"))
    assert "Forbidden" in account.run("get", "pods", check=False).stderr

    kubectl.run("create", "role", "reader", "--verb=list", "--resource=pods")
    kubectl.run("create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={namespace}:default")
    assert eventually(lambda: account.run("get", "pods"))


def test_the_server_has_the_version_that_was_asked_for(control_plane):
    served = json.loads(control_plane.kubectl.run("get", "--raw=/version").stdout)["gitVersion"]
    assert served.startswith(f"v{os.environ.get(KUBERNETES_VARIABLE, KUBERNETES_VERSION)}")


def test_the_oldest_version_under_test_is_the_oldest_that_the_chart_admits():
    minor = OLDEST_KUBERNETES_VERSION.rpartition(".")[0]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"] == f">={minor}.0-0"
