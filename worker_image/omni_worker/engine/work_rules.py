"""Settings and prompts that the engine's handlers let through, and that would crash or hang a stage.

Imports without the engine.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from typing import Final

from omni_worker.api.refusal import Refusal, invalid

# How msgspec and vLLM name the field in their errors.
_NAMED_FIELD: Final = re.compile(r"at `\$\.(\w+)|^['`]?([a-z]\w*)['`]? (?:must|cannot|should)\b")
_SEEDS: Final = range(-(2**63), 2**64)
_LONGEST_SIDE: Final = 1 << 15
# A first stage that draws makes a token for each square of this side.
_PIXELS_PER_TOKEN: Final = 32
_GREATEST_SCALE: Final = 1000
# Far above what any model is asked for. One request beyond them would hold its stage for hours.
_COUNTS: Final = {
    "num_inference_steps": range(1, 1001),
    "num_outputs_per_prompt": range(1, 65),
    "num_frames": range(1, 100_001),
    **dict.fromkeys(("width", "height"), range(1, _LONGEST_SIDE + 1)),
    **dict.fromkeys(("target_w", "target_h"), range(_PIXELS_PER_TOKEN, _LONGEST_SIDE + 1)),
    "seed": _SEEDS,
    "tts_local_seed": _SEEDS,
}
_SIDES: Final = (("width", "height"), ("target_w", "target_h"))
_SCALES: Final = ("guidance_scale", "guidance_scale_2", "true_cfg_scale")
# These index a table on the GPU, where a wrong one ends the process.
_FROM_THE_FIRST_STAGE: Final = frozenset({"prior_token_ids", "prior_token_image_ids"})
# Sampling parameters that only the first stage takes: the head prepares them with that stage's vocabulary.
_FIRST_STAGE_ONLY: Final = (
    "allowed_token_ids",
    "bad_words",
    "logit_bias",
    "logprob_token_ids",
    "logprobs",
    "prompt_logprobs",
    "structured_outputs",
)


def refusal_for(error: Exception) -> Refusal:
    named = _NAMED_FIELD.search(str(error))
    field = getattr(error, "parameter", None) or (named and (named[1] or named[2]))
    return Refusal(HTTPStatus.BAD_REQUEST, str(error), field)


def _refuse_count(name: str, value: object, allowed: range) -> Refusal | None:
    if value is None or (isinstance(value, int) and value in allowed):
        return None
    if name.startswith("target_"):
        return invalid("size", f"must have sides of {allowed.start} to {allowed.stop - 1} pixels.")
    return invalid(name, f"must be a whole number from {allowed.start} to {allowed.stop - 1}.")


def refuse_settings(
    settings: Mapping[str, object], *, most_pixels: int | None, device: str
) -> Refusal | None:
    """For a diffusion stage's settings, and for the free-form ones that reach any model."""
    for name, allowed in _COUNTS.items():
        if refusal := _refuse_count(name, settings.get(name), allowed):
            return refusal
    for pair in _SIDES:
        width, height = map(settings.get, pair)
        if isinstance(width, int) and isinstance(height, int) and width * height > (most_pixels or math.inf):
            cause = f"is over {most_pixels} pixels. Ask for less, or raise `--max-generated-image-size`."
            return invalid("size", cause)
    for name in _SCALES:
        if (scale := settings.get(name)) is not None and not (
            isinstance(scale, int | float) and abs(scale) <= _GREATEST_SCALE
        ):
            return invalid(name, "must be a number, such as 4.5.")
    for name in ("extra_args", "kv_transfer_params", "ec_transfer_params"):
        if not isinstance(settings.get(name), dict | None):
            return invalid(name, "must be an object.")
    for name in settings.keys() & _FROM_THE_FIRST_STAGE:
        return invalid(name, "is for the engine's own use. Remove it.")
    if settings.get("generator_device") not in (None, "", "cpu", device, f"{device}:0"):
        return invalid("generator_device", f"names no device of this pipeline. Use `{device}`.")
    return None


def refuse_later_sampling(stage: int, settings: object, defaults: object) -> Refusal | None:
    for name in _FIRST_STAGE_ONLY:
        value = getattr(settings, name, None)
        if value not in (None, [], {}) and value != getattr(defaults, name, None):
            return invalid(
                f"sampling_params_list[{stage}].{name}", "works only for the first stage. Remove it."
            )
    if any(token < 0 for token in getattr(settings, "stop_token_ids", None) or ()):
        return invalid(f"sampling_params_list[{stage}].stop_token_ids", "must not be negative.")
    return None


@dataclass(frozen=True, kw_only=True)
class ChatTokens:
    """The tokens by which Qwen3-Omni's talker finds its way in the thinker's prompt."""

    turn: int
    system: int
    user: int
    assistant: int

    def refuse(self, prompt: Sequence[int], field: str) -> Refusal | None:
        starts = [index for index, token in enumerate(prompt) if token == self.turn]
        turns = [prompt[start + 1 : end] for start, end in pairwise([*starts, len(prompt)])]
        roles = [turn[0] if turn else None for turn in turns]
        cure = 'Or ask for `"modalities": ["text"]`.'
        if not set(roles) <= {self.system, self.user, self.assistant}:
            return invalid(
                field,
                "has a turn that cannot be spoken. Use only the roles system, user and assistant, "
                f"and keep `<|im_start|>` out of the text. {cure}",
            )
        answers = roles[-1:] == [self.assistant]
        if len(turns) < 2 or (len(turns[-1]) < 2 if answers else self.user not in roles):
            return invalid(field, f"leaves nothing to speak. End it with a message of the user. {cure}")
        return None
