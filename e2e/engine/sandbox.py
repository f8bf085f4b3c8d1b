"""Runs a command in the engine's environment, with a network, /dev/shm and processes of its own."""

import os

from e2e.commands import Argument
from e2e.engine.install import CHOSEN, Engine
from e2e.host import is_root

# For any engine process on a CPU. Pods get theirs from e2e/images/engine/Dockerfile.
CPU_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Otherwise vLLM's CPU platform adds a process to each stage.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
# Given 127.0.0.1, the engine looks for a better address by connecting to a public one.
HOST_ADDRESS = "127.0.0.2"

# A starting engine takes a lock in /tmp, which would make unrelated runs wait for each other.
# The shell stays as PID 1 to reap orphans, and all that the command leaves running ends with it.
_ENTER = """
ip link set lo up
mount -t tmpfs shm /dev/shm
touch /dev/shm/lock /tmp/vllm_omni_device_0_init.lock
mount --bind /dev/shm/lock /tmp/vllm_omni_device_0_init.lock
rm /dev/shm/lock
"$@"
exit
"""


def sandboxed(*command: Argument) -> list[str]:
    """Run the result with `engine_environment()`."""
    user = [] if is_root() else ["--map-root-user"]
    namespaces = [*user, "--net", "--ipc", "--mount", "--pid", "--mount-proc", "--kill-child"]
    return ["unshare", *namespaces, "sh", "-ec", _ENTER, "sh", *map(str, command)]


def engine_environment(engine: Engine = CHOSEN) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    ours = {
        "PATH": os.pathsep.join([str(engine.root / "bin"), os.environ["PATH"]]),
        "VIRTUAL_ENV": str(engine.root),
        "VLLM_CACHE_ROOT": str(engine.root / "cache"),
        "VLLM_HOST_IP": HOST_ADDRESS,
    }
    return inherited | CPU_VARIABLES | ours
