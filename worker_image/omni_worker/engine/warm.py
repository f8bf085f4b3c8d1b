"""The warm process: it imports the engine once, and then forks a launcher for each start of its stage.

    agent -> warm process -> launcher -> fork server -> the process that runs the model

It never touches a GPU and opens no socket, so nothing that happens to the others can harm it.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Final

from omni_worker.engine import preload
from omni_worker.engine.link import WARM, Mark, runtime_dir
from omni_worker.engine.patching import Foreign, around, patch_on_import

# Users may set this in a stage's `env`. With 0, every process imports the engine for itself.
FORK_VARIABLE: Final = "OMNI_WARM_START"
_CUDA_ERROR_NOT_INITIALIZED: Final = 3


def obstacle() -> str | None:
    """Why a process that is forked from this one might not work."""
    if os.environ.get(FORK_VARIABLE) == "0":
        return f"{FORK_VARIABLE} is 0"
    platforms = sys.modules.get("vllm.platforms")
    if platforms and not (platforms.current_platform.is_cuda() or _is_on_a_cpu()):
        return "forking is proved only for NVIDIA GPUs and CPUs"
    if _cuda_has_started():
        return "importing the engine has started CUDA"
    if others := [each.name for each in threading.enumerate() if each is not threading.current_thread()]:
        return f"importing the engine has started the thread {others[0]}"
    return None


def import_if_harmless(modules: Sequence[str]) -> None:
    """On a GPU, a child tries the modules first, because CUDA cannot be stopped once it has started."""
    if not _is_on_a_cpu():
        if (trial := os.fork()) == 0:
            preload.import_all(modules)
            os._exit(obstacle() is not None)
        if os.waitpid(trial, 0)[1]:
            return
    preload.import_all(modules)


def leave_cuda_alone() -> None:
    """The engine asks torch about the GPU as it is imported, which starts CUDA. NVML answers without that."""
    patch_on_import({"torch.cuda": _ask_nvml_until_cuda_starts})


def _ask_nvml_until_cuda_starts(cuda: ModuleType) -> None:
    def nvml(device: Foreign) -> Foreign:
        platforms = sys.modules.get("vllm.platforms")
        is_early = device in (None, 0) and not cuda.is_initialized()
        return is_early and platforms and platforms.current_platform.is_cuda() and platforms.current_platform

    @around(cuda, "get_device_capability")
    def _(original: Callable[..., Foreign], device: Foreign = None) -> Foreign:
        capability = (platform := nvml(device)) and platform.get_device_capability()
        return (capability.major, capability.minor) if capability else original(device)

    @around(cuda, "get_device_name")
    def _(original: Callable[..., Foreign], device: Foreign = None) -> Foreign:
        return platform.get_device_name() if (platform := nvml(device)) else original(device)


def _is_on_a_cpu() -> bool:
    platforms = sys.modules.get("vllm.platforms")
    return bool(platforms and platforms.current_platform.is_cpu())


def _cuda_has_started() -> bool:
    """Asks the driver, because torch knows only of its own calls."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def fork_launchers() -> None:
    """Returns in each launcher, and never in the warm process."""
    directory = runtime_dir()
    while True:
        Mark.IMPORTED.write(directory, WARM)
        if (launcher := os.fork()) == 0:
            return
        Mark.ENDED.write(directory, str(os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])))
        Mark.UNLOADED.wait(directory)
        for mark in (Mark.ENDED, Mark.UNLOADED):
            (directory / mark).unlink(missing_ok=True)
