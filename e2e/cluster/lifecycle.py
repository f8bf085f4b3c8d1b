"""Finding, starting and removing the local cluster, and installing the chart on it."""

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from e2e.cache import exclusively, step
from e2e.cluster.base import GPUS, VOLUMES, Cluster
from e2e.cluster.embedded.provider import EmbeddedCluster, why_embedded_cannot_run
from e2e.cluster.kind import KindCluster
from e2e.cluster.kubectl import Manifest
from e2e.cluster.tools import ensure_tools
from e2e.commands import Argument, SetupError, run
from e2e.engine.models import ensure_models
from e2e.images.builders import docker_answers
from e2e.images.local import OPERATOR, STAND_IN, WORKERS, ensure_image
from e2e.paths import CHART, CLUSTER, LOGS
from e2e.waiting import eventually

PROVIDER_VARIABLE = "OMNI_CLUSTER_PROVIDER"
OPERATOR_NAMESPACE = "omni-system"
RELEASE = "omni-operator"

_PROVIDERS = {provider.name: provider for provider in (KindCluster, EmbeddedCluster)}
_PROVIDER_FILE = CLUSTER / "provider"
_COMPLETE_FILE = CLUSTER / "complete"
_IMAGES = (OPERATOR, *WORKERS.values(), STAND_IN)
_NODE_TIMEOUT_SECONDS = 300


def choose_provider() -> Cluster:
    """The existing cluster's provider, else the one asked for, else the first that can run."""
    if name := _PROVIDER_FILE.read_text() if _PROVIDER_FILE.exists() else os.environ.get(PROVIDER_VARIABLE):
        if name not in _PROVIDERS:
            raise SetupError(f"{PROVIDER_VARIABLE} is {name!r}. Use one of: {', '.join(_PROVIDERS)}.")
        return _PROVIDERS[name]()
    if docker_answers():
        return KindCluster()
    if obstacle := why_embedded_cannot_run():
        raise SetupError(
            "No local cluster can run here. Do one of these:\n"
            "  - Install Docker and start it, so that `docker info` works. kind is then installed for you.\n"
            f"  - For the embedded cluster, {obstacle}."
        )
    return EmbeddedCluster()


def is_running() -> bool:
    ensure_tools()
    return _COMPLETE_FILE.exists() and choose_provider().kubectl.run("version", check=False).returncode == 0


def prepare() -> None:
    """Installs and builds all that a cluster needs, and starts nothing."""
    builder = choose_provider().builder
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(ensure_tools), pool.submit(ensure_models)]
        with exclusively("images"):
            for image in _IMAGES:
                ensure_image(builder, image)
        for job in jobs:
            job.result()


def up() -> Cluster:
    """A running cluster with the current images. Quick when little has changed."""
    prepare()
    with exclusively("cluster"):
        if not is_running():
            _remove()
            _start(choose_provider())
    cluster = choose_provider()
    for image in _IMAGES:
        cluster.load_image(image)
    return cluster


def down() -> None:
    with exclusively("cluster"):
        _remove()


@contextmanager
def borrowed() -> Iterator[Cluster]:
    """The cluster with the chart installed. One that was not running before is removed afterwards."""
    was_running = is_running()
    if was_running and os.environ.get("OMNI_KEEP_IMAGES"):
        yield choose_provider()
        return
    try:
        running = up()
        install_chart(running)
        yield running
    finally:
        if not was_running:
            down()


def chart_values(tag: str = "dev") -> Manifest:
    return {
        "image": {"registry": "localhost", "repository": "omni-operator", "tag": tag},
        "workerImage": {"repository": "omni-worker", "tag": tag},
        "replicas": 1,
        "metricsApi": {"enabled": True, "replicas": 1},
    }


def helm(cluster: Cluster, command: str, *arguments: Argument, values: Manifest | None = None) -> None:
    """Runs a command on the operator's release, and waits for its result."""
    flags = ["--namespace", OPERATOR_NAMESPACE, "--wait", "--timeout=5m", *(["--values=-"] if values else [])]
    run(
        "helm",
        command,
        RELEASE,
        *arguments,
        *flags,
        stdin=json.dumps(values),
        env=cluster.kubectl.environment,
    )


def install_chart(cluster: Cluster) -> None:
    """Installs or upgrades. The operator restarts only if its image or its settings have changed."""
    values = chart_values() | {"podAnnotations": {"build": cluster.load_image(OPERATOR)}}
    with exclusively("chart"), step("Installing the chart"):
        helm(cluster, "upgrade", CHART, "--install", "--create-namespace", "--force-conflicts", values=values)


@contextmanager
def chart_removed(cluster: Cluster) -> Iterator[None]:
    """For a scenario that installs the operator in a way of its own."""
    helm(cluster, "uninstall")
    try:
        yield
    finally:
        install_chart(cluster)


def _start(cluster: Cluster) -> None:
    VOLUMES.mkdir(parents=True)
    _PROVIDER_FILE.write_text(cluster.name)
    with step(f"Starting the {cluster.name} cluster"):
        cluster.start()
        cluster.kubectl.run("apply", "--filename", Path(__file__).with_name("capacity.yaml"))
        for node in GPUS:
            eventually(partial(_furnish, cluster, node), _NODE_TIMEOUT_SECONDS, what=f"{node} to be ready")
        eventually(lambda: cluster.kubectl.get("serviceaccount", "default"))
    _COMPLETE_FILE.touch()


def _furnish(cluster: Cluster, name: str) -> bool:
    cluster.set_gpus(name, GPUS[name])
    node = cluster.kubectl.get("node", name)
    assert node["status"]["allocatable"]["memory"] == "1Ti", "capacity.yaml is not in force"
    assert not node["spec"].get("taints"), node["status"]["conditions"]
    return True


def _remove() -> None:
    if _PROVIDER_FILE.exists():
        with step("Removing the cluster"):
            choose_provider().remove()
    for log in [*CLUSTER.glob("*.log"), *CLUSTER.glob("control-plane/*.log")]:
        LOGS.mkdir(exist_ok=True)
        log.replace(LOGS / log.name)
    if CLUSTER.exists():
        shutil.rmtree(CLUSTER)
