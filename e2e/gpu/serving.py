"""A pipeline as plain processes: under `omni-worker` as its pods would run it, or as the bare engine."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import yaml

from e2e.cluster.kubectl import Manifest
from e2e.commands import SetupError
from e2e.gpu.faults import injector_environment
from e2e.support.api import Api
from e2e.support.manifests import merged
from e2e.waiting import eventually
from omni_operator.api.parse import parse_spec
from omni_operator.render.launch import launch_plan
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.plan import API_PORT, STEP_TIMEOUT_VARIABLE, LaunchPlan
from omni_worker.engine import inspection
from tests.support.agents import AS_PID_1, OMNI_WORKER, Container

START_SECONDS = 900
STEP_TIMEOUT_SECONDS = 20
USER_ID = 1000
# Starts are timed by these looks.
_LOOK_SECONDS = 0.2

# As in a pod, the instance has a /dev/shm of its own, and no other engine's start makes this one wait.
_CONFINE = """
chmod -R a+rwX "$1" 2> /dev/null || true
mkdir -p -m 777 "/dev/shm/$2"
mount --bind "/dev/shm/$2" /dev/shm
umount /tmp/vllm_omni_device_0_init.lock
mount --bind "$HOME/lock" /tmp/vllm_omni_device_0_init.lock
shift 2
exec "$@"
"""


def _confined(directory: Path) -> list[str]:
    """Goes before a command, to run it as a user who is not root."""
    if Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]:
        # The user may read everything, as the clone or its Python may lie in root's home.
        reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        user = ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups", *reading]
    else:
        user = ["unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
    return ["sh", "-ec", _CONFINE, "sh", str(directory), directory.name, *user]


def _environment(home: Path, address: str) -> dict[str, str]:
    """Each process compiles into its own home, so only the first start in a directory is cold."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "lock").touch()
    caches = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    places = {name: str(home / folder) for name, folder in caches.items()}
    return places | {"HOME": str(home), "TMPDIR": str(home), "USER": "omni", "VLLM_HOST_IP": address}


@dataclass(frozen=True)
class Instance:
    plan: LaunchPlan
    api: Api
    # By stage name. Stages that share GPUs have the same one.
    containers: dict[str, Container]
    fault_order: Path

    @property
    def _head(self) -> Container:
        return self.containers[self.plan.stages[0].name]

    def wait_ready(self) -> None:
        def ready() -> bool:
            for name, container in self.containers.items():
                if not container.is_running():
                    raise SetupError(f"{name} has ended:\n{container.output()[-3000:]}")
            # An instance is ready as soon as one copy of each stage is.
            stages = zip(self._head.report().stages, self.plan.stages, strict=True)
            is_whole = all(found.replicas == wanted.copies for found, wanted in stages)
            return is_whole and all(container.is_ready() for container in self.containers.values())

        eventually(
            ready, START_SECONDS, what=f"{self.plan.pipeline} to be ready", longest_pause=_LOOK_SECONDS
        )

    def model_process(self, stage: str) -> psutil.Process:
        number = next(each.id for each in self.plan.stages if each.name == stage)
        return self.containers[stage].model_process(number)

    def restarts(self, stage: str, **labels: str) -> float:
        return float(self.containers[stage].metric("omni_stage_restarts_total", stage=stage, **labels))

    def runners_use_mps(self) -> bool:
        """Asks the head's MPS daemon for its clients, since a runner that cannot reach it works without."""
        command = ["nsenter", f"--target={self._head.agent().pid}", "--pid", "nvidia-cuda-mps-control"]
        env = os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(self._head.directory / "omni-worker" / "mps")}
        _heading, *clients = subprocess.check_output(command, input="ps\n", env=env, text=True).splitlines()
        return len(list(filter(None, clients))) >= sum(stage.copies for stage in self.plan.stages)


