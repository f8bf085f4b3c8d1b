"""What the chart gives the operator, without the rest of the chart: its rights and its priority class."""

from e2e.commands import run
from e2e.paths import CRDS

_CHART = CRDS.parent / "charts" / "omni-operator"


def grant_chart_rights(control_plane, namespace, *, watched=()):
    """Returns a kubeconfig for the service account of a release in the new `namespace`."""
    kubectl = control_plane.kubectl.create_namespace(namespace)
    values = [f"--set=watchNamespaces[{index}]={name}" for index, name in enumerate(watched)]
    account = _apply(control_plane, namespace, "operator-rbac.yaml", values)["serviceaccount"]
    return control_plane.kubeconfig_for_service_account(kubectl.namespace, account)


def create_priority_class(control_plane):
    """Returns the name of the class that lets stage pods take their placeholder's room."""
    return _apply(control_plane, "handover", "priority-class.yaml")["priorityclass"]


def _apply(control_plane, release, template, values=()):
    """Returns the names of the template's objects, by kind."""
    only = f"--show-only=templates/{template}"
    rendered = run("helm", "template", release, _CHART, f"--namespace={release}", only, *values).stdout
    applied = control_plane.kubectl.run("apply", "--filename=-", "--output=name", stdin=rendered).stdout
    return {kind.partition(".")[0]: name for kind, name in (line.split("/") for line in applied.split())}
