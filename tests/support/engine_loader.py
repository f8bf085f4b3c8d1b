"""What the engine's own parser and loader make of a command line, on an NVIDIA GPU."""

import dataclasses
from functools import cache, partial
from unittest.mock import patch

from vllm.config import AttentionConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.platforms import current_platform
from vllm_omni.config import omni_config, stage_config
from vllm_omni.config.resolver import resolve_omni_config
from vllm_omni.engine.stage_init_utils import compute_replica_layout, get_stage_devices_per_replica
from vllm_omni.entrypoints.cli import serve
from vllm_omni.entrypoints.utils import prepare_stage_config_inputs
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

from e2e.engine.models import GLM_IMAGE, QWEN3_OMNI, QWEN3_TTS
from e2e.paths import MODELS
from omni_worker.agent.command import runner_arguments
from omni_worker.deploy_file import deploy_file_text
from tests.support import launch_plans

# The pods and the connector carry these instead.
PLACEMENT = ("devices", "num_replicas", "env")
WIRING = ("input_connectors", "output_connectors")
OF_THE_API = (".served_model_name", ".diffusion_config.host", ".diffusion_config.port")
# The API's process takes these for itself before it loads the stages.
TAKEN_BY_THE_API = (
    "enable_ar_profiler",
    "enable_orch_monitor",
    "init_timeout",
    "log_stats",
    "model",
    "robot_openpi_idle_timeout",
    "stage_init_timeout",
)


class EngineRefusalError(Exception):
    pass


def checkpoints(folder):
    """By profile. The loader reads nothing of a diffusion model but the name of its class."""
    (folder / "model_index.json").write_text(
        '{"_class_name": "QwenImagePipeline", "_diffusers_version": "0.35"}'
    )
    tiny = {"qwen3_tts": QWEN3_TTS, "qwen3_omni_moe": QWEN3_OMNI, "glm_image": GLM_IMAGE}
    return {profile: str(MODELS / name) for profile, name in tiny.items()} | {"diffusion": str(folder)}


@cache
def parsers():
    """The whole command's, and that of `serve`."""
    parser = TrackingArgumentParser()
    return parser, serve.OmniServeCommand().subparser_init(parser.add_subparsers())


def parsed(words):
    try:
        return parsers()[0].parse_args(list(words))
    except (Exception, SystemExit) as error:
        raise EngineRefusalError(f"the parser: {error!r}") from error


def loaded(words):
    """Every stage's config, for the words from `serve` on."""
    args = parsed(words)
    on_cuda = partial(stage_config._apply_platform_overrides, platform="cuda")
    starters = ("log_logo", "omni_run_server", "run_headless", "run_multi_api_server_omni")
    try:
        serve.OmniServeCommand().validate(args)
        with (
            patch.multiple(serve, **dict.fromkeys(starters, lambda *_: None)),
            patch.object(serve.uvloop, "run", lambda _: None),
            patch.object(current_platform, "is_cuda_alike", return_value=True),
            patch.object(omni_config, "_apply_platform_overrides", on_cuda),
        ):
            serve.OmniServeCommand.cmd(args)
            stated = args.get_explicit_kwargs_dict()
            kept = {name: value for name, value in stated.items() if name not in TAKEN_BY_THE_API}
            inputs = prepare_stage_config_inputs(
                args.model, kept, trust_remote_code=args.trust_remote_code or None
            )
            stages = resolve_omni_config(
                args.model,
                trust_remote_code=inputs.trust_remote_code,
                cli_overrides=inputs.kwargs,
                deploy_config_path=inputs.deploy_config_path,
                stage_overrides=inputs.stage_overrides,
                strategy_config_path=inputs.strategy_config_path,
            ).stage_configs
        return [_as_started(stage, args) for stage in stages]
    except Exception as error:
        raise EngineRefusalError(f"the loader: {error!r}") from error


def _as_started(stage, args):
    """With what the engine does between its loader and a stage's start."""
    if isinstance(attention := stage.model_config.attention_config, dict):
        stage.model_config.attention_config = AttentionConfig(**attention)
    if stage.stage_type == "diffusion":
        stage.quantization_config = stage.quantization_config or stage.diffusion_config.quantization_config
    else:
        stage.load_config.tokenizer = stage.load_config.tokenizer or args.tokenizer
        if isinstance(stage.quantization_config, dict):
            stage.quantization_config = resolve_quantization_config(None, stage.quantization_config)
    return stage


def commands_of(plan, folder):
    """Each stage's command, as the worker writes it."""
    settings = dataclasses.replace(launch_plans.settings_of(plan), work_dir=folder)
    settings.deploy_file.write_text(deploy_file_text(plan, pod_ip=settings.pod_ip))
    return [runner_arguments(settings, stage, plan.model.source) for stage in plan.stages]


def in_pods(plan, folder):
    """Each stage's config, as its own process loads it."""
    return [loaded(command)[number] for number, command in enumerate(commands_of(plan, folder))]


def differences(one, other, path=""):
    if isinstance(one, dict) and isinstance(other, dict):
        keys = sorted(one.keys() | other.keys(), key=str)
        return [found for key in keys for found in differences(one.get(key), other.get(key), f"{path}.{key}")]
    return [] if one == other else [f"{path}: {one!r} != {other!r}"]


def stage_differences(ones, others):
    """The API's name and address are not a stage's settings, though the engine hands them to each."""
    found = differences(*({stage.stage_id: settings_of(stage) for stage in side} for side in (ones, others)))
    return [one for one in found if not one.partition(":")[0].endswith(OF_THE_API)]


def plain(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: plain(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        plain(vars(value))
        if type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__") and not callable(value)
        else value
    )


def settings_of(stage):
    settings = plain(stage)
    for section, keys in (("runtime_config", PLACEMENT), ("connector_config", WIRING)):
        for key in keys:
            del settings[section][key]
    # The agent runs the daemon, as the engine does so only for stages in the head's process.
    settings["runtime_config"].pop("cuda_mps", None)
    return settings | {
        "processors": (stage.custom_process_input_func, stage.custom_process_next_stage_input_func)
    }


def gpus_used(stages):
    _, by_replica = compute_replica_layout(stages)
    used = set()
    for index, stage in enumerate(stages):
        first = ",".join(map(str, range(get_stage_devices_per_replica(stage))))
        for devices in by_replica.get(index, [stage.runtime_config.devices]):
            used.update((devices or first).split(","))
    return len(used)
