"""The command line and the environment of a model runner."""

from pathlib import Path
from typing import Final

from omni_worker.agent import mps
from omni_worker.agent.settings import Settings
from omni_worker.contract.plan import API_KEY_VARIABLE, API_PORT, MASTER_PORT, LaunchPlan, Stage
from omni_worker.deploy_file import engine_arguments
from omni_worker.engine import link

# In effect no engine time-out. The agent ends a stuck start, as only it can tell stuck from slow.
_START_SECONDS: Final = 7 * 24 * 3600
# Only a frozen runner takes this long to notice. The agents see a dead one at once.
_HEARTBEAT_TIMEOUT_SECONDS: Final = 15

_DEFAULTS: Final = {
    # Longer than pooled clients and load balancers keep an idle connection. If the server closed first,
    # it could do so just as a request sets out.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "620",
    # torch asks for the user's name, and the pod's user id has none.
    "USER": "omni",
}
_FIXED: Final = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_DISABLE_LOG_LOGO": "1",
    "VLLM_LOGGING_COLOR": "0",
}


def runs_in_one_process(plan: LaunchPlan) -> bool:
    """A lone stage that gains no replicas needs no router, and a diffusion model then skips a copy."""
    return len(plan.stages) == 1 and plan.stages[0].scaled_by is None


def runner_arguments(settings: Settings, stage: Stage, model: str) -> list[str]:
    plan = settings.plan
    arguments = ["serve", model, "--omni", "--log-stats", f"--deploy-config={settings.deploy_file}"]
    arguments += [f"--stage-init-timeout={_START_SECONDS}", f"--init-timeout={_START_SECONDS}"]
    arguments += engine_arguments(plan)
    if not runs_in_one_process(plan):
        # A headless runner is given the head's address when it is admitted.
        arguments += [f"--stage-id={stage.id}", f"--omni-master-address={settings.pod_ip}"]
        arguments += [f"--omni-master-port={MASTER_PORT}"]
    if not settings.is_head(stage):
        return [*arguments, "--headless", f"--omni-replica-address={settings.pod_ip}"]
    return [
        *arguments,
        "--served-model-name",
        *(plan.server.served_model_names or [plan.model.source]),
        # Not the pod's address alone: a port-forward arrives on loopback.
        "--host=0.0.0.0",
        f"--port={API_PORT}",
        "--omni-lb-policy=round-robin",
        f"--omni-heartbeat-timeout={_HEARTBEAT_TIMEOUT_SECONDS}",
        *plan.server.args,
    ]


def stage_environment(settings: Settings, stage: Stage) -> dict[str, str]:
    """The container's variables as one stage sees them, for its runner and for fetching its weights."""
    model = settings.plan.model
    container = settings.environment
    carriers = {carrier for each in settings.stages for carrier in each.env.values()}
    variables = _DEFAULTS | {name: value for name, value in container.items() if name not in carriers}
    if model.cache_dir:
        variables["HF_HUB_CACHE"] = model.cache_dir
    if model.compile_cache_dir:
        variables["VLLM_CACHE_ROOT"] = model.compile_cache_dir
        variables["TRITON_CACHE_DIR"] = str(Path(model.compile_cache_dir, "triton"))
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(Path(model.compile_cache_dir, "inductor"))
    variables |= {name: container[carrier] for name, carrier in stage.env.items() if carrier in container}
    if model.offline:
        variables["HF_HUB_OFFLINE"] = "1"
    # Without its own address the engine looks for one by connecting to a public host.
    return variables | _FIXED | {"VLLM_HOST_IP": settings.pod_ip}


def runner_environment(
    settings: Settings, stage: Stage, connector: dict[str, str], copy: int = 0
) -> dict[str, str]:
    variables = connector | stage_environment(settings, stage)
    variables[link.RUNTIME_DIR_VARIABLE] = str(settings.runtime_dir(stage, copy))
    if stage.mps:
        variables |= mps.variables(settings)
    if settings.plan.allow_other_engine:
        variables[link.ALLOW_OTHER_ENGINE_VARIABLE] = "1"
    if settings.is_head(stage):
        variables[link.SERVER_VARIABLE] = settings.plan.server.model_dump_json()
        variables[link.PIPELINE_VARIABLE] = settings.plan.pipeline
    else:
        variables.pop(API_KEY_VARIABLE, None)
    return variables
