"""One operator, two versions of the engine."""

from dataclasses import astuple

import pytest

from omni_operator.cli.impact import setting_changes
from omni_operator.render.owner import Owner
from omni_operator.render.revision import render_revision
from omni_operator.render.settings import Installation
from omni_worker.contract.engines import EngineVersion
from omni_worker.engine import version
from tests.support.importing import Importer
from tests.support.resolving import TTS, problems, resolved

OLD, NEW = EngineVersion.V0_30, EngineVersion.V0_32


def revision(installation=None, **spec):
    return render_revision(Owner("demo", "ml", "uid"), resolved(**spec), installation or Installation())


def test_naming_the_default_version_is_no_change_and_naming_the_other_is_a_rollout():
    assert revision(engineVersion="v0.30").name == revision().name != revision(engineVersion="v0.32").name


@pytest.mark.parametrize(
    ("has_it", "field", "spec"),
    [
        (NEW, "spec.profile", {"model": TTS, "profile": "qwen3_tts_fused_single_gpu"}),
        (OLD, "spec.profile", {"model": "/models/any", "profile": "moss_tts_local_h200"}),
        (NEW, "max_num_active_seqs", {"stages": {"thinker": {"engine": {"max_num_active_seqs": 4}}}}),
        (
            OLD,
            "enable_mamba_fine_grained_prefix_cache",
            {"stages": {"thinker": {"engine": {"enable_mamba_fine_grained_prefix_cache": True}}}},
        ),
    ],
)
def test_what_only_the_other_version_has_is_refused_with_that_versions_name(has_it, field, spec):
    (lacks_it,) = {OLD, NEW} - {has_it}
    (problem,) = problems(engineVersion=lacks_it.value, **spec)
    assert problem.field.endswith(field)
    assert f"spec.engineVersion: {has_it}" in problem.cure
    resolved(engineVersion=has_it.value, **spec)


def test_a_mistake_that_no_version_takes_names_no_version():
    (problem,) = problems(stages={"thinker": {"engine": {"max_num_sqs": 4}}})
    assert "engineVersion" not in problem.cure


def test_a_model_of_the_newer_engine_names_it():
    (problem,) = problems(model="vibevoice/VibeVoice-1.5B-hf")
    assert "spec.engineVersion: v0.32" in problem.cure


def test_an_import_names_the_version_that_has_a_flag(tmp_path):
    line, importer = f"vllm serve {TTS} --omni --max-num-active-seqs 4", Importer(tmp_path)
    assert "--engine-version v0.32" in importer.refusal(line)
    assert importer.spec(line, engine_version=NEW)["engineVersion"] == "v0.32"


def test_the_newer_engines_file_that_its_own_loader_refuses_is_refused():
    spec = {"model": "/models/any", "profile": "hunyuan-image-3-mooncakeconnector"}
    assert "`kv_ip`" in problems(engineVersion="v0.32", **spec)[0].cause


@pytest.mark.parametrize(
    ("installation", "image"),
    [
        (Installation(worker_image="host:5000/worker:1"), "host:5000/worker:1-v0.32"),
        (Installation(worker_image="host:5000/worker"), "host:5000/worker:latest-v0.32"),
        (Installation(worker_image="worker:1@sha256:ab"), "worker:1-v0.32"),
        (Installation(worker_images={NEW: "other:2"}), "other:2"),
    ],
)
def test_each_version_has_its_image_and_the_spec_wins(installation, image):
    def images(**spec):
        workloads = revision(installation, **spec).workloads
        return {each["image"] for workload in workloads for each in workload.template["spec"]["containers"]}

    assert images(engineVersion="v0.32") == {image}
    assert images() == {installation.worker_image}
    assert images(engineVersion="v0.32", image="own:3") == {"own:3"}


@pytest.mark.parametrize(
    ("found", "wanted", "words"),
    [
        ("0.30.0+cu129", OLD, None),
        ("0.32.0rc1", NEW, None),
        ("0.30.0", NEW, "spec.engineVersion is v0.32; set it to v0.30"),
        ("0.31.0", NEW, "spec.engineVersion v0.32 needs 0.32.0rc1"),
    ],
)
def test_a_worker_names_the_field_when_its_engine_is_another(found, wanted, words):
    problem = version.problem(found, wanted)
    assert words in problem if words else problem is None


def test_a_diff_shows_what_the_other_versions_profile_changes():
    spec = {"model": "/models/any", "profile": "minicpmo_4_5"}
    found = setting_changes(resolved(**spec), resolved(engineVersion="v0.32", **spec))
    assert (4, 16) in [
        (before, after) for field, before, after in map(astuple, found) if "max_num_seqs" in field
    ]
