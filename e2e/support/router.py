"""A handle on one OmniRouter in the local cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from e2e.cluster.base import Cluster
from e2e.cluster.kubectl import Kubectl, Manifest
from e2e.support.api import Api
from e2e.support.pipeline import Pipeline
from e2e.waiting import eventually
from omni_operator.api import labels
from omni_router.contract import SHARED_PORT, TABLE_PATH, Member, Table

_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Router:
    cluster: Cluster
    namespace: str
    name: str

    @property
    def kubectl(self) -> Kubectl:
        return self.cluster.kubectl.within(self.namespace)

    def wait_ready(self) -> Self:
        timeout = f"--timeout={_TIMEOUT_SECONDS}s"
        self.kubectl.run("wait", f"omnirouter/{self.name}", "--for=condition=Ready", timeout)
        return self

    def pods(self) -> list[Manifest]:
        return self.kubectl.items("pods", f"{labels.ROUTER}={self.name}")

    def api(self) -> Api:
        """The shared URL."""
        service = self.kubectl.get("service", self.name)["spec"]
        return Api(self.cluster.url(service["clusterIP"], service["ports"][0]["port"]))

    def models(self, pod: Manifest) -> list[str]:
        """What this pod serves. It follows `members` a moment later, once the router has read them."""
        api = Api(self.cluster.url(pod["status"]["podIP"], SHARED_PORT))
        return [model["id"] for model in api.get("/v1/models").json()["data"]]

    def members(self, pod: Manifest) -> dict[str, Member]:
        """As the kubelet has delivered them to this pod."""
        read = "import sys; print(open(sys.argv[1]).read())"
        text = self.kubectl.run(
            "exec", pod["metadata"]["name"], "--", "python3", "-c", read, TABLE_PATH
        ).stdout
        return {member.name: member for member in Table.model_validate_json(text).members}


@contextmanager
def routed(pipeline: Pipeline, **settings: object) -> Iterator[Router]:
    """Turns the pipeline's router on, and afterwards off until nothing of a router of its own is left."""
    pipeline.patch({"router": settings})
    try:
        name = eventually(lambda: pipeline.status()["router"], _TIMEOUT_SECONDS)
        pipeline.wait_ready()
        yield Router(pipeline.cluster, pipeline.namespace, name)
    finally:
        pipeline.patch({"router": None})
        left = f"{pipeline.selector},{labels.ROUTER}"
        eventually(lambda: not pipeline.kubectl.items("services", left), _TIMEOUT_SECONDS)
        eventually(lambda: not pipeline.kubectl.items("omnirouters", pipeline.selector), _TIMEOUT_SECONDS)
