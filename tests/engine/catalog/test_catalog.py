"""The catalog, the importer and the deploy file, against the engine's own loader."""

from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from vllm_omni.config import omni_config, stage_config
from vllm_omni.distributed.omni_connectors import load_omni_transfer_config
from vllm_omni.engine.stage_init_utils import get_stage_devices_per_replica

from e2e.engine.install import CHOSEN
from omni_operator.api.problems import InvalidSpecError
from omni_operator.catalog.deploy import TRANSPORT_KEYS
from omni_operator.catalog.generate import catalog_text, registered_pipeline
from omni_operator.catalog.load import data_path
from omni_operator.importer.files import import_file
from omni_worker.contract.engines import EngineVersion
from omni_worker.deploy_file import deploy_file_text
from tests.support.deploy_files import gpus_requested, plan_in, rendered
from tests.support.engine_loader import gpus_used, in_pods, settings_of

DEPLOY_DIR = stage_config._DEPLOY_DIR
# Holds settings for --forced-aligner-config. It has no stages, and is not a deploy file.
NOT_A_DEPLOY_FILE = "qwen3_tts_forced_aligner"
# One code2wav shares a GPU with one of four talkers. Stages on one GPU scale together, so there are four.
MORE_REPLICAS = {("minicpmo_4_5_8x4090_stage1_replicas", 2): 4}
# Files that the engine's own loader refuses, with the key that it names.
BROKEN = {EngineVersion.V0_32: {"hunyuan-image-3-mooncakeconnector": "kv_ip"}}.get(CHOSEN.version, {})
BUNDLED = sorted({path.stem for path in DEPLOY_DIR.rglob("*.yaml")} - {NOT_A_DEPLOY_FILE, *BROKEN})


def imported(path, model="/models/any"):
    return import_file(path, model=model, engine_version=CHOSEN.version)


def stages_of(path, pipeline):
    """As the engine resolves the file on an NVIDIA GPU."""
    deploy = stage_config._apply_platform_overrides(stage_config.load_deploy_config(path), "cuda")
    topology = registered_pipeline(pipeline)
    with patch.object(omni_config, "_apply_platform_overrides", lambda deploy: deploy):
        config = omni_config.VllmOmniConfig.from_pipeline_config(
            topology, user_deploy_config=deploy, cli_overrides={"model": "/models/any"}
        )
    return config.stage_configs, deploy


def options_of(path):
    transfer = load_omni_transfer_config(config_dict=stage_config.resolve_deploy_yaml(path))
    return {
        edge: {
            key: value for key, value in link.extra.items() if key not in TRANSPORT_KEYS and value is not None
        }
        for edge, link in transfer.connectors.items()
    }


def write_deploy_file(plan, directory):
    path = directory / "deploy.yaml"
    path.write_text(deploy_file_text(plan, pod_ip="127.0.0.2"))
    return path


def assert_same_to_the_engine(original, directory, model="/models/any"):
    objects = rendered(imported(original, model).manifest["spec"])
    plan = plan_in(objects)
    ours = write_deploy_file(plan, directory)
    before, old_deploy = stages_of(original, plan.engine["pipeline"])
    after, new_deploy = stages_of(ours, plan.engine["pipeline"])

    assert old_deploy.pipeline in (None, new_deploy.pipeline)
    assert old_deploy.duplex_session == new_deploy.duplex_session
    assert [settings_of(stage) for stage in after] == [settings_of(stage) for stage in before]
    old_options, new_options = options_of(original), options_of(ours)
    assert new_options == dict.fromkeys(new_options, {}) | old_options  # noqa: RUF024
    assert gpus_requested(objects) == gpus_used(before)
    for old, new, planned in zip(before, after, plan.stages, strict=True):
        assert len(new.runtime_config.devices.split(",")) == get_stage_devices_per_replica(old)
        pods = [one["spec"] for one in objects if one["kind"] == "Deployment"]
        running = [
            (pod["replicas"], {variable["name"]: variable.get("value") for variable in container["env"]})
            for pod in pods
            for container in pod["template"]["spec"]["containers"]
            if planned.name in container["args"][container["args"].index("--stages") + 1].split(",")
        ]
        expected = MORE_REPLICAS.get((original.stem, old.stage_id), old.runtime_config.num_replicas)
        assert sum(count for count, _ in running) * planned.copies == expected
        assert planned.mps == getattr(old.runtime_config, "cuda_mps", False)
        for _, variables in running:
            assert {name: variables[held] for name, held in planned.env.items()} == (
                old.runtime_config.env or {}
            )


