"""What kind of output a pipeline makes, and the smallest request for it."""

import re
from collections.abc import Sequence
from typing import Final

from omni_worker.contract.plan import Settings, StageKind

PATHS: Final = {
    "text": "/v1/chat/completions",
    "speech": "/v1/audio/speech",
    "image": "/v1/images/generations",
    "video": "/v1/videos/sync",
    "sound": "/v1/audio/generate",
}
# Sizes are left to the model's own defaults, which suit it and warm up the shapes that callers use.
SMALL_REQUESTS: Final[dict[str, Settings]] = {
    PATHS["text"]: {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16},
    PATHS["speech"]: {"input": "Hello there.", "response_format": "wav", "max_new_tokens": 32},
    PATHS["image"]: {"prompt": "A lighthouse.", "num_inference_steps": 2, "response_format": "b64_json"},
    PATHS["video"]: {"prompt": "A lighthouse.", "num_inference_steps": 2, "num_frames": 9},
    PATHS["sound"]: {"input": "Waves.", "num_inference_steps": 2, "response_format": "wav"},
}
# By the engine's pipeline: the hub ids of the models that need nothing more than the small request.
_ANSWER_IT: Final = {
    "qwen3_omni_moe": re.compile(r"Qwen/Qwen3-Omni-[\w.-]+-Instruct"),
    "qwen3_tts": re.compile(r"Qwen/Qwen3-TTS-[\w.-]+-CustomVoice"),
}
# Nothing but its name says what a diffusion model makes.
_DIFFUSION_KINDS: Final = {
    "video": re.compile(r"video|[ti]2v|\bwan\d|\bltx|helios|kandinsky-6", re.I),
    "sound": re.compile(r"audio", re.I),
}


def likely_output(model: str, stages: Sequence[tuple[str, str]]) -> str:
    """A key of PATHS. `stages` has the name and the kind of each, in order."""
    if stages and stages[-1][1] == StageKind.DIFFUSION:
        return next((kind for kind, name in _DIFFUSION_KINDS.items() if name.search(model)), "image")
    return "text" if any("thinker" in name for name, _ in stages) else "speech"


def answers_small_request(model: str, pipeline: str) -> bool:
    return pipeline in _ANSWER_IT and bool(_ANSWER_IT[pipeline].fullmatch(model.removeprefix("hf://")))
