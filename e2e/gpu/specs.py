"""The pipelines of the GPU test: each profile as it is, apart from what lets all of them share one GPU."""

from pathlib import Path

from e2e.cluster.kubectl import Manifest
from e2e.engine.install import CHOSEN
from e2e.support import manifests
from e2e.support.manifests import TALKER

REAL_SIZE_TTS = "qwen3-tts-1.7b"

_SMALL_SHARE = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 256 << 20}
_GREEDY = {"default_sampling_params": {"temperature": 0.0}}
# Inductor picks among kernels by timing them, and they round differently. Two starts would then differ.
_REPEATABLE = {"inductor_compile_config": {"combo_kernels": True, "benchmark_combo_kernel": False}}


def speech(model: Path, *, on_cpu: bool) -> Manifest:
    if on_cpu:
        return _spec(manifests.speech("tts", model=str(model)))
    talker = {
        **_SMALL_SHARE,
        **_GREEDY,
        "kv_cache_memory_bytes": 2 << 30,
        "subtalker_sampling_params": {"do_sample": False},
        "compilation_config": _REPEATABLE,
    }
    return _a_container_each(model, "qwen3_tts", {TALKER: talker, "code2wav": _SMALL_SHARE})


def speech_on_one_gpu(model: Path, *, on_cpu: bool) -> Manifest:
    """The layout of the profile and of the bare engine: the stages share a GPU, and load in turn."""
    spec = speech(model, on_cpu=on_cpu)
    talker, vocoder = ({"name": stage["name"], "engine": stage["engine"]} for stage in spec["stages"])
    return spec | {"stages": [talker, vocoder]}


def crowded(spec: Manifest, *, mps: bool, copies: int) -> Manifest:
    """Adds `gpu.mps` and copies of the vocoder to a spec from `speech_on_one_gpu`."""
    talker, vocoder = spec["stages"]
    return spec | {"gpu": {"mps": mps}, "stages": [talker, vocoder | {"copies": copies}]}


def speech_under_mps(model: Path, *, on_cpu: bool) -> Manifest:
    return crowded(speech_on_one_gpu(model, on_cpu=on_cpu), mps=True, copies=2)


def omni(model: Path, *, on_cpu: bool) -> Manifest:
    if on_cpu:
        return _spec(manifests.omni("omni", model=str(model)))
    short = _SMALL_SHARE | {"max_model_len": 4096}
    stages = {
        "thinker": short | {"default_sampling_params": {"max_tokens": 8}},
        "talker": short | {"default_sampling_params": {"temperature": 0.0, "max_tokens": 30}},
        "code2wav": _SMALL_SHARE,
    }
    return _a_container_each(model, "qwen3_omni_moe", stages)


def image(model: Path, *, on_cpu: bool) -> Manifest:
    if on_cpu:
        return _spec(manifests.image("image", model=str(model)))
    short = _SMALL_SHARE | {"max_model_len": 4096}
    stages = {
        "ar": short | {"default_sampling_params": {"temperature": 0.0, "max_tokens": 1024}},
        "dit": {"default_sampling_params": {"num_inference_steps": 2, "height": 64, "width": 64}},
    }
    return _a_container_each(model, "glm_image", stages)


def _spec(manifest: Manifest) -> Manifest:
    return dict(manifest["spec"])


def _a_container_each(model: Path, profile: str, engines: Manifest) -> Manifest:
    stages = [{"name": name, "gpus": 1, "engine": engine} for name, engine in engines.items()]
    return {"model": str(model), "profile": profile, "engineVersion": CHOSEN.version.value, "stages": stages}
