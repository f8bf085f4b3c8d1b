"""Runs programs from conda-forge in a pod, and defines their CRDs, which their packages do not carry."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from e2e.cluster.base import VOLUMES, Cluster
from e2e.cluster.kubectl import Kubectl, Manifest
from e2e.cluster.tools import ensure_packages
from e2e.images.local import STAND_IN
from e2e.paths import LOCAL
from e2e.waiting import eventually

# Where the pod sees VOLUMES / namespace / name.
MOUNT = "/programs"
OPEN_OBJECT: Manifest = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


@contextmanager
def running(
    cluster: Cluster,
    namespace: str,
    name: str,
    *,
    packages: Sequence[str],
    commands: Mapping[str, Sequence[str]],
    variables: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Each command gets a container, and an administrator's rights. Yields the pod's address."""
    prefix, kubectl = LOCAL / name, cluster.kubectl.within(namespace)
    ensure_packages(prefix, packages, description=f"Installing {name}")
    cluster.create_shared_claim(namespace, name)
    shutil.copytree(
        prefix, VOLUMES / namespace / name, symlinks=True, copy_function=os.link, dirs_exist_ok=True
    )
    environment = {"PATH": f"{MOUNT}/bin:/usr/bin:/bin", "HOME": "/tmp", **(variables or {})}
    shared = {
        "image": STAND_IN,
        "env": [{"name": key, "value": value} for key, value in environment.items()],
        "volumeMounts": [{"name": name, "mountPath": MOUNT}],
    }
    spec = {
        "containers": [{"name": each, "command": words, **shared} for each, words in commands.items()],
        "securityContext": {"runAsUser": os.getuid()},
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}}],
    }
    account = f"--serviceaccount={namespace}:default"
    kubectl.run("create", "clusterrolebinding", namespace, "--clusterrole=cluster-admin", account)
    try:
        kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        kubectl.run("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=3m")
        yield kubectl.get("pod", name)["status"]["podIP"]
    finally:
        kubectl.delete("pod", name)
        kubectl.delete("clusterrolebinding", namespace)


def definition(
    group: str,
    kind: str,
    plural: str,
    versions: Sequence[str],
    *,
    scope: str = "Namespaced",
    spec: Manifest = OPEN_OBJECT,
    has_status: bool = False,
) -> Manifest:
    """A CRD that validates nothing. `spec` is a schema with the defaults that a program relies on."""
    shared = {
        "served": True,
        "schema": {"openAPIV3Schema": OPEN_OBJECT | {"properties": {"spec": spec}}},
        "subresources": {"status": {}} if has_status else {},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": scope,
            "versions": [{"name": each, "storage": each == versions[0], **shared} for each in versions],
        },
    }


@contextmanager
def defined(kubectl: Kubectl, *definitions: Manifest) -> Iterator[None]:
    names = [f"customresourcedefinition/{each['metadata']['name']}" for each in definitions]
    kubectl.apply(*definitions)
    try:
        eventually(lambda: kubectl.run("wait", "--for=condition=Established", *names))
        yield
    finally:
        kubectl.run("delete", *names)
