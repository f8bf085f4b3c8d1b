"""OmniPipelines for the local cluster.

Each builder takes fields of `spec`, which are merged over its own, and stages by name:

    speech("tts", replicas=2, stages={"code2wav": {"gpus": 1, "engine": {"max_num_seqs": 2}}})

None removes a field. Stages have `gpus: 0`; with the nodes' pretend GPUs they still run on the CPU.
"""

from typing import Any

import yaml

from e2e.cluster.base import MODELS_IN_PODS
from e2e.cluster.kubectl import Manifest
from e2e.engine.install import CHOSEN
from e2e.engine.models import GLM_IMAGE, QWEN3_OMNI
from e2e.images.local import STAND_IN, WORKER
from e2e.paths import ROOT
from omni_operator.api.base import API_VERSION
from omni_operator.importer.files import import_file
from omni_worker.contract.engines import DEFAULT_ENGINE

DEMO = ROOT / "examples" / "demo.yaml"
SPEECH_SCRIPT = ROOT / "e2e" / "support" / "speech.sh"
# The engine's name for the first stage of Qwen3-TTS.
TALKER = "qwen3-tts"
# Stages for `speech`. The engine starts with them, and then no prompt fits.
CANNOT_ANSWER = {TALKER: {"engine": {"max_model_len": 8}}}

_ON_CPU = {
    "async_scheduling": False,
    "distributed_executor_backend": "uni",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 4096,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 8,
}


def speech(name: str, /, **fields: Any) -> Manifest:
    """Qwen3-TTS, as in the demo: TALKER, then code2wav."""
    spec = yaml.safe_load(DEMO.read_text())["spec"]
    spec["stages"] = {stage.pop("name"): stage for stage in spec["stages"]}
    return _pipeline(name, spec, fields)


def imported_speech(name: str, /, **fields: Any) -> Manifest:
    """The same as `speech`, from a command line, with the fields that no command has."""
    spec = import_file(SPEECH_SCRIPT).manifest["spec"]
    spec["stages"] = {stage.pop("name"): stage for stage in spec["stages"]}
    demo = speech(name)["spec"]
    return _pipeline(name, merged(spec, {key: demo[key] for key in ("image", "connector")}), fields)


def omni(name: str, /, **fields: Any) -> Manifest:
    """Qwen3-Omni: thinker, talker, code2wav."""
    # The profile's backend for experts needs a GPU.
    experts = {"moe_backend": "auto"}
    stages = {
        "thinker": _stage(_ON_CPU | experts, temperature=0.0, max_tokens=8),
        "talker": _stage(_ON_CPU | experts, temperature=0.0, max_tokens=30),
        "code2wav": _stage(_ON_CPU, max_tokens=4096),
    }
    return _pipeline(name, _tiny(QWEN3_OMNI, "qwen3_omni_moe", stages), fields)


def image(name: str, /, **fields: Any) -> Manifest:
    """GLM-Image: ar, then dit, with no connector."""
    stages = {
        "ar": _stage(_ON_CPU, temperature=0.0, max_tokens=1024),
        "dit": _stage({}, num_inference_steps=2, height=64, width=64),
    }
    return _pipeline(name, _tiny(GLM_IMAGE, "glm_image", stages), fields)


def stand_in(name: str, /, **fields: Any) -> Manifest:
    """Qwen3-TTS's stages with no engine in the pods, ready in seconds. See e2e/images/stand_in."""
    stages = {TALKER: {"gpus": 0}, "code2wav": {"gpus": 0}}
    return _pipeline(
        name, {"model": "/none", "profile": "qwen3_tts", "image": STAND_IN, "stages": stages}, fields
    )


def router(name: str, /, **spec: Any) -> Manifest:
    return {"apiVersion": API_VERSION, "kind": "OmniRouter", "metadata": {"name": name}, "spec": spec}


def on_node(node: str) -> Manifest:
    """A `podTemplate` that keeps pods on one node."""
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}


def slowed(seconds: float) -> Manifest:
    """A stage that pauses at each step of its model. The talker takes a step for each frame."""
    return {"env": [{"name": "OMNI_TEST_STEP_SECONDS", "value": str(seconds)}]}


def merged(base: Manifest, changes: Manifest) -> Manifest:
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result


def _stage(engine: Manifest, **sampling: float) -> Manifest:
    return {"gpus": 0, "engine": engine | {"default_sampling_params": sampling}}


def _tiny(model: str, profile: str, stages: Manifest) -> Manifest:
    return {"model": f"{MODELS_IN_PODS}/{model}", "profile": profile, "stages": stages}


def _pipeline(name: str, defaults: Manifest, fields: Manifest) -> Manifest:
    if CHOSEN.version is not DEFAULT_ENGINE:
        image = defaults.get("image")
        defaults = defaults | {
            "engineVersion": CHOSEN.version.value,
            "image": None if image == WORKER else image,
        }
    spec = merged(merged({}, defaults), fields)
    spec["stages"] = [{"name": stage, **settings} for stage, settings in spec["stages"].items()]
    return {
        "apiVersion": API_VERSION,
        "kind": "OmniPipeline",
        "metadata": {"name": name},
        "spec": spec,
    }
