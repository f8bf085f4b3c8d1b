"""Kubernetes, etcd, Helm and Prometheus from conda-forge."""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from e2e.cache import digest, ensure, exclusively, step
from e2e.commands import SetupError, run
from e2e.paths import LOCAL, ROOT, TOOLS, put_tools_on_path

KUBERNETES_VERSION = "1.34.3"
# The chart admits nothing older.
OLDEST_KUBERNETES_VERSION = "1.30.3"
KUBERNETES_VARIABLE = "OMNI_TEST_KUBERNETES"
HELM_PACKAGE = "kubernetes-helm=4.2.0"
CNI_PLUGINS = TOOLS / "lib" / "cni"

_CHANNEL = "conda-forge"
_DOWNLOADS = LOCAL / "conda"
_PACKAGES = (
    "cni-plugins=1.3.0",
    "etcd=3.4.16",
    f"kubernetes-client={KUBERNETES_VERSION}",
    HELM_PACKAGE,
    f"kubernetes-node={KUBERNETES_VERSION}",
    f"kubernetes-server={KUBERNETES_VERSION}",
    "prometheus=2.34.0",
)


def ensure_tools() -> None:
    ensure_packages(TOOLS, _PACKAGES, description="Installing Kubernetes, etcd, Helm and Prometheus")
    put_tools_on_path()


def ensure_server_programs() -> Path:
    """The folder with the API server, controller manager and scheduler of the version under test."""
    ensure_tools()
    version = os.environ.get(KUBERNETES_VARIABLE) or KUBERNETES_VERSION
    if version == KUBERNETES_VERSION:
        return TOOLS / "bin"
    prefix = LOCAL / f"kubernetes-{version}"
    ensure_packages(prefix, [f"kubernetes-server={version}"], description=f"Installing Kubernetes {version}")
    return prefix / "bin"


def ensure_promtool() -> None:
    """conda-forge's Prometheus lacks it. Debian's package is unpacked, as installing it starts a server."""
    ensure_tools()
    with exclusively("apt"):
        if not shutil.which("promtool"):
            _unpack_promtool()


def _unpack_promtool() -> None:
    if not shutil.which("apt-get"):
        raise SetupError("The tests need promtool, which comes with Prometheus. Put it on the PATH.")
    with step("Unpacking promtool"), tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        run("apt-get", "update", check=False)
        # Newer releases have a package of its own for it.
        if run("apt-get", "download", "promtool", cwd=directory, check=False).returncode != 0:
            run("apt-get", "download", "prometheus", cwd=directory)
        run("dpkg-deb", "--extract", next(directory.glob("*.deb")), directory)
        shutil.move(directory / "usr/bin/promtool", TOOLS / "bin")


def ensure_packages(prefix: Path, packages: Sequence[str], *, description: str) -> None:
    ensure(prefix, key=digest(*packages), description=description, make=lambda: _install(prefix, packages))


def _install(prefix: Path, packages: Sequence[str]) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    if shutil.which("micromamba"):
        places = ["--prefix", str(prefix), "--root-prefix", str(_DOWNLOADS)]
        run("micromamba", "create", "--yes", *places, "--override-channels", "--channel", _CHANNEL, *packages)
    else:
        run(sys.executable, "-m", "e2e.cluster.tools", prefix, *packages, cwd=ROOT)


async def _install_with_rattler(prefix: str, packages: Sequence[str]) -> None:
    import rattler

    records = await rattler.solve([_CHANNEL], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=_DOWNLOADS / "rattler", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install_with_rattler(sys.argv[1], sys.argv[2:]))
    # py-rattler's threads can crash the interpreter as it shuts down, hence a process of its own.
    os._exit(0)
