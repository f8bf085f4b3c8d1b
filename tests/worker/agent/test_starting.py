"""What a runner is started with, and what is made of a start that goes wrong."""

import pytest

from omni_worker.agent.command import runner_arguments, runner_environment
from omni_worker.agent.failure import engine_error, reason_for
from omni_worker.agent.logs import redactor_for
from omni_worker.agent.processes import Usage
from omni_worker.agent.progress import ProgressWatch
from omni_worker.agent.read_ahead import files_that_fit
from omni_worker.contract.plan import Model, Role
from omni_worker.contract.report import Reason
from tests.support.launch_plans import plan_of, settings_of

CORE = (
    "(StageEngineCoreProc_stage0_replica0_DP0 pid=71) ERROR 12-25 07:00:01 [stage_engine_core_proc.py:255] "
)
ECHO = "(APIServer pid=9) RuntimeError: Engine core initialization failed. See root cause above."


def test_a_stage_sees_its_own_variables_and_the_key_stays_with_the_head():
    plan = plan_of(
        talker={"env": {"MODE": "S0"}},
        vocoder={"env": {"OTHER": "S1"}},
        model=Model(source="org/name", offline=True, cache_dir="/models", compile_cache_dir="/compiled"),
    )
    settings = settings_of(plan, S0="${x}", S1="y", VLLM_API_KEY="key", VLLM_NO_USAGE_STATS="0")
    talker, vocoder = (runner_environment(settings, stage, {}) for stage in plan.stages)
    assert (talker["MODE"], vocoder["OTHER"], talker["VLLM_API_KEY"]) == ("${x}", "y", "key")
    assert not {"OTHER", "S0", "S1"} & talker.keys()
    assert not {"MODE", "VLLM_API_KEY"} & vocoder.keys()
    assert vocoder.items() >= {
        ("VLLM_NO_USAGE_STATS", "1"),
        ("VLLM_HOST_IP", "127.0.0.2"),
        ("HF_HUB_OFFLINE", "1"),
        ("HF_HUB_CACHE", "/models"),
        ("VLLM_CACHE_ROOT", "/compiled"),
    }


def test_only_a_heads_first_stage_serves_the_api():
    plan = plan_of()
    headless = [
        "--headless" in runner_arguments(settings_of(plan, role=role), stage, "model")
        for role in Role
        for stage in plan.stages
    ]
    assert headless == [False, True, True, True]


def test_a_lone_stage_runs_without_a_router_under_the_models_own_name():
    plan = plan_of(stages=plan_of().stages[:1], edges=(), model=Model(source="org/name"))
    arguments = runner_arguments(settings_of(plan), plan.stages[0], "/snapshot")
    assert not [word for word in arguments if word.startswith(("--stage-id", "--omni-master"))]
    assert arguments[arguments.index("--served-model-name") + 1] == "org/name"


@pytest.mark.parametrize(
    ("lines", "reason", "words"),
    [
        (
            [CORE + "torch.OutOfMemoryError: CUDA out of memory.", ECHO],
            Reason.GPU_OUT_OF_MEMORY,
            "CUDA out of",
        ),
        ([CORE + "ValueError: Free memory on device cuda:0 is less", ECHO], Reason.GPU_OUT_OF_MEMORY, "Free"),
        (
            ["usage: ...", "runner.py: error: unrecognized arguments: --x"],
            Reason.ENGINE_ARGUMENT_REFUSED,
            "--x",
        ),
        (["runner.py serve: error: argument --port: invalid int"], Reason.ENGINE_ARGUMENT_REFUSED, "--port"),
        (
            [
                "pydantic_core.ValidationError: 1 validation error for CacheConfig",
                "block_size",
                "  Input should be",
            ],
            Reason.ENGINE_ARGUMENT_REFUSED,
            "block_size Input should be",
        ),
        (
            [CORE + "KeyError: 'weights'", ECHO, "WARNING 12-25 07:00:02 [x.py:1] ImportError: optional"],
            Reason.ENGINE_FAILED,
            "KeyError: 'weights'",
        ),
    ],
)
def test_the_root_cause_is_found_and_named(lines, reason, words):
    error = engine_error(lines)
    assert words in error
    assert reason_for(error) is reason


def test_secrets_are_redacted_by_value_and_by_shape():
    plan = plan_of(talker={"env": {"AWS_SECRET_ACCESS_KEY": "S0"}})
    redact = redactor_for(settings_of(plan, S0="a+b/c.d.e", MAX_TOKENS="1000000"))
    text = f"a+b/c.d.e https://me:pw@host hf_{'x' * 30} 1000000"
    assert redact(text) == "[redacted] https://[redacted]@host [redacted] 1000000"


@pytest.mark.parametrize(
    ("usage_at", "stuck_after"),
    [
        (lambda t: Usage(moved_bytes=t << 17), None),
        (lambda t: Usage(lines=t // 100), None),
        (lambda t: Usage(cpu_seconds=t / 100), 180),
        (lambda t: Usage(cpu_seconds=t), 3600),
        (lambda t: Usage(cpu_seconds=t, suspended=True), 10),
    ],
    ids=["slow disk", "logs", "idle", "spinning", "suspended"],
)
def test_a_slow_start_is_not_a_stuck_one(usage_at, stuck_after):
    watch = ProgressWatch(0)
    assert next((t for t in range(5, 7200, 5) if watch.stuck(usage_at(t), t)), None) == stuck_after


def test_only_the_weights_that_fit_in_memory_are_read_ahead(tmp_path):
    for name, size in {"a.safetensors": 6, "b.safetensors": 6, "c.gguf": 4, "notes.txt": 1}.items():
        (tmp_path / name).write_bytes(bytes(size))
    assert [path.name for path in files_that_fit(tmp_path, room=10)] == ["a.safetensors", "c.gguf"]
