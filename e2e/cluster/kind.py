"""The local cluster on kind, for machines with a Docker engine."""

import json
import socket
import subprocess
from threading import Thread

import yaml

from e2e.cluster.base import (
    CONTROLLER_MANAGER_SETTINGS,
    KUBECONFIG,
    KUBELET_SETTINGS,
    NODES,
    VOLUMES,
    Cluster,
    with_our_mounts,
)
from e2e.cluster.kubectl import Manifest
from e2e.cluster.tools import KUBERNETES_VERSION, ensure_packages
from e2e.commands import Argument, run
from e2e.engine.install import ENGINES
from e2e.images.builders import Docker
from e2e.paths import CLONE_ID, LOCAL, MODELS, TOOLS

_NAME = f"omni-{CLONE_ID}"
_PREFIX = LOCAL / "kind"
_RUNTIME_SPEC = "/etc/containerd/cri-base.json"
# Docker's default of 64 MiB is a kind node's /dev/shm, which hostIPC pods share.
_SHARED_MEMORY_SIZE = "4g"
# Relays standard input and output, and ends when either side does.
_RELAY = 'exec 3<>"/dev/tcp/$0/$1" 4<&0 || exit; cat <&3 & cat <&4 >&3 & wait -n; kill $(jobs -p)'


class KindCluster(Cluster):
    name = "kind"
    builder = Docker()

    def start(self) -> None:
        image = f"--image=kindest/node:v{KUBERNETES_VERSION}"
        _kind(
            "create",
            "cluster",
            image,
            "--config=-",
            "--kubeconfig",
            KUBECONFIG,
            stdin=yaml.safe_dump(config()),
        )
        for node in NODES:
            spec = with_our_mounts(json.loads(self.on_node(node, "cat", _RUNTIME_SPEC).stdout))
            self.on_node(node, "tee", _RUNTIME_SPEC, stdin=json.dumps(spec))
            self.on_node(node, "systemctl", "restart", "containerd")
            self.on_node(node, "mount", "-o", f"remount,size={_SHARED_MEMORY_SIZE}", "/dev/shm")

    def remove(self) -> None:
        # What pods wrote there belongs to their users, not to ours.
        self.on_node(NODES[0], "find", VOLUMES, "-mindepth", "1", "-delete", check=False)
        _kind("delete", "cluster", "--kubeconfig", KUBECONFIG)

    def node_command(self, node: str) -> list[str]:
        return ["docker", "exec", "--interactive", _container(node)]

    def connect(self, node: str, address: str, port: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*self.node_command(node), "bash", "-c", _RELAY, address, str(port)]
            relay = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.DEVNULL
            )
        Thread(target=relay.wait, daemon=True).start()
        return ours

    def import_image(self, image: str) -> None:
        _kind("load", "docker-image", image, "--nodes", ",".join(map(_container, NODES)))


def config() -> Manifest:
    mounts = [
        {"hostPath": str(path), "containerPath": str(path)} for path in (ENGINES, MODELS, TOOLS, VOLUMES)
    ]
    workers = [
        {
            "role": "worker",
            "extraMounts": mounts,
            "kubeadmConfigPatches": [_patch("JoinConfiguration", {"nodeRegistration": {"name": node}})],
        }
        for node in NODES
    ]
    return {
        "apiVersion": "kind.x-k8s.io/v1alpha4",
        "kind": "Cluster",
        "featureGates": {"MutatingAdmissionPolicy": True},
        "runtimeConfig": {"admissionregistration.k8s.io/v1beta1": "true"},
        "kubeadmConfigPatches": [
            _patch("ClusterConfiguration", {"controllerManager": {"extraArgs": CONTROLLER_MANAGER_SETTINGS}}),
            _patch("KubeletConfiguration", KUBELET_SETTINGS),
        ],
        "nodes": [{"role": "control-plane"}, *workers],
    }


def _patch(kind: str, fields: Manifest) -> str:
    return yaml.safe_dump({"kind": kind, **fields})


def _container(node: str) -> str:
    """kind numbers its workers from the second on."""
    number = NODES.index(node) + 1
    return f"{_NAME}-worker{number if number > 1 else ''}"


def _kind(*arguments: Argument, stdin: str = "") -> None:
    ensure_packages(_PREFIX, ["kubernetes-kind=0.31.0"], description="Installing kind")
    run(_PREFIX / "bin" / "kind", *arguments, "--name", _NAME, stdin=stdin)
