"""All that one agent is told: the launch plan, its flags and its environment."""

import ipaddress
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from omni_worker.contract import plan as contract
from omni_worker.contract.plan import LaunchPlan, Role, Stage


class SettingsError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Settings:
    plan: LaunchPlan
    role: Role
    # Those of this container, in the plan's order.
    stages: tuple[Stage, ...]
    pod_ip: str
    pod_name: str
    instance: str
    head_host: str
    probe_port: int
    environment: Mapping[str, str]
    work_dir: Path
    termination_log: Path
    shared_memory_dir: Path = Path(contract.SHARED_MEMORY_DIR)
    engine_command: tuple[str, ...] = (sys.executable, "-m", "omni_worker.engine.runner")

    @property
    def identity(self) -> str:
        return f"{self.plan.pipeline}/{self.instance}"

    @property
    def deploy_file(self) -> Path:
        return self.work_dir / "deploy.yaml"

    def runtime_dir(self, stage: Stage, copy: int = 0) -> Path:
        return self.work_dir / (f"stage-{stage.id}" + (f"-{copy}" if copy else ""))

    def is_head(self, stage: Stage) -> bool:
        """Whether the stage runs in the engine's head, and not in a headless runner."""
        return self.role is Role.HEAD and stage.id == self.plan.stages[0].id


def _required(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise SettingsError(f"the environment variable {name} is not set")


def _read_plan(path: Path) -> LaunchPlan:
    try:
        return LaunchPlan.model_validate_json(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"cannot read the launch plan {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its text"
        raise SettingsError(
            f"cannot use the launch plan {path}: {where}: {first['msg']}; "
            "use the worker image of the operator's release"
        ) from None


def load_settings(
    plan_path: Path,
    *,
    role: Role,
    stages: Sequence[str],
    probe_port: int,
    scratch_dir: Path,
    termination_log: Path,
) -> Settings:
    plan = _read_plan(plan_path)
    known = [stage.name for stage in plan.stages]
    if unknown := [name for name in stages if name not in known]:
        raise SettingsError(f"--stages: the plan has no stage {unknown[0]!r}, only {', '.join(known)}")
    if role is Role.HEAD and known[0] not in stages:
        raise SettingsError(f"--stages: a head runs the first stage, {known[0]}")
    pod_ip = _required(contract.POD_IP_VARIABLE)
    try:
        ipaddress.IPv4Address(pod_ip)
    except ValueError:
        raise SettingsError(f"the pod's address is {pod_ip}, but the engine needs IPv4") from None
    return Settings(
        plan=plan,
        role=role,
        stages=tuple(stage for stage in plan.stages if stage.name in stages),
        pod_ip=pod_ip,
        pod_name=_required(contract.POD_NAME_VARIABLE),
        instance=_required(contract.INSTANCE_VARIABLE),
        head_host=pod_ip if role is Role.HEAD else _required(contract.HEAD_HOST_VARIABLE),
        probe_port=probe_port,
        environment=dict(os.environ),
        work_dir=scratch_dir / "omni-worker",
        termination_log=termination_log,
    )