@contextmanager
def under_workers(spec: Manifest, directory: Path, subnet: str, logs: Path) -> Iterator[Instance]:
    """Returns at once, so that pipelines load together. `subnet` is like 127.0.1."""
    head, order = f"{subnet}.2", directory / "fault"
    resolved = resolve(parse_spec(spec))
    plan = launch_plan(resolved, pipeline=directory.name, namespace="default")
    server = plan.server.model_copy(update={"peers_host": None, "args": (f"--host={head}",)})
    plan = plan.model_copy(update={"server": server})
    command = [*_confined(directory), *OMNI_WORKER]

    def start(stages: Sequence[str], number: int) -> Container:
        address = f"{subnet}.{2 + number}"
        env = _environment(directory / f"home{number}", address) | injector_environment(order)
        env[STEP_TIMEOUT_VARIABLE] = str(STEP_TIMEOUT_SECONDS)
        role = "head" if address == head else "worker"
        container = Container(
            directory,
            plan,
            role=role,
            stages=",".join(stages),
            ip=address,
            head=head,
            command=command,
            env=env,
        )
        log = logs / f"{directory.name}-{stages[0]}-{address}.log"
        log.unlink(missing_ok=True)
        log.symlink_to(container.directory / "log")
        stack.callback(_keep_log, container, log)
        stack.callback(container.kill)
        return container

    with ExitStack() as stack:
        containers: dict[str, Container] = {}
        for number, group in enumerate(resolved.groups):
            names = [stage.name for stage in group.stages]
            containers |= dict.fromkeys(names, start(names, number))
        yield Instance(plan, Api(f"http://{head}:{API_PORT}"), containers, order)


def _keep_log(container: Container, log: Path) -> None:
    log.unlink()
    log.write_text(container.output())


@dataclass(frozen=True)
class BareEngine:
    api: Api
    process: subprocess.Popen[bytes]
    log: Path

    def wait_ready(self) -> None:
        def ready() -> bool:
            if self.process.poll() is not None:
                raise SetupError(f"The bare engine has ended:\n{self.log.read_text()[-3000:]}")
            return self.api.get("/health").ok

        eventually(ready, START_SECONDS, what="the bare engine to be ready", longest_pause=_LOOK_SECONDS)


@contextmanager
def bare_engine(spec: Manifest, directory: Path, address: str, logs: Path) -> Iterator[BareEngine]:
    """`vllm-omni serve`, on the engine's own deploy file with the spec's `engine` settings."""
    bundled = metadata.distribution("vllm-omni").locate_file(f"vllm_omni/deploy/{spec['profile']}.yaml")
    deploy = yaml.safe_load(bundled.read_text())
    stages = [merged(own, ours["engine"]) for own, ours in zip(deploy["stages"], spec["stages"], strict=True)]
    env = _environment(directory / "home", address)
    # The engine's cache knows the models, as our image does.
    if inspection.folder().exists():
        shutil.copytree(inspection.folder(), Path(env["VLLM_CACHE_ROOT"], "modelinfos"), dirs_exist_ok=True)
    file, log = directory / "deploy.yaml", logs / "bare-engine.log"
    file.write_text(yaml.safe_dump(deploy | spec.get("engine", {}) | {"stages": stages}))
    serve = [sys.executable, "-m", "vllm_omni.entrypoints.cli.main", "serve", spec["model"], "--omni"]
    serve += [f"--deploy-config={file}", f"--host={address}"]
    serve += [f"--stage-init-timeout={START_SECONDS}", f"--init-timeout={START_SECONDS}"]
    with log.open("wb") as output:
        command = [*AS_PID_1, *_confined(directory), *serve]
        process = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output)
    try:
        yield BareEngine(Api(f"http://{address}:{API_PORT}"), process, log)
    finally:
        # A change of user cancels the signal that the child would get at its parent's end.
        for child in psutil.Process(process.pid).children() if process.poll() is None else ():
            child.kill()
        process.wait()
