"""GPUs through ResourceClaims, with hand-published ResourceSlices and the real scheduler."""

import pytest

from e2e.waiting import consistently
from omni_operator.api import labels
from tests.support.chart_rights import create_priority_class
from tests.support.pipelines import ANYWHERE, Pipeline, is_converged

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.device_claims]

API_VERSION = "resource.k8s.io/v1"
ONE_NODE = {"type": "SharedMemory"}


class Devices:
    """A DeviceClass of the test's own, and nodes that have only its devices."""

    def __init__(self, kubectl, kubelet):
        self.name = f"{kubectl.namespace}.example.com"
        self._kubectl, self._kubelet = kubectl, kubelet
        selectors = [{"cel": {"expression": f"device.driver == '{self.name}'"}}]
        self._publish("DeviceClass", self.name, {"selectors": selectors})

    def add_node(self, name, count, model="small"):
        node = f"{self._kubectl.namespace}-{name}"
        self._kubelet.add_node(node, gpus=0)
        devices = [{"name": f"gpu-{n}", "attributes": {"model": {"string": model}}} for n in range(count)]
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        self._publish(
            "ResourceSlice", node, {"driver": self.name, "nodeName": node, "pool": pool, "devices": devices}
        )
        return node

    def held(self):
        """By pipeline, the count of its devices."""
        counts = {}
        for claim in self._kubectl.items("resourceclaims"):
            if results := claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results"):
                name = claim["metadata"]["labels"][labels.PIPELINE]
                counts[name] = counts.get(name, 0) + len(results)
        return counts

    def _publish(self, kind, name, spec):
        self._kubectl.apply(
            {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
        )


@pytest.fixture(scope="module")
def operator_flags(control_plane):
    """As the chart sets them. Without the class, a waiting rival may take the placeholder's devices."""
    return [f"--priority-class={create_priority_class(control_plane)}"]


@pytest.fixture
def kubectl(control_plane, pipeline):
    return control_plane.kubectl.within(pipeline.namespace)


@pytest.fixture
def devices(kubectl, kubelet):
    return Devices(kubectl, kubelet)


def nodes_of(pipeline):
    return {pod["spec"].get("nodeName") for pod in pipeline.items("Pod")}


def test_an_instance_goes_whole_to_the_one_node_that_has_its_devices(devices, pipeline, kubectl):
    devices.add_node("a", 2, "big")
    devices.add_node("b", 4)
    fits = devices.add_node("c", 3, "big")
    selectors = [f"device.attributes['{devices.name}'].model == 'big'"]

    pipeline.create(
        connector=ONE_NODE, gpu={"deviceClassName": devices.name, "selectors": selectors}
    ).settle()

    assert nodes_of(pipeline) == {fits}
    assert pipeline.get()["status"]["gpus"] == 3
    pipeline.eventually(lambda: devices.held() == {pipeline.name: 3})
    assert not [pod for pod in pipeline.items("Pod") if "nvidia.com/gpu" in str(pod["spec"]["containers"])]
    doctor = kubectl.run("omni", "doctor", pipeline.name, check=False).stdout
    assert f"needs 3 devices of {devices.name} on one node" in " ".join(doctor.split())


def test_two_instances_that_compete_for_too_few_devices_never_both_hold_a_part(devices, pipeline):
    devices.add_node("a", 4)
    rivals = [Pipeline(pipeline.api, pipeline.namespace, name) for name in ("one", "two")]
    for rival in rivals:
        rival.create(connector=ONE_NODE, gpu={"deviceClassName": devices.name})

    def winner():
        if len(held := devices.held()) > 1:
            pytest.fail(f"both hold devices: {held}")
        return next((rival for rival in rivals if is_converged(rival.get())), None)

    first = rivals[0].eventually(winner)
    (second,) = (rival for rival in rivals if rival is not first)
    second.eventually(lambda: second.wait_for("Reconciling")["reason"] == "InsufficientGpus")
    consistently(lambda: devices.held() == {first.name: 3}, 2)

    first.delete()
    second.settle()
    assert devices.held() == {second.name: 3}


def test_devices_that_are_freed_all_at_once_go_to_the_stages_and_not_to_a_rival(
    devices, pipeline, kubectl, control_plane
):
    devices.add_node("a", 4)
    # A scheduler that has just started tries pods of equal priority by name, so the rival would come first.
    rival, first = (Pipeline(pipeline.api, pipeline.namespace, name) for name in ("a", "b"))
    first.create(connector=ONE_NODE, gpu={"deviceClassName": devices.name})
    first.eventually(devices.held)
    rival.create(connector=ONE_NODE, gpu={"deviceClassName": devices.name})

    def stages_were_tried():
        pods = kubectl.items("pods", f"{labels.PIPELINE}={first.name},{labels.STAGE}")
        return sum(bool(pod["status"].get("conditions")) for pod in pods) == 3

    def only_the_stages_have_claims():
        return len(kubectl.items("resourceclaims", f"{labels.PIPELINE}={first.name}")) == 3

    first.eventually(stages_were_tried)
    with control_plane.scheduler_stopped():
        first.eventually(only_the_stages_have_claims)

    first.eventually(lambda: sum(devices.held().values()) >= 3)
    assert devices.held() == {first.name: 3}


def test_a_wrong_class_or_selector_is_named_and_its_correction_serves(devices, pipeline):
    devices.add_node("a", 3)

    pipeline.create(connector=ANYWHERE, gpu={"deviceClassName": "missing.example.com"})
    assert pipeline.wait_for("Stalled")["reason"] == "DeviceClassMissing"

    selectors = [f"device.attributes['{devices.name}'].colour == 'red'"]
    pipeline.edit(gpu={"deviceClassName": devices.name, "selectors": selectors})
    pipeline.eventually(lambda: pipeline.wait_for("Stalled")["reason"] == "DeviceSelectorFailed")

    pipeline.edit(gpu={"selectors": None}).settle()
