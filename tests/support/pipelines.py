"""A pipeline on a control plane, as a test sees it."""

import json
from dataclasses import dataclass

from e2e.waiting import consistently, eventually
from omni_operator.api import labels
from omni_operator.api.base import API_VERSION
from omni_operator.controller import kinds
from tests.support.api import Api

MODEL = "Qwen/Qwen3-Omni-30B-A3B-Instruct"
STAGES = ("thinker", "talker", "code2wav")
# Stages may go anywhere, so no instance waits for a placeholder.
ANYWHERE = {"type": "Mooncake", "mooncake": {"protocol": "TCP"}}

_TIMEOUT_SECONDS = 180


def three_stages(**overrides):
    """Stages with a GPU and so a pod each; `overrides` are by stage name."""
    return [{"name": name, "gpus": 1, **overrides.get(name, {})} for name in STAGES]


def pipeline_manifest(namespace, name, **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": "OmniPipeline",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"model": MODEL, "connector": ANYWHERE, "stages": three_stages(), **spec},
    }


def conditions_of(manifest):
    return {condition["type"]: condition for condition in manifest.get("status", {}).get("conditions", [])}


def is_converged(manifest):
    conditions = conditions_of(manifest)
    return (
        manifest.get("status", {}).get("observedGeneration") == manifest["metadata"]["generation"]
        and conditions["Ready"]["status"] == "True"
        and "Reconciling" not in conditions
    )


def stays_idle(proxy, pipeline, seconds=1.5):
    """Once the last statuses are in, nothing is written."""

    def quiet():
        before = len(proxy.writes_in(pipeline.namespace))
        consistently(lambda: len(proxy.writes_in(pipeline.namespace)) == before, seconds)
        return True

    return eventually(quiet, 30)


@dataclass(frozen=True)
class Pipeline:
    api: Api
    namespace: str
    name: str = "demo"

    def create(self, **spec):
        self.api.create(pipeline_manifest(self.namespace, self.name, **spec))
        return self

    def edit(self, **spec):
        self.api.patch("OmniPipeline", self.namespace, self.name, {"spec": spec})
        return self

    def delete(self):
        self.api.delete("OmniPipeline", self.namespace, self.name)

    def get(self):
        return self.api.find("OmniPipeline", self.namespace, self.name)

    def items(self, kind, selector=None):
        ours = f"{labels.PIPELINE}={self.name}"
        return self.api.items(kind, self.namespace, f"{ours},{selector}" if selector else ours)

    def children(self):
        """Leaves out the kinds that not every control plane serves."""
        served = (kind for kind in kinds.CHILDREN if kind not in (kinds.ROUTE, kinds.CLAIM_TEMPLATE))
        return [child for kind in served for child in self.items(kind.name)]

    def pod_uids(self):
        return {pod["metadata"]["uid"] for pod in self.items("Pod")}

    def events(self):
        events = self.api.items("Event", self.namespace)
        return [event for event in events if event["involvedObject"]["kind"] == "OmniPipeline"]

    def is_settled(self):
        """Ready, with nothing left of an earlier revision or count."""
        live = self.get()
        if not is_converged(live):
            return False
        status, pods = live["status"], self.items("Pod")
        return (
            [(each["revision"], each["phase"]) for each in status["instances"]]
            == [(status["revision"], "Serving")] * live["spec"]["replicas"]
            and len(pods) == sum(deployment["spec"]["replicas"] for deployment in self.items("Deployment"))
            and all(pod["status"]["phase"] == "Running" for pod in pods)
        )

    def settle(self):
        self.eventually(self.is_settled)
        return self

    def wait_for(self, condition, status="True"):
        """Returns the condition, once it is so for the current generation."""

        def holds():
            live = self.get()
            found = conditions_of(live)[condition]
            current = live["status"]["observedGeneration"] == live["metadata"]["generation"]
            return current and found["status"] == status and found

        return self.eventually(holds)

    def eventually(self, condition):
        try:
            return eventually(condition, _TIMEOUT_SECONDS)
        except AssertionError as error:
            error.add_note(f"{self.namespace}: {json.dumps((self.get() or {}).get('status'), indent=1)}")
            raise
