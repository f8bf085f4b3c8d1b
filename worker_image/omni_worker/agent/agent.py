"""The life of a stage container, from its first probe to its exit code."""

import asyncio
import logging
import shutil
import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import Final

from prometheus_client import CollectorRegistry

from omni_worker.agent import logs, mps
from omni_worker.agent.command import stage_environment
from omni_worker.agent.compile_cache import with_compile_cache
from omni_worker.agent.drain import PROPAGATION_SECONDS
from omni_worker.agent.failure import WorkerError
from omni_worker.agent.gpus import check_gpus
from omni_worker.agent.head import Head
from omni_worker.agent.member import Member
from omni_worker.agent.messages import TICK_SECONDS
from omni_worker.agent.metrics import Metrics
from omni_worker.agent.probes import serve_probes
from omni_worker.agent.processes import reap_orphans
from omni_worker.agent.prover import in_thread
from omni_worker.agent.read_ahead import read_ahead
from omni_worker.agent.runner import Runner
from omni_worker.agent.settings import Settings
from omni_worker.agent.shared_memory import SharedMemory
from omni_worker.agent.smoke import SmokeTest
from omni_worker.agent.weights import locate_model
from omni_worker.api.keys import Keys
from omni_worker.connector.proof import Witness
from omni_worker.connector.topology import RdmaUnavailableError
from omni_worker.contract.plan import API_KEY_VARIABLE, Role
from omni_worker.contract.report import Download, Obstacle, Reason, Report
from omni_worker.deploy_file import deploy_file_text
from omni_worker.engine import version
from omni_worker.engine.wiring import connector_environment

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS: Final = 2
# A worker's own deadline comes later, so that it outlives the head's last request.
_WORKER_MARGIN_SECONDS: Final = 5
# The kubelet keeps 4096 bytes of a termination message, and drops the start of a longer one.
_LONGEST_MESSAGE_BYTES: Final = 2000
_NO_KEY: Final = Obstacle(
    reason=Reason.NO_API_KEY, message="the Secret for the API's keys is missing, or has only blank entries"
)


