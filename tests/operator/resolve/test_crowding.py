"""Copies of a stage, MPS and device claims."""

import pytest

from tests.support.deploy_files import plan_in, rendered
from tests.support.resolving import TTS, problems, resolved


def test_copies_and_mps_reach_the_plan_and_take_no_further_gpu():
    spec = {"model": TTS, "gpu": {"mps": True}, "stages": [{"name": "code2wav", "copies": 2}]}
    plan = plan_in(rendered(spec))
    assert [(stage.copies, stage.mps, stage.devices) for stage in plan.stages] == [
        (1, True, (0,)),
        (2, True, (0,)),
    ]
    assert plan.version == 2, "a worker of the first release must refuse it"


def test_an_autoscaler_counts_the_room_of_every_copy():
    def target(copies):
        stage = {"name": "code2wav", "gpus": 1, "copies": copies, "engine": {"max_num_seqs": 8}}
        objects = rendered({"model": TTS, "stages": [stage | {"autoscaling": {"maxReplicas": 2}}]})
        (scaler,) = (each for each in objects if each["kind"] == "HorizontalPodAutoscaler")
        return scaler["spec"]["metrics"][0]["object"]["target"]["averageValue"]

    assert (target(1), target(2)) == ("6", "12")


@pytest.mark.parametrize(
    ("spec", "field", "cause"),
    [
        ({"stages": {"qwen3-tts": {"copies": 2}}}, "copies", "only the last"),
        (
            {"stages": {"code2wav": {"copies": 2}}, "connector": {"implementation": "Engine"}},
            "copies",
            "connector",
        ),
        ({"gpu": {"mps": True, "resourceName": "nvidia.com/mig-3g.40gb"}}, "spec.gpu.mps", "part of a GPU"),
        ({"gpu": {"selectors": ["true"]}}, "spec.gpu.selectors", "only with deviceClassName"),
        ({"gpu": {"deviceClassName": "a.b", "resourceName": "a.b/c"}}, "deviceClassName", "resourceName"),
    ],
)
def test_what_cannot_work_is_refused(spec, field, cause):
    assert [p for p in problems(model=TTS, **spec) if p.field.endswith(field) and cause in p.cause]


def test_mps_with_one_runner_on_each_gpu_is_a_warning():
    pipeline = resolved(TTS, gpu={"mps": True}, stages={"code2wav": {"gpus": 1}})
    assert [warning for warning in pipeline.warnings if "does nothing" in warning]


def test_a_profile_with_two_replicas_on_one_gpu_gets_copies():
    pipeline = resolved("/models/any", engineVersion="v0.32", profile="minicpmo_4_5_stage2_replicas")
    assert [stage.launch.copies for group in pipeline.groups for stage in group.stages] == [1, 1, 2]