def test_the_catalog_is_that_of_the_installed_engine():
    assert data_path(CHOSEN.version).read_text() == catalog_text(), (
        "run: python -m omni_operator.catalog.generate"
    )


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_file_means_the_same_after_import(name, tmp_path):
    assert_same_to_the_engine(DEPLOY_DIR / f"{name}.yaml", tmp_path)


@pytest.mark.parametrize(("name", "named"), [(NOT_A_DEPLOY_FILE, "forced-aligner-config"), *BROKEN.items()])
def test_a_file_that_the_engine_cannot_serve_is_refused_by_name(name, named):
    with pytest.raises(InvalidSpecError, match=named):
        imported(DEPLOY_DIR / f"{name}.yaml")


OWN_FILES = {
    "overlay": f"""
base_config: {DEPLOY_DIR}/qwen3_omni_moe.yaml
connectors: {{connector_of_shared_memory: {{extra: {{codec_chunk_frames: 7}}}}}}
stages:
  - {{stage_id: 0, devices: "4,5", tensor_parallel_size: 2, default_sampling_params: {{top_k: 3}}}}
  - {{stage_id: 1, devices: "6,7", num_replicas: 2, env: {{A: b}}}}
  - {{stage_id: 2, devices: "5"}}
platforms:
  cuda: {{stages: [{{stage_id: 1, max_num_seqs: 5, default_sampling_params: {{seed: 1}}}}]}}
""",
    "sparse": """
pipeline: qwen3_tts
dtype: float16
stages:
  - stage_id: 0
    runtime: {devices: "0,1"}
    engine_args: {tensor_parallel_size: 2, gpu_memory_utilization: 0.4, hf_overrides: {a: '\\${b}'}}
    engine_extras: {hf_overrides: {c: 1e-3}}
    default_sampling_params:
      n: 1
  - {stage_id: 1, devices: "1,2", tensor_parallel_size: 2, gpu_memory_utilization: 0.2}
""",
}


@pytest.mark.parametrize("name", OWN_FILES)
def test_a_users_file_means_the_same_after_import(name, tmp_path):
    path = tmp_path / f"{name}.yaml"
    path.write_text(OWN_FILES[name])
    assert_same_to_the_engine(path, tmp_path, model="Qwen/Qwen3-Omni-30B-A3B-Instruct")


BASE_PLAN = plan_in(rendered({"model": "/models/any", "profile": "qwen3_tts"}))
TRICKY = st.lists(st.sampled_from(["${", "}", "\\", "???", "$", "oc.env:HOME", "'", '"', " ", "\n"])).map(
    "".join
)


@given(text=TRICKY | st.text())
@example(text="${oc.env:HOME}")
@example(text="???")
@example(text="\\???")
@example(text="1e3")
@example(text="off")
def test_users_text_reaches_the_engine_as_written(text, tmp_path_factory):
    values = {"text": text, "list": [text, 1e-7, 1e22, None, True], "${key}": {"010": text}}
    stage = BASE_PLAN.stages[0].model_copy(update={"engine": {"hf_overrides": values}})
    edge = BASE_PLAN.edges[0].model_copy(update={"options": values})
    plan = BASE_PLAN.model_copy(update={"stages": (stage, BASE_PLAN.stages[1]), "edges": (edge,)})
    path = write_deploy_file(plan, tmp_path_factory.getbasetemp())

    assert stage_config.load_deploy_config(path).stages[0].engine_extras == {"hf_overrides": values}
    assert options_of(path) == {("0", "1"): values}


@pytest.mark.parametrize(
    "class_name", ["QwenImagePipeline", "WanPipeline"], ids=["no pipeline", "a pipeline"]
)
def test_settings_reach_a_single_stage_diffusion_model(class_name, tmp_path):
    model = tmp_path / "weights"
    model.mkdir()
    (model / "model_index.json").write_text(
        f'{{"_class_name": "{class_name}", "_diffusers_version": "0.35"}}'
    )
    engine = {"cache_backend": "tea_cache", "ulysses_degree": 2, "default_sampling_params": {"seed": 7}}
    stages = [{"name": "diffusion", "gpus": 4, "engine": engine | {"quantization": "fp8"}}]
    spec = {"model": str(model), "profile": "diffusion", "engine": {"dtype": "float16"}, "stages": stages}
    plan = plan_in(rendered(spec))

    [stage] = in_pods(plan, tmp_path)

    assert stage.diffusion_config.cache_backend == "tea_cache"
    assert "fp8" in str(stage.quantization_config).lower()
    assert "float16" in str(stage.diffusion_config.dtype).split(".")
    assert stage.model_config.default_sampling_params == {"seed": 7}
    assert (stage.parallel_config.ulysses_degree, stage.parallel_config.tensor_parallel_size) == (2, 2)
    assert stage.runtime_config.devices == "0,1,2,3"
