"""What `model` alone gives, and what is said of a model that the catalog does not know."""

import pytest

from omni_operator.catalog.known_models import KNOWN_MODELS, UNPREPARED_MODELS, misspelt_model
from tests.support.resolving import IMAGE, problems, resolved

VIDEO = "Lightricks/LTX-2"


def test_each_known_model_is_a_whole_spec():
    assert {model: resolved(model).profile for model in KNOWN_MODELS} == KNOWN_MODELS


@pytest.mark.parametrize("model", UNPREPARED_MODELS)
def test_a_model_that_needs_more_says_what(model):
    assert [one for one in resolved(model).warnings if UNPREPARED_MODELS[model] in one]


def test_no_known_model_is_a_spelling_of_another():
    assert [model for model in KNOWN_MODELS if misspelt_model(model) != model] == []


@pytest.mark.parametrize(
    ("model", "cure"),
    [
        ("Qwen/Qwen-Imgae", f"Write `{IMAGE}`"),
        ("/weights/MOSS-TTS-Nano", "probably to `moss_tts_nano`"),
        ("/weights/IndexTTS-2", "probably to `indextts2`"),
        ("acme/GLM-TTS-finetuned", "probably to `glm_tts`"),
    ],
)
def test_a_slip_or_a_whole_name_gives_a_hint(model, cure):
    assert cure in problems(model=model)[0].cure


@pytest.mark.parametrize(
    "model", ["IndexTeam/IndexTTS-3", "/weights/IndexTTS-2.7", "Qwen/Qwen2.5-Omni-9B", "acme/MOSS-TTS-Mega"]
)
def test_another_model_is_never_offered(model):
    [problem] = problems(model=model)

    assert "Write `" not in problem.cure
    assert "probably" not in problem.cure


@pytest.mark.parametrize(
    ("model", "fields", "warned"),
    [
        (VIDEO, {"replicas": 3}, ["spec.replicas"]),
        (VIDEO, {"autoscaling": {"maxReplicas": 2}}, ["spec.autoscaling.maxReplicas"]),
        (VIDEO, {}, []),
        (VIDEO, {"replicas": 3, "router": {}}, []),
        (IMAGE, {"replicas": 3}, []),
    ],
)
def test_video_jobs_on_several_instances_are_warned_of(model, fields, warned):
    assert [one.partition(":")[0] for one in resolved(model, **fields).warnings if "409" in one] == warned
