"""`kubectl omni version`."""

from importlib.metadata import version

from omni_operator.catalog.load import load_catalog
from omni_operator.cli.errors import CommandError
from omni_operator.cli.installation import Operator, find_operators
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import show, table, warn
from omni_worker.contract.engines import RELEASES


def show_versions(kubectl: Kubectl | None, output: str | None) -> None:
    plugin, engine = version("omni-operator"), load_catalog().engine_version
    engines = {known.value: release for known, release in RELEASES.items()}
    operators = _operators(kubectl) if kubectl else []
    if output:
        found = [{"namespace": o.namespace, "version": o.version, "image": o.image} for o in operators]
        show_data({"plugin": plugin, "engine": engine, "engines": engines, "operators": found}, output)
    else:
        rows = [["Operator:", f"{o.version} ({o.image} in {o.namespace})"] for o in operators]
        supported = [["Engine:", f"vllm-omni {release} ({known})"] for known, release in engines.items()]
        show(table([["Plugin:", plugin], *supported, *rows]))


def _operators(kubectl: Kubectl) -> list[Operator]:
    try:
        operators = find_operators(kubectl)
    except CommandError as error:
        warn(f"the operator's version is unknown: {error}")
        return []
    if not operators:
        warn("no operator runs in this cluster.")
    return operators
