"""NVIDIA's Multi-Process Service, private to one container. Without it, the runners on a GPU take turns."""

import asyncio
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Final

from omni_worker.agent.failure import WorkerError
from omni_worker.agent.logs import log_engine_line
from omni_worker.agent.processes import Process
from omni_worker.agent.settings import Settings
from omni_worker.contract.report import Reason

_PROGRAM: Final = "nvidia-cuda-mps-control"
_PIPES: Final = "CUDA_MPS_PIPE_DIRECTORY"
_START_SECONDS: Final = 10
_POLL_SECONDS: Final = 0.05


def variables(settings: Settings) -> dict[str, str]:
    return dict.fromkeys((_PIPES, "CUDA_MPS_LOG_DIRECTORY"), str(settings.work_dir / "mps"))


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: Process | None = None

    @property
    def has_ended(self) -> bool:
        return self._process is not None and self._process.exit_code is not None

    async def start(self) -> None:
        """Replaces any that runs. It returns once the daemon listens, or runners would quietly do without."""
        await self.stop()
        environment = dict(self._settings.environment) | variables(self._settings)
        if shutil.which(_PROGRAM, path=environment.get("PATH")) is None:
            raise WorkerError(Reason.MPS_UNAVAILABLE, f"the container has no {_PROGRAM}")
        folder = Path(environment[_PIPES])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        log = partial(log_engine_line, self._settings.stages[0].name)
        self._process = process = await Process.start([_PROGRAM, "-f"], environment, log)
        deadline = time.monotonic() + _START_SECONDS
        while not (folder / "control").exists():
            if self.has_ended or time.monotonic() >= deadline:
                await self.stop()
                last = f": {process.last_lines[-1]}" if process.last_lines else ""
                raise WorkerError(Reason.MPS_UNAVAILABLE, f"{_PROGRAM} did not start{last}")
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.kill()
