"""From a manifest to what the engine is given, by the way that a real pod takes."""

from e2e.engine.install import CHOSEN
from omni_operator.api.base import API_VERSION
from omni_operator.render.preview import preview
from omni_operator.render.settings import Installation
from omni_worker.contract.plan import LaunchPlan


def rendered(spec, name="voice", namespace="default"):
    metadata = {"name": name, "namespace": namespace}
    spec = {"engineVersion": CHOSEN.version.value} | spec
    manifest = {"apiVersion": API_VERSION, "kind": "OmniPipeline", "metadata": metadata, "spec": spec}
    return preview(manifest, Installation())


def plan_in(objects):
    [config_map] = [one for one in objects if one["kind"] == "ConfigMap"]
    [text] = config_map["data"].values()
    return LaunchPlan.model_validate_json(text)


def gpus_requested(objects):
    return sum(
        one["spec"]["replicas"] * int(container["resources"].get("limits", {}).get("nvidia.com/gpu", 0))
        for one in objects
        if one["kind"] == "Deployment"
        for container in one["spec"]["template"]["spec"]["containers"]
    )
