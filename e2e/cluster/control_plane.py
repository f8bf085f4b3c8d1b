"""A real etcd, API server, controller manager and scheduler. Needs no root, and several can coexist."""

import base64
import json
import shutil
import socket
import ssl
import subprocess
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from e2e.cluster.kubectl import Kubectl
from e2e.cluster.pki import Authority
from e2e.cluster.tools import ensure_server_programs
from e2e.commands import SetupError
from e2e.waiting import eventually

LOOPBACK = "127.0.0.1"
SERVICE_RANGE = "10.96.0.0/16"

_API_HOSTS = ("10.96.0.1", "kubernetes", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")
_FRONT_PROXY = "front-proxy-client"
_RAISED_RATE_LIMITS = ("--kube-api-qps=1000", "--kube-api-burst=1000")
_START_TIMEOUT_SECONDS = 240
_SHOWN_LOG_CHARACTERS = 2000


@dataclass(frozen=True, kw_only=True)
class Options:
    address: str = LOOPBACK
    # Applied before the controller manager starts, whose garbage collector takes 30 s to notice later CRDs.
    crds: Sequence[Path] = ()
    # False leaves the API server alone with its objects: no controller manager and no scheduler.
    controllers: bool = True
    # False keeps Node objects that have no kubelet ready and free of taints.
    node_lifecycle: bool = True
    # At the default limits, a benchmark measures the limits.
    raised_rate_limits: bool = False
    api_server_flags: Sequence[str] = ()
    controller_manager_flags: Sequence[str] = ()
    scheduler_flags: Sequence[str] = ()


class ControlPlane:
    """Use as a context manager. Logs, keys and data are kept in `directory`."""

    def __init__(self, directory: Path, options: Options | None = None) -> None:
        self.directory = directory
        self.options = options or Options()
        self._programs = ensure_server_programs()
        self.port, self._etcd_port, self._etcd_peer_port = _free_ports(3)
        self.url = f"https://{self.options.address}:{self.port}"
        self.authority = Authority(directory / "pki", "cluster")
        self._front_authority = Authority(directory / "pki", "front-proxy")
        self._token_signer = self.authority.issue("service-accounts")
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self.kubeconfig = self.kubeconfig_for_user("admin", groups=["system:masters"])
        self.kubectl = Kubectl(self.kubeconfig)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._start_etcd()
        self.start_api_server()
        if self.options.crds:
            files = [f"--filename={path}" for path in self.options.crds]
            self.kubectl.run("apply", "--server-side", *files)
            established = ("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
            eventually(lambda: self.kubectl.run(*established))
        if self.options.controllers:
            self._start_controller_manager()
            self._start_scheduler()

    def stop(self) -> None:
        for name in reversed(list(self._processes)):
            self._kill(name)
        shutil.rmtree(self.directory / "etcd", ignore_errors=True)

    def stop_api_server(self) -> None:
        """Abruptly, as a crash would."""
        self._kill("kube-apiserver")

    def start_api_server(self) -> None:
        self._spawn("kube-apiserver", *self._api_server_flags())
        eventually(self._api_server_is_ready, _START_TIMEOUT_SECONDS, what="the API server")

    def restart_api_server(self) -> None:
        self.stop_api_server()
        self.start_api_server()

    @contextmanager
    def scheduler_stopped(self) -> Iterator[None]:
        self._kill("kube-scheduler")
        try:
            yield
        finally:
            self._start_scheduler()

    def kubeconfig_for_user(self, name: str, *, groups: Sequence[str] = (), url: str | None = None) -> Path:
        identity = self.authority.issue(name, groups=groups)
        credentials = {
            "client-certificate-data": _encoded(identity.certificate),
            "client-key-data": _encoded(identity.key),
        }
        return self._write_kubeconfig(credentials, namespace="default", url=url or self.url)

    def kubeconfig_for_service_account(self, namespace: str, name: str) -> Path:
        """The service account must exist."""
        token = self.kubectl.within(namespace).run("create", "token", name, "--duration=24h").stdout.strip()
        return self._write_kubeconfig({"token": token}, namespace=namespace, url=self.url)

    def _write_kubeconfig(self, credentials: dict[str, str], *, namespace: str, url: str) -> Path:
        cluster = {"server": url, "certificate-authority-data": _encoded(self.authority.certificate)}
        context = {"cluster": "local", "user": "local", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": credentials}],
            "contexts": [{"name": "local", "context": context}],
        }
        path = self.directory / f"{uuid.uuid4().hex[:8]}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def _start_etcd(self) -> None:
        clients = f"http://{LOOPBACK}:{self._etcd_port}"
        self._spawn(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls=http://{LOOPBACK}:{self._etcd_peer_port}",
            "--unsafe-no-fsync",
        )

    def _api_server_flags(self) -> list[str]:
        address = self.options.address
        serving = self.authority.issue("kube-apiserver", hosts=[address, LOOPBACK, *_API_HOSTS])
        to_kubelets = self.authority.issue("kube-apiserver", groups=["system:masters"])
        front_proxy = self._front_authority.issue(_FRONT_PROXY)
        return [
            f"--etcd-servers=http://{LOOPBACK}:{self._etcd_port}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--secure-port={self.port}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            f"--client-ca-file={self.authority.certificate}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._token_signer.certificate}",
            f"--service-account-signing-key-file={self._token_signer.key}",
            f"--kubelet-certificate-authority={self.authority.certificate}",
            f"--kubelet-client-certificate={to_kubelets.certificate}",
            f"--kubelet-client-key={to_kubelets.key}",
            "--kubelet-preferred-address-types=InternalIP",
            # The aggregation layer.
            f"--requestheader-client-ca-file={self._front_authority.certificate}",
            f"--requestheader-allowed-names={_FRONT_PROXY}",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            f"--proxy-client-cert-file={front_proxy.certificate}",
            f"--proxy-client-key-file={front_proxy.key}",
            "--enable-aggregator-routing",
            # An endpoint may not be a loopback address.
            *(["--endpoint-reconciler-type=none"] if address == LOOPBACK else []),
            *([] if self.options.node_lifecycle else ["--disable-admission-plugins=TaintNodesByCondition"]),
            *self.options.api_server_flags,
        ]

    def _start_controller_manager(self) -> None:
        self._spawn(
            "kube-controller-manager",
            *self._client_flags("system:kube-controller-manager"),
            "--use-service-account-credentials",
            f"--service-account-private-key-file={self._token_signer.key}",
            f"--root-ca-file={self.authority.certificate}",
            f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",
            *([] if self.options.node_lifecycle else ["--controllers=*,-node-lifecycle-controller"]),
            *self.options.controller_manager_flags,
        )

    def _start_scheduler(self) -> None:
        self._spawn(
            "kube-scheduler", *self._client_flags("system:kube-scheduler"), *self.options.scheduler_flags
        )

    def _client_flags(self, user: str) -> list[str]:
        limits = _RAISED_RATE_LIMITS if self.options.raised_rate_limits else ()
        return [
            f"--kubeconfig={self.kubeconfig_for_user(user)}",
            "--secure-port=0",
            "--leader-elect=false",
            *limits,
        ]

    def _api_server_is_ready(self) -> bool:
        for name, process in self._processes.items():
            if process.poll() is not None:
                log = (self.directory / f"{name}.log").read_text()[-_SHOWN_LOG_CHARACTERS:]
                raise SetupError(f"{name} exited with {process.returncode}:\n{log}")
        tls = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=self.authority.certificate)
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(
            f"{self.url}/readyz", timeout=10
        ).close()
        return True

    def _spawn(self, program: str, *flags: str) -> None:
        # So that a test run that is killed leaves nothing behind.
        dies_with_us = ["setpriv", "--pdeathsig=KILL"] if shutil.which("setpriv") else []
        path = shutil.which(program, path=self._programs) or program
        with (self.directory / f"{program}.log").open("ab") as log:
            self._processes[program] = subprocess.Popen(
                [*dies_with_us, path, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _kill(self, program: str) -> None:
        process = self._processes.pop(program)
        process.kill()
        process.wait()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()
