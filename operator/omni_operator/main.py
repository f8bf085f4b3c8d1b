"""The `omni-operator` command."""

import gc
import re
import sys
from pathlib import Path
from typing import Final

import click
import uvloop
from kubernetes.aio.config import ConfigException

from omni_operator.controller import process, telemetry
from omni_operator.metrics.command import metrics_api
from omni_operator.render.settings import DEFAULT_ROUTER_IMAGE, DEFAULT_WORKER_IMAGE, Installation
from omni_worker.contract.engines import EngineVersion

_NAMESPACE_FILE: Final = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# Parsed JSON is most of what is allocated, and it holds no cycles for the collector to find.
_ALLOCATIONS_PER_COLLECTION: Final = 20_000
_NAMESPACE_NAME: Final = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def _namespace(text: str) -> str:
    if not _NAMESPACE_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a namespace's name. Give one name, with no pattern or comma.")
    return text


def _image_for_version(text: str) -> tuple[EngineVersion, str]:
    version, _, image = text.partition("=")
    if version not in list(EngineVersion) or not image:
        raise ValueError(f"{text!r} is not VERSION=IMAGE. The versions are {', '.join(EngineVersion)}.")
    return EngineVersion(version), image


def _pod_namespace() -> str | None:
    return _NAMESPACE_FILE.read_text().strip() if _NAMESPACE_FILE.exists() else None


@click.group(context_settings={"show_default": True})
@click.version_option(package_name="omni-operator")
def main() -> None:
    """Run vLLM-Omni pipelines on Kubernetes."""


main.add_command(metrics_api)


@main.command()
@click.option(
    "--namespace",
    "namespaces",
    type=_namespace,
    metavar="NAME",
    multiple=True,
    help="Manage this namespace only. May be repeated. Default: all namespaces.",
)
@click.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Default: the pod's service account, or else kubectl's configuration.",
)
@click.option("--worker-image", default=DEFAULT_WORKER_IMAGE, help="For pipelines that name no image.")
@click.option(
    "--worker-image-for",
    "worker_images",
    type=_image_for_version,
    metavar="VERSION=IMAGE",
    multiple=True,
    help="For an engine version. May be repeated. Default: --worker-image, with `-VERSION` after its tag.",
)
@click.option("--router-image", default=DEFAULT_ROUTER_IMAGE, help="For routers. It is the operator's own.")
@click.option(
    "--image-pull-secret",
    "image_pull_secrets",
    multiple=True,
    help="A pull secret for stage and router pods, in each pipeline's namespace. May be repeated.",
)
@click.option(
    "--priority-class", help="The PriorityClass that lets stage pods take their placeholder's room."
)
@click.option(
    "--own-namespace",
    type=_namespace,
    metavar="NAME",
    default=_pod_namespace,
    help="Where the operator runs: its Lease is there, and NetworkPolicies admit it. Default: the pod's.",
)
@click.option(
    "--set-user-ids/--no-set-user-ids",
    default=True,
    help="Run stage pods as user and group 1000. Turn it off on OpenShift, which assigns ids itself.",
)
@click.option("--leader-elect", is_flag=True, help="Reconcile only while holding the Lease.")
@click.option("--concurrency", type=click.IntRange(min=1), default=16, help="Pipelines reconciled at once.")
@click.option("--address", help="Where to listen. Default: every address.")
@click.option("--port", type=click.IntRange(1, 65535), default=8080, help="For /livez, /readyz and /metrics.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def run(
    *,
    namespaces: tuple[str, ...],
    kubeconfig: Path | None,
    worker_image: str,
    worker_images: tuple[tuple[EngineVersion, str], ...],
    router_image: str,
    image_pull_secrets: tuple[str, ...],
    priority_class: str | None,
    own_namespace: str | None,
    set_user_ids: bool,
    leader_elect: bool,
    concurrency: int,
    address: str | None,
    port: int,
    log_level: str,
) -> None:
    """Reconcile OmniPipelines."""
    if leader_elect and own_namespace is None:
        raise click.UsageError("--leader-elect needs a namespace for the Lease. Set --own-namespace.")
    telemetry.configure_logging(log_level)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    options = process.Options(
        installation=Installation(
            worker_image=worker_image,
            worker_images=dict(worker_images),
            router_image=router_image,
            image_pull_secrets=image_pull_secrets,
            priority_class=priority_class,
            namespace=own_namespace,
            sets_user_ids=set_user_ids,
        ),
        namespaces=tuple(sorted(set(namespaces))),
        kubeconfig=kubeconfig,
        lease_namespace=own_namespace if leader_elect else None,
        concurrency=concurrency,
        address=address,
        port=port,
    )
    try:
        stopped = uvloop.run(process.run(options))
    except ConfigException as error:
        raise click.ClickException(f"Cannot log in to a cluster: {error} Set --kubeconfig.") from error
    sys.exit(0 if stopped else 1)
