"""Keeps one stage's model runner alive."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Final, Literal, get_args

from omni_worker.agent import hangs, processes, progress
from omni_worker.agent.command import runner_arguments, runner_environment, stage_environment
from omni_worker.agent.compile_cache import CompileTurn
from omni_worker.agent.failure import WorkerError, describe_exit, engine_error, reason_for
from omni_worker.agent.logs import log_engine_line
from omni_worker.agent.messages import Phase, RunnerState
from omni_worker.agent.phases import phase_seconds
from omni_worker.agent.processes import Process
from omni_worker.agent.settings import Settings
from omni_worker.contract.plan import Stage
from omni_worker.contract.report import Reason
from omni_worker.engine.link import HEAD_SOCKET, WARM, Mark
from omni_worker.engine.steps import pulse_files, read_pulses
from omni_worker.engine.wiring import connector_environment

Cause = Literal["crashed", "frozen", "hung", "evicted", "head_lost"]

# The agent restarts runners with no back-off. At this many failures it exits, for a back-off and a status.
FAILURES_IN_A_ROW: Final = 3
STEADY_SECONDS: Final = 30
# Older lines of a runner that has served hold errors that it survived.
_SECONDS_OF_A_CRASH: Final = 10
# These causes are not the launcher's fault, so it is reused even where there is no warm process.
_LAUNCHER_IS_SOUND: Final[frozenset[Cause]] = frozenset({"evicted", "head_lost"})
_UNLOAD_SECONDS: Final = 10
_ANSWER_POLL_SECONDS: Final = 0.05


class Runner:
    def __init__(self, settings: Settings, stage: Stage, copy: int = 0) -> None:
        self.stage = stage
        self.copy = copy
        self.is_head = settings.is_head(stage)
        self.restarts: Counter[Cause] = Counter(dict.fromkeys(get_args(Cause), 0))
        # Phase of the latest start -> seconds.
        self.start_seconds: dict[str, float] = {}
        self.last_failure: WorkerError | None = None
        # The head has work left to do after its own stage has loaded.
        self.finishing_start = False
        self.on_stop: Callable[[], None] = lambda: None
        self.compile_turn = CompileTurn(settings.plan, stage)
        self._settings = settings
        self._directory = settings.runtime_dir(stage, copy)
        self._log = logging.LoggerAdapter(logging.getLogger(__name__), {"stage": stage.name})
        self._model: str | None = None
        self._process: Process | None = None
        self._marks: dict[Mark, str] = {}
        self._times: dict[Mark | None, float] = {}
        self._condemned: Cause | None = None
        self._failures = 0
        self._oom_kills = 0
        self._watch: progress.ProgressWatch | None = None
        self._hangs: hangs.HangWatch | None = None

    @property
    def phase(self) -> Phase:
        if self._process is None or self._condemned:
            return Phase.PREPARING
        if Mark.LOADED in self._marks:
            return Phase.LOADED
        if (Mark.CLEARED if self.is_head else Mark.ADMITTED) in self._marks:
            return Phase.LOADING
        return Phase.WAITING if Mark.WAITING in self._marks else Phase.PREPARING

    @property
    def address(self) -> str | None:
        return None if self._condemned else self._marks.get(Mark.REGISTERED)

    @property
    def has_imported(self) -> bool:
        return Mark.IMPORTED in self._marks

    def state(self, *, its_turn: bool) -> RunnerState:
        phase = Phase.PREPARING if self.phase is Phase.WAITING and not its_turn else self.phase
        seconds = {name: round(value, 1) for name, value in self.start_seconds.items()}
        return RunnerState(stage=self.stage.id, phase=phase, address=self.address, start_seconds=seconds)

    def admit(self, head_ip: str) -> None:
        if self.compile_turn.take():
            Mark.ADMITTED.write(self._directory, head_ip)
            self._read_marks()

    def condemn(self, cause: Cause) -> None:
        """Marks the runner to be restarted at the next `look`."""
        self._condemned = self._condemned or cause

    def note_routable(self) -> None:
        if Mark.LOADED in self._times and "prove" not in self.start_seconds:
            self.start_seconds["prove"] = time.monotonic() - self._times[Mark.LOADED]
            self.last_failure = None

    async def import_engine(self) -> None:
        """Starts the runner's process, which reads no model until it is cleared to."""
        settings = self._settings
        self._directory.mkdir(exist_ok=True)
        self._begin()
        connector = connector_environment(
            settings.plan.connector, pod_ip=settings.pod_ip, runtime_dir=self._directory
        )
        arguments = runner_arguments(settings, self.stage, settings.plan.model.source)
        self._log.info("starting the %s", "head" if self.is_head else "model runner")
        self._process = await Process.start(
            [*settings.engine_command, *arguments],
            runner_environment(settings, self.stage, connector, self.copy),
            partial(log_engine_line, self.stage.name),
        )

    async def start(self, model: str) -> None:
        self._model = model
        if self._process is None:
            await self.import_engine()
        self._clear()

    def _clear(self) -> None:
        # A head loads as soon as it is cleared, so it first needs its turn at the compile cache.
        if self._model and Mark.CLEARED not in self._marks and (not self.is_head or self.compile_turn.take()):
            Mark.CLEARED.write(self._directory, self._model)
            self._read_marks()

    def _begin(self) -> None:
        for name in (*Mark, HEAD_SOCKET):
            (self._directory / name).unlink(missing_ok=True)
        for pulse in pulse_files(self._directory):
            pulse.unlink()
        if Mark.LOADED in self._times:
            # A restart downloads nothing, as the last start has loaded the weights.
            self.start_seconds["download"] = 0
        self._marks, self._times, self._watch = {}, {None: time.monotonic()}, None
        timeout = hangs.step_timeout(stage_environment(self._settings, self.stage))
        self._hangs = hangs.HangWatch(timeout, time.monotonic())
        self._oom_kills = processes.oom_kills()
        self.start_seconds.pop("prove", None)

    async def stop(self) -> None:
        process, self._process, self._marks, self._watch = self._process, None, {}, None
        self._condemned, self.finishing_start = None, False
        self.compile_turn.release(loaded=False)
        if process:
            self.on_stop()
            await process.kill()

    async def look(self) -> bool:
        """Whether the runner must be started again. Raises WorkerError if that would not help."""
        process = self._process
        if process is None:
            return False
        self._read_marks()
        self._clear()
        model_pid = self._marks.get(Mark.LOADED)
        code = int(self._marks[Mark.ENDED]) if Mark.ENDED in self._marks else process.exit_code
        died = code is not None or (model_pid and not processes.is_alive(int(model_pid)))
        # A crash replaces "evicted" as the cause: the head may evict a crashed replica before this check.
        if (died or Mark.FAILED in self._marks) and self._condemned in (None, "evicted"):
            self._condemned = "crashed"
        if self._condemned is None and (stuck := self._stuck_start(process)):
            self._count_failure(stuck, after_steady_work=False)
            self._log.warning("%s", stuck)
            self._condemned = "frozen"
        if self._condemned is None and (hung := self._hung_step(process)):
            self._count_failure(hung, after_steady_work=True)
            self._log.warning("%s", hung)
            self._condemned = "hung"
        if (cause := self._condemned) is None:
            return False
        if cause == "crashed":
            ended = time.monotonic()
            await process.flush_output()
            self._judge_crash(self._marks.get(Mark.FAILED) or self._logged_error(process, code, ended), code)
        is_kept = await self._unload(process, cause)
        if not is_kept:
            await self.stop()
        why = self.last_failure if cause == "crashed" else cause
        self._log.warning("%s the model runner: %s", "unloaded" if is_kept else "stopped", why)
        self.restarts[cause] += 1
        return not is_kept

    async def _unload(self, process: Process, cause: Cause) -> bool:
        """Kills all but the runner's first process. Returns whether that one will start the stage again."""
        if self._marks.get(Mark.IMPORTED) == WARM:
            answer = Mark.IMPORTED
        elif cause in _LAUNCHER_IS_SOUND and not self.is_head and Mark.REGISTERED in self._marks:
            answer = Mark.WAITING
        else:
            return False
        self.on_stop()
        # Pause the first process, so that it cannot react to its children's end before it is told why.
        with process.paused():
            if not await process.kill_descendants():
                return False
            self._begin()
            self.compile_turn.release(loaded=False)
            process.last_lines.clear()
            Mark.UNLOADED.write(self._directory)
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while answer.read(self._directory) is None:
            if process.exit_code is not None or time.monotonic() >= deadline:
                return False
            await asyncio.sleep(_ANSWER_POLL_SECONDS)
        self._condemned, self.finishing_start = None, False
        self._clear()
        return True

    def _read_marks(self) -> None:
        for mark in Mark:
            if mark not in self._marks and (value := mark.read(self._directory)) is not None:
                self._marks[mark], self._times[mark] = value, mark.written_at(self._directory)
                if mark is Mark.LOADED:
                    self.compile_turn.release(loaded=True)
                    self.start_seconds |= phase_seconds(self._times)

    def _stuck_start(self, process: Process) -> WorkerError | None:
        now = time.monotonic()
        is_idle = self.phase in (Phase.WAITING, Phase.LOADED) or Mark.CLEARED not in self._marks
        if is_idle and not self.finishing_start:
            self._watch = None
            return None
        self._watch = self._watch or progress.ProgressWatch(now)
        if now - self._watch.looked >= progress.LOOK_SECONDS and (
            why := self._watch.stuck(process.usage(), now)
        ):
            last = f"; its last line was: {process.last_lines[-1]}" if process.last_lines else ""
            return WorkerError(Reason.START_STUCK, f"{self.stage.name}: {why}{last}")
        return None

    def _hung_step(self, process: Process) -> WorkerError | None:
        now, watch = time.monotonic(), self._hangs
        if watch is None or self.phase is not Phase.LOADED or now - watch.looked < hangs.LOOK_SECONDS:
            return None
        pulses = {pid: each for pid, each in read_pulses(self._directory).items() if processes.is_alive(pid)}
        # The processes that loaded the model may spin in a hang, so only later ones count.
        age = now - self._times[Mark.LOADED]
        why = watch.hung(pulses, process.cpu_seconds_of_processes_under(age) if pulses else 0, now)
        return WorkerError(Reason.ENGINE_FAILED, f"{self.stage.name}: {why}") if why else None

    @property
    def _served(self) -> bool:
        return "prove" in self.start_seconds

    def _logged_error(self, process: Process, code: int | None, ended: float) -> str | None:
        if code is not None and code < 0:
            return None
        if not self._served:
            return engine_error(process.last_lines)
        # A model process with no last words was killed, so use the log only if the launcher itself failed.
        return engine_error(process.lines_since(ended - _SECONDS_OF_A_CRASH)) if code else None

    def _judge_crash(self, error: str | None, code: int | None) -> None:
        loaded = self._times.get(Mark.LOADED)
        if processes.oom_kills() > self._oom_kills:
            error = "the kernel killed the engine for lack of memory"
            failure = WorkerError(Reason.OUT_OF_MEMORY, f"{self.stage.name}: {error}")
        else:
            failure = WorkerError(
                reason_for(error or ""), f"{self.stage.name}: {error or describe_exit(code)}"
            )
        # A start that fails with an error will fail again. One that was killed from outside may not.
        if error and not self._served:
            raise failure
        steady = loaded is not None and time.monotonic() - loaded >= STEADY_SECONDS
        self._count_failure(failure, after_steady_work=steady)

    def _count_failure(self, failure: WorkerError, *, after_steady_work: bool) -> None:
        self._failures = 1 if after_steady_work else self._failures + 1
        if self._failures >= FAILURES_IN_A_ROW:
            raise failure
        self.last_failure = failure
