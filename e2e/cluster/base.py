"""What the demo and the scenarios can do with a local cluster, whichever provider runs it."""

import socket
from abc import ABC, abstractmethod

from e2e.cache import digest, exclusively, step
from e2e.cluster.forwarding import listen_and_forward
from e2e.cluster.kubectl import Kubectl, Manifest
from e2e.commands import Argument, Completed, run
from e2e.engine.install import ENGINES
from e2e.images.builders import Builder
from e2e.images.local import ensure_image, short_name
from e2e.paths import CLUSTER, MODELS

GPUS = {"node1": 2, "node2": 4}
NODES = tuple(GPUS)
GPU_RESOURCE = "nvidia.com/gpu"
KUBECONFIG = CLUSTER / "kubeconfig"
# Every node sees this directory, so a claim under it behaves like network storage.
VOLUMES = CLUSTER / "volumes"

# The runtime mounts these in every container, so pod specs need no hostPath and can pass `restricted`.
MODELS_IN_PODS = "/opt/models"
_CONTAINER_MOUNTS = {"/opt/engines": ENGINES, MODELS_IN_PODS: MODELS}

# Faster than the defaults, so that scenarios about autoscaling and lost nodes take seconds.
CONTROLLER_MANAGER_SETTINGS = {
    "horizontal-pod-autoscaler-sync-period": "2s",
    "node-monitor-period": "2s",
    "node-monitor-grace-period": "20s",
}
# A changed Secret or ConfigMap reaches pods at the next sync, which is a minute apart by default.
KUBELET_SETTINGS = {"nodeLeaseDurationSeconds": 16, "syncFrequency": "10s"}

_CUT_RULES = (("PREROUTING", "--in-interface"), ("POSTROUTING", "--out-interface"))


class Cluster(ABC):
    """Two nodes with pretend GPUs. All state is on disk, so any process can use a running cluster."""

    name: str
    builder: Builder

    def __init__(self) -> None:
        self.kubectl = Kubectl(KUBECONFIG)
        self._cut: set[str] = set()
        self._forwarded_ports: dict[tuple[str, int], int] = {}

    @abstractmethod
    def start(self) -> None:
        """Writes KUBECONFIG, which works from this machine's own network."""

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def node_command(self, node: str) -> list[str]:
        """Goes before a command to run it on the node."""

    @abstractmethod
    def connect(self, node: str, address: str, port: int) -> socket.socket:
        """A TCP connection as made from the node."""

    @abstractmethod
    def import_image(self, image: str) -> None: ...

    def load_image(self, image: str) -> str:
        """Builds it and gives it to the nodes, if they lack this build. Returns the build's key."""
        with exclusively("images"):
            key = ensure_image(self.builder, image)
            loaded = CLUSTER / f"{short_name(image)}.loaded"
            if not loaded.exists() or loaded.read_text() != key:
                with step(f"Loading {image}"):
                    self.import_image(image)
                loaded.write_text(key)
            return key

    def on_node(self, node: str, *command: Argument, stdin: str = "", check: bool = True) -> Completed:
        return run(*self.node_command(node), *command, stdin=stdin, check=check)

    def url(self, address: str, port: int) -> str:
        """A loopback URL for a ClusterIP or a pod's IP. Each connection to a Service is balanced anew."""

        def connect() -> socket.socket:
            return self.connect(next(node for node in NODES if node not in self._cut), address, port)

        if (address, port) not in self._forwarded_ports:
            listener = socket.create_server(("127.0.0.1", 0))
            listen_and_forward(listener, connect)
            self._forwarded_ports[address, port] = listener.getsockname()[1]
        return f"http://127.0.0.1:{self._forwarded_ports[address, port]}"

    def cut_link(self, node: str) -> None:
        """Silently drops all that enters or leaves the node. Its pods keep running."""
        self._change_cut_rules(node, "--insert")
        self._cut.add(node)

    def restore_link(self, node: str) -> None:
        self._change_cut_rules(node, "--delete")
        self._cut.discard(node)

    def _change_cut_rules(self, node: str, action: str) -> None:
        for chain, side in _CUT_RULES:
            self.on_node(
                node, "iptables", "--wait", "-t", "mangle", action, chain, side, "eth0", "-j", "DROP"
            )

    def set_gpus(self, node: str, count: int) -> None:
        """The scheduler and the kubelet count them. No device reaches a pod."""
        amount = {GPU_RESOURCE: str(count)}
        change = {"status": {"capacity": amount, "allocatable": amount}}
        self.kubectl.patch("node", node, change, subresource="status")

    def create_models_claim(self, namespace: str, name: str = "models") -> None:
        """A read-only claim with a directory for each tiny model."""
        self.kubectl.apply(*self._claim(namespace, name, str(MODELS), "ReadOnlyMany"))

    def create_shared_claim(self, namespace: str, name: str) -> None:
        """An empty claim that any pod on any node may write, kept at VOLUMES / namespace / name."""
        directory = VOLUMES / namespace / name
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o777)
        self.kubectl.apply(*self._claim(namespace, name, str(directory), "ReadWriteMany"))

    def _claim(self, namespace: str, name: str, path: str, mode: str) -> list[Manifest]:
        # A volume is never bound twice, and a namespace's name may be used again.
        volume = f"{name}-{digest(self.kubectl.get('namespace', namespace)['metadata']['uid'])}"
        shared = {"accessModes": [mode], "storageClassName": ""}
        size = {"storage": "1Gi"}
        return [
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": shared | {"capacity": size, "hostPath": {"path": path}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name, "namespace": namespace},
                "spec": shared | {"resources": {"requests": size}, "volumeName": volume},
            },
        ]


def with_our_mounts(runtime_spec: Manifest) -> Manifest:
    """The OCI spec from which containerd starts every container's."""
    ours = [
        {"destination": destination, "source": str(source), "type": "bind", "options": ["rbind", "ro"]}
        for destination, source in _CONTAINER_MOUNTS.items()
    ]
    return runtime_spec | {"mounts": [*runtime_spec["mounts"], *ours]}
