import re

import pytest

from e2e.paths import ROOT
from omni_operator.api.documents import load_documents
from omni_operator.api.parse import parse_pipeline
from omni_operator.catalog.known_models import KNOWN_MODELS
from omni_operator.catalog.load import load_catalog
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.engines import EngineVersion
from tests.support.resolving import OMNI, TTS, layout, resolved, setting


def test_a_model_line_is_a_whole_spec():
    pipeline = resolved(OMNI)

    assert pipeline.profile == "qwen3_omni_moe"
    assert pipeline.engine == {"pipeline": "qwen3_omni_moe", "async_chunk": True}
    assert layout(pipeline) == [(1, {"thinker": (0,)}), (1, {"talker": (0,), "code2wav": (0,)})]
    assert [(edge.source, edge.target, edge.wired) for edge in pipeline.edges] == [(0, 1, True), (1, 2, True)]
    assert [stage.capacity for stage in pipeline.stages] == [64, 64, 64]
    assert (pipeline.connector.buffer_bytes, pipeline.connector.buffer_ttl_seconds) == (2**30, 300)
    assert (pipeline.one_pod, pipeline.warnings) == (False, ())


def test_every_known_model_resolves_whatever_its_case():
    assert {model: resolved(model.upper()).profile for model in KNOWN_MODELS} == KNOWN_MODELS


@pytest.mark.parametrize("vendor", ["nvidia.com/gpu", "amd.com/gpu"])
def test_every_bundled_file_is_a_profile(vendor):
    for name in load_catalog().files:
        assert resolved("/models/any", profile=name, gpu={"resourceName": vendor}).profile == name


def test_the_profiles_section_for_the_gpus_vendor_applies():
    assert resolved(TTS).engine["model_runner"] == "v2"
    assert resolved(TTS, gpu={"resourceName": "amd.com/gpu"}).engine["model_runner"] == "v1"


def test_overrides_merge_over_the_profile_and_leave_it_as_it_was():
    engine = {"max_num_seqs": 8, "default_sampling_params": {"top_k": 5}, "max_model_len": None}
    options = {"codec_chunk_frames": 10}
    pipeline = resolved(TTS, stages={"Qwen3_TTS": {"engine": engine}}, connector={"options": options})

    talker = pipeline.stages[0]
    assert talker.capacity == 8
    assert talker.launch.engine["default_sampling_params"].items() >= {"top_k": 5, "temperature": 0.9}.items()
    assert "max_model_len" not in talker.launch.engine
    assert pipeline.edges[0].options.items() >= {**options, "codec_left_context_frames": 72}.items()
    assert resolved(TTS).stages[0].launch.engine["default_sampling_params"]["top_k"] == 50


@pytest.mark.parametrize(
    ("profile", "wired"),
    [
        ("covo_audio", [True]),
        ("qwen2_5_omni", [True, True]),
        ("step_audio_2_async_chunk", [True]),
        ("step_audio_2", [False]),
        ("glm_image", [False]),
        ("minicpmo_4_5", [False, True]),
    ],
)
def test_an_edge_that_a_profile_leaves_unwired_gets_a_connector_only_if_payloads_cross_it(profile, wired):
    assert [edge.wired for edge in resolved("/models/any", profile=profile).edges] == wired


def test_a_diffusion_model_is_one_stage_with_no_pipeline():
    pipeline = resolved("Qwen/Qwen-Image")

    assert (pipeline.engine, pipeline.edges, pipeline.one_pod) == ({"async_chunk": False}, (), True)
    assert layout(pipeline) == [(1, {"diffusion": (0,)})]
    assert pipeline.stages[0].capacity == 1


def test_a_pipeline_outside_the_catalog_is_a_chain_of_its_stages():
    stages = {"draw": {"id": 1, "kind": "Diffusion", "gpus": 2}, "think": {"id": 0}}
    pipeline = resolved("acme/new", stages=stages, engine={"pipeline": "acme"})

    assert pipeline.engine == {"pipeline": "acme", "async_chunk": False}
    assert layout(pipeline) == [(1, {"think": (0,)}), (2, {"draw": (0, 1)})]
    assert [(edge.source, edge.target, edge.wired) for edge in pipeline.edges] == [(0, 1, True)]


def test_the_profile_none_keeps_only_stages_and_wiring():
    pipeline = resolved(TTS, profile="none")

    assert [stage.launch.engine for stage in pipeline.stages] == [{}, {}]
    assert [(edge.wired, edge.options) for edge in pipeline.edges] == [(True, {})]


def test_a_pipeline_key_picks_its_default_profile():
    assert resolved(OMNI, engine={"pipeline": "bagel_think"}).profile == "bagel_think"


def test_the_users_variables_win_over_the_profiles():
    stages = {"ar": {"env": [{"name": "MC_TCP_SLICE_SIZE", "value": "1"}]}}
    stage = resolved("/m", profile="hunyuan-image-3-mooncakeconnector", stages=stages).stages[0]

    assert {variable.name: variable.value for variable in stage.spec.env} == {
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "MC_TCP_SLICE_SIZE": "1",
    }


def test_only_catalog_checks_admits_a_newer_engines_keys():
    pipeline = resolved(catalogChecks="Warn", stages={"thinker": {"engine": {"brand_new": 1}}})

    assert setting(pipeline, "brand_new")["thinker"] == 1
    assert "brand_new: is not a key" in pipeline.warnings[0]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_an_example_resolves_with_no_warning(path):
    pipelines = [each for each in load_documents(path.read_bytes()) if each["kind"] == "OmniPipeline"]
    assert {resolve(parse_pipeline(each)).warnings for each in pipelines} == {()}


def test_the_manual_names_every_profile_and_known_model():
    named = set(re.findall(r"`([^`\s]+)`", (ROOT / "docs/catalog.md").read_text()))
    profiles = {name for version in EngineVersion for name in load_catalog(version).files}
    assert {*profiles, *KNOWN_MODELS} - named == set()
