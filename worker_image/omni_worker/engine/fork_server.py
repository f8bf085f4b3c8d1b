"""In a launcher: forks the processes that run models, where the engine would start a new interpreter.

The launcher has threads and sockets by the time that it starts one. So it first forks Python's own fork
server, which stays as clean as the warm process.
"""

import os
import socket
import sys
from collections.abc import Callable
from multiprocessing import context, forkserver, spawn
from types import ModuleType
from typing import Final

from omni_worker.engine.link import runtime_dir
from omni_worker.engine.patching import Foreign, around, patch_on_import

_SOCKET: Final = "fork.sock"
# The ranks of a parallel stage are started elsewhere, and stay with the engine's own way.
_STARTERS: Final = (
    "vllm_omni.diffusion.stage_diffusion_proc",
    "vllm_omni.engine.stage_engine_core_proc_manager",
)


def _adopt(variables: dict[str, str]) -> None:
    # Change only what differs: setproctitle finds a process's title through its original variables.
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


class _Environment:
    """Unpickling it gives the child the variables that its parent has at that moment."""

    def __reduce__(self) -> tuple[Foreign, ...]:
        return _adopt, (dict(os.environ),)


class _Process(context.ForkServerProcess):
    def __getstate__(self) -> dict[str, Foreign]:
        # The engine sets CUDA_VISIBLE_DEVICES just around a start. It must hold before any argument is read.
        return {"_environment": _Environment()} | vars(self)

    @staticmethod
    def _Popen(process_obj: Foreign) -> Foreign:
        # `--numa-bind` works by starting the child under another executable.
        is_wrapped = os.fsdecode(spawn.get_executable()) != sys.executable
        kind: Foreign = context.SpawnProcess if is_wrapped else context.ForkServerProcess
        return kind._Popen(process_obj)


class _Context(context.ForkServerContext):
    Process = _Process


def _use_the_server(module: ModuleType) -> None:
    @around(module, "get_mp_context")
    def _(_original: Callable[..., Foreign]) -> _Context:
        return _Context()


def start() -> None:
    """Call it before the launcher has a thread, a socket or a hook that only a head should have."""
    path = runtime_dir() / _SOCKET
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        # The fork server exits once every process has closed the pipe's write end.
        alive_reader, alive_writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.close(alive_writer)
                forkserver.main(listener.detach(), alive_reader, [])
            finally:
                os._exit(0)
    os.close(alive_reader)
    server: Foreign = forkserver._forkserver
    server._forkserver_address, server._forkserver_alive_fd, server._forkserver_pid = (
        str(path),
        alive_writer,
        pid,
    )
    patch_on_import(dict.fromkeys(_STARTERS, _use_the_server))
