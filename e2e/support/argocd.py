"""The real Argo CD in a pod, with the shipped Applications and health check, and a Git repository."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.base import VOLUMES, Cluster
from e2e.cluster.kubectl import Kubectl, Manifest
from e2e.cluster.tools import HELM_PACKAGE
from e2e.commands import run
from e2e.paths import CHART, ROOT
from e2e.support import programs
from e2e.support.manifests import merged
from e2e.support.pipeline import START_TIMEOUT_SECONDS
from e2e.waiting import eventually
from omni_operator.api.documents import load_documents

OPERATOR, PIPELINES = "omni-operator", "omni-pipelines"

_NAME = "argocd"
_EXAMPLES = ROOT / "examples" / "argocd"
_PACKAGES = ("argocd-cli=3.4.3", "git=2.56.0", HELM_PACKAGE, "redis-server=8.8.0")
_REDIS = "--redis=127.0.0.1:6379"
# One binary is every part of Argo CD, and a variable chooses the part.
_COMMANDS = {
    "redis": ["redis-server", "--bind", "127.0.0.1", "--save", ""],
    "repo-server": [
        *("env", "ARGOCD_BINARY_NAME=argocd-repo-server", "argocd"),
        *(_REDIS, "--address=127.0.0.1", "--disable-tls"),
    ],
    "controller": [
        *("env", "ARGOCD_BINARY_NAME=argocd-application-controller", "argocd"),
        *(_REDIS, "--repo-server=127.0.0.1:8081", "--repo-server-plaintext", "--persist-resource-health"),
    ],
}
_VARIABLES = {
    "ARGOCD_GPG_ENABLED": "false",
    "ARGOCD_PLUGINSOCKFILEPATH": "/tmp",
    "GIT_EXEC_PATH": f"{programs.MOUNT}/libexec/git-core",
}


@dataclass(frozen=True)
class Repository:
    """Holds the chart and a folder of pipelines, at the paths that the shipped Applications name."""

    path: Path

    def create(self) -> None:
        shutil.copytree(CHART, self.path / CHART.relative_to(ROOT))
        (self.path / "pipelines").mkdir()
        self._git("init", "--initial-branch=main")
        # Argo CD never prunes the last object of an Application by itself.
        self.write({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "bystander"}})

    def write(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            self._file(manifest["metadata"]["name"]).write_text(json.dumps(manifest))
        self._commit()

    def remove(self, *names: str) -> None:
        for name in names:
            self._file(name).unlink()
        self._commit()

    def head(self) -> str:
        return self._git("rev-parse", "HEAD")

    def _file(self, name: str) -> Path:
        return self.path / "pipelines" / f"{name}.json"

    def _commit(self) -> None:
        self._git("add", "--all")
        self._git("commit", "--message=Change")

    def _git(self, *arguments: str) -> str:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        return run(
            "git", *identity, *arguments, cwd=self.path, env={"PATH": os.environ["PATH"]}
        ).stdout.strip()


@dataclass(frozen=True)
class ArgoCd:
    kubectl: Kubectl
    git: Repository

    def create_application(self, name: str, changes: Manifest) -> None:
        """Applies the shipped example, with our repository and these changes to its `spec`."""
        examples = load_documents((_EXAMPLES / "application.yaml").read_bytes())
        (example,) = (each for each in examples if each["metadata"]["name"] == name)
        here = {
            "metadata": {"namespace": self.kubectl.namespace},
            "spec": merged({"source": {"repoURL": f"file://{programs.MOUNT}/git"}}, changes),
        }
        self.kubectl.apply(merged(example, here))

    def expect(self, health: str, message: str = "", *, name: str = PIPELINES) -> Manifest:
        """Waits until the newest commit is synced with this health, and an object has this message."""

        def reached() -> Manifest:
            # Argo CD polls Git only every few minutes, and ignores a new message under the same health.
            self.kubectl.run(
                "annotate", "--overwrite", "application", name, "argocd.argoproj.io/refresh=normal"
            )
            status: Manifest = self.kubectl.get("application", name)["status"]
            seen = (status["sync"]["status"], status["sync"]["revision"], status["health"]["status"])
            assert seen == ("Synced", self.git.head(), health), json.dumps(status)
            messages = [each.get("health", {}).get("message", "") for each in status["resources"]]
            assert any(message in each for each in messages), messages
            return status

        return eventually(reached, START_TIMEOUT_SECONDS, what=f"{name} to be {health}", longest_pause=3)


@contextmanager
def argo_cd(cluster: Cluster, namespace: str) -> Iterator[ArgoCd]:
    kubectl, git = cluster.kubectl.within(namespace), Repository(VOLUMES / namespace / _NAME / "git")
    kinds = {"Application": "applications", "AppProject": "appprojects"}
    with programs.defined(
        kubectl, *(programs.definition("argoproj.io", *each, ["v1alpha1"]) for each in kinds.items())
    ):
        _configure(kubectl)
        git.create()
        with programs.running(
            cluster, namespace, _NAME, packages=_PACKAGES, commands=_COMMANDS, variables=_VARIABLES
        ):
            yield ArgoCd(kubectl, git)


def _configure(kubectl: Kubectl) -> None:
    def named(api_version: str, kind: str, name: str) -> Manifest:
        labels = {"app.kubernetes.io/part-of": "argocd"}
        return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": labels}}

    allow_all = {
        "sourceRepos": ["*"],
        "destinations": [{"server": "*", "namespace": "*"}],
        "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
    }
    kubectl.apply(
        named("v1", "ConfigMap", "argocd-cm"),
        named("v1", "Secret", "argocd-secret") | {"stringData": {"server.secretkey": secrets.token_hex()}},
        named("argoproj.io/v1alpha1", "AppProject", "default") | {"spec": allow_all},
    )
    (health_checks,) = load_documents((_EXAMPLES / "argocd-cm.yaml").read_bytes())
    kubectl.patch("configmap", "argocd-cm", {"data": health_checks["data"]})
