"""An imported command line gives each stage what the engine's own loader gives it for the line itself."""

import shlex

import pytest

from e2e.engine.install import CHOSEN
from tests.support.deploy_files import gpus_requested, plan_in, rendered
from tests.support.engine_loader import checkpoints, gpus_used, in_pods, loaded, stage_differences
from tests.support.importing import Importer

LINES = [
    ("qwen3_tts", "--max-num-seqs 6 --no-async-chunk --enforce-eager --seed 3 --trust-remote-code"),
    (
        "qwen3_tts",
        """--max-model-len 2k --stage-overrides '{"1": {"devices": "1", "max_model_len": 8192}}'""",
    ),
    (
        "qwen3_tts",
        "--deploy-config qwen3_tts_high_concurrency.yaml --dtype float16 --no-enable-prefix-caching",
    ),
    (
        "qwen3_omni_moe",
        "--kv-cache-dtype fp8 --limit-mm-per-prompt.image 2 --allowed-media-domains a.example",
    ),
    (
        "qwen3_omni_moe",
        """--stage-overrides '{"0": {"devices": "0,1", "tensor_parallel_size": 2},
        "1": {"devices": "2", "default_sampling_params": {"top_k": 5}},
        "2": {"devices": "3", "model": "a/b"}}'""",
    ),
    ("qwen3_omni_moe", """--compilation-config '{"cudagraph_mode": "NONE"}' --tokenizer acme/words"""),
    ("glm_image", "--vae-use-tiling --max-num-seqs 2 --cache-backend cache_dit"),
    (
        "glm_image",
        """--stage-overrides '{"1": {"devices": "1,2", "parallel_config": {"ulysses_degree": 2}}}'""",
    ),
    ("diffusion", "--usp 2 --cfg-parallel-size=2 --vae_use_slicing --quantization fp8"),
    ("diffusion", """--cache-backend tea_cache --cache-config '{"rel_l1_thresh": 0.3}' -tp 2"""),
    ("diffusion", """--default-sampling-params '{"0": {"num_inference_steps": 9}}' --num-gpus 2"""),
    ("diffusion", "--use-hsdp --hsdp-shard-size 2 --hsdp-replicate-size 2"),
    ("diffusion", "--use-hsdp --ring 2 --diffusion-attention-backend TORCH_SDPA"),
]


@pytest.mark.parametrize(("profile", "flags"), LINES)
def test_the_pods_get_the_settings_and_the_gpus_of_the_line(profile, flags, tmp_path):
    words = ["serve", checkpoints(tmp_path)[profile], "--omni", *shlex.split(flags)]
    bare = loaded(words)

    objects = rendered(
        Importer(tmp_path).spec(shlex.join(["vllm", *words]), profile=profile, engine_version=CHOSEN.version)
    )

    assert stage_differences(in_pods(plan_in(objects), tmp_path), bare) == []
    assert gpus_requested(objects) == gpus_used(bare)