class Agent:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._runners = [Runner(settings, s, copy) for s in settings.stages for copy in range(s.copies)]
        self._mps = mps.Daemon(settings) if any(stage.mps for stage in settings.stages) else None
        self._member = Member(settings, self._runners)
        self._head = Head(settings, self._runners[0]) if settings.role is Role.HEAD else None
        self._redact = logs.redactor_for(settings)
        request = settings.plan.smoke if self._head else None
        self._smoke = SmokeTest(settings, request, self._redact) if request else None
        self._terminated = asyncio.Event()
        self._witnesses = ExitStack()
        self._holds = ExitStack()
        self._download: Download | None = None
        self._lacks_a_key = False

    def report(self) -> Report:
        report = self._head.instance.report(time.monotonic()) if self._head else self._member.report()
        if self._smoke:
            report = self._smoke.applied_to(report)
        if self._member.downloading:
            report = report.model_copy(update={"download": self._download})
        if self._lacks_a_key:
            report = report.model_copy(update={"obstacle": _NO_KEY})
        if report.obstacle is None:
            return report
        obstacle = report.obstacle.model_copy(update={"message": self._redact(report.obstacle.message)})
        return report.model_copy(update={"obstacle": obstacle})

    async def run(self) -> None:
        settings = self._settings
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._terminated.set)
        registry = CollectorRegistry()
        registry.register(Metrics(settings, self._runners, self._head, self.report))
        self._prepare()
        with SharedMemory(settings.shared_memory_dir) as shared_memory, self._witnesses, self._holds:
            async with serve_probes(settings.probe_port, self.report, registry):
                await in_thread(self._open_witnesses)
                await self._serve(shared_memory)

    def _prepare(self) -> None:
        settings = self._settings
        if not settings.plan.allow_other_engine and (
            problem := version.problem(version.installed(), settings.plan.engine_version)
        ):
            raise WorkerError(Reason.ENGINE_VERSION_UNSUPPORTED, problem)
        # Clear the work directory, which survives a restart of the container.
        shutil.rmtree(settings.work_dir, ignore_errors=True)
        for stage in settings.stages:
            settings.runtime_dir(stage).mkdir(parents=True)
        # Called only for its check, so that missing RDMA fails before the download and not after it.
        connector_environment(settings.plan.connector, pod_ip=settings.pod_ip, runtime_dir=settings.work_dir)
        settings.deploy_file.write_text(deploy_file_text(settings.plan, pod_ip=settings.pod_ip))

    def _open_witnesses(self) -> None:
        self._witnesses.close()
        settings, plan = self._settings, self._settings.plan
        socket_dir = str(settings.shared_memory_dir)
        for stage in settings.stages:
            if any(edge.wired and edge.source == stage.id for edge in plan.edges):
                self._witnesses.enter_context(
                    Witness(plan.connector, pod_ip=settings.pod_ip, stage=stage.id, socket_dir=socket_dir)
                )

    async def _serve(self, shared_memory: SharedMemory) -> None:
        """Only the drain ends by itself. Any other duty ends with an error."""
        duties = [self._drain(), self._supervise(), self._member.run(), self._keep_house(shared_memory)]
        if self._head:
            duties = [self._head.run(), self._test(self._head), *duties]
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.gather(*(runner.stop() for runner in self._runners))
            if self._mps:
                await self._mps.stop()

    async def _supervise(self) -> None:
        settings = self._settings
        if self._head:
            await self._wait_for_a_key()
        # Set this first, so that no report in the meantime says that this run has its weights.
        self._member.downloading = True
        for runner in self._runners:
            await runner.import_engine()
        await check_gpus(settings.stages, stage_environment(settings, settings.stages[0]))
        if self._mps:
            await self._mps.start()
        began = time.monotonic()
        model = await locate_model(settings, self._holds, self._note_download)
        self._member.downloading = False
        for runner in self._runners:
            runner.start_seconds["download"] = time.monotonic() - began
            await runner.start(model)
        threading.Thread(target=read_ahead, args=[model, self._is_importing], daemon=True).start()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            restarted = [runner for runner in self._runners if await self._look_after(runner, model)]
            if self._mps and (restarted or self._mps.has_ended):
                # A client that was killed can leave the MPS server broken for the others, so all start again.
                await self._mps.start()
                for runner in (runner for runner in self._runners if runner not in restarted):
                    runner.condemn("evicted")
                    await self._look_after(runner, model)

    async def _look_after(self, runner: Runner, model: str) -> bool:
        """Restarts the runner if it needs that. Returns whether its model was stopped."""
        before = runner.restarts.total()
        if await runner.look() and not self._member.stopping:
            await runner.start(model)
        return runner.restarts.total() > before

    def _is_importing(self) -> bool:
        return not any(runner.has_imported for runner in self._runners)

    async def _test(self, head: Head) -> None:
        if self._smoke:
            await self._smoke.run(lambda: head.instance.report(time.monotonic()).ready)
        await asyncio.Event().wait()

    async def _wait_for_a_key(self) -> None:
        """An instance that would refuse every caller must not replace one that serves them."""
        keys = Keys(self._settings.plan.server.key_dirs, self._settings.environment.get(API_KEY_VARIABLE))
        while keys.required and not keys.current(time.monotonic()):
            self._lacks_a_key = True
            await asyncio.sleep(TICK_SECONDS)
        self._lacks_a_key = False

    def _note_download(self, download: Download) -> None:
        self._download = download

    async def _keep_house(self, shared_memory: SharedMemory) -> None:
        last = None
        while True:
            reap_orphans()
            if shared_memory.was_emptied():
                log.warning("something outside the instance emptied its shared memory")
                await in_thread(self._open_witnesses)
            shared_memory.sweep(oldest_request_seconds=self._member.oldest_request_seconds)
            obstacle = self.report().obstacle
            if (status := f"{obstacle.reason}: {obstacle.message}" if obstacle else "Ready") != last:
                log.info("%s", status)
            last = status
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)

    async def _drain(self) -> None:
        await self._terminated.wait()
        self._member.stopping = True
        log.info("draining")
        margin = 0 if self._head else _WORKER_MARGIN_SECONDS
        deadline = time.monotonic() + PROPAGATION_SECONDS + self._settings.plan.drain_seconds + margin
        while (orders := self._member.orders) and not orders.released:
            if time.monotonic() >= deadline:
                log.warning("requests are still running after `rollout.drainSeconds`, and will be cut")
                return
            await asyncio.sleep(TICK_SECONDS)
        log.info("drained")


async def run_agent(settings: Settings) -> int:
    """Returns the container's exit code."""
    logs.configure(settings)
    try:
        with ExitStack() as holds:
            await Agent(with_compile_cache(settings, holds)).run()
        return 0
    except WorkerError as error:
        failure = error
    except RdmaUnavailableError as error:
        failure = WorkerError(Reason.RDMA_UNAVAILABLE, str(error))
    except Exception as error:
        log.exception("the agent failed")
        failure = WorkerError(Reason.ENGINE_FAILED, f"omni-worker: {type(error).__name__}: {error}")
    log.error("%s", failure)
    message = (
        logs.redactor_for(settings)(str(failure)).encode()[:_LONGEST_MESSAGE_BYTES].decode(errors="ignore")
    )
    with suppress(OSError):
        settings.termination_log.write_text(message)
    return 1
