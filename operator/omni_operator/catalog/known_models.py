"""Hub ids from the engine's list of supported models, and the profile that serves each."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Final

from omni_operator.api.sources import hub_id
from omni_operator.catalog.load import engine_in_use
from omni_operator.catalog.model import DIFFUSION_PROFILE
from omni_worker.contract.engines import EngineVersion

_VIDEO_MODELS: Final = (
    "BBBBruce/SANA-WM_bidirectional-stage1-diffusers",
    "BestWishYsh/Helios-Base",
    "BestWishYsh/Helios-Distilled",
    "BestWishYsh/Helios-Mid",
    "diffusers/LTX-2.3-Diffusers",
    "diffusers/LTX-2.3-Distilled-Diffusers",
    "Efficient-Large-Model/SANA-Video_2B_480p_diffusers",
    "Efficient-Large-Model/SANA-Video_2B_720p_diffusers",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-720p_i2v",
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-720p_t2v",
    "Lightricks/LTX-2",
    "Lightricks/LTX-2.5-Diffusers",
    "meituan-longcat/LongCat-Video-Avatar-1.5",
    "MiniMaxAI/MiniMax-H3",
    "nvidia/Cosmos3-Nano",
    "nvidia/Cosmos3-Super",
    "Pyros13/Wan2.2-VACE-Fun-A14B-Diffusers",
    "robbyant/lingbot-video-dense-1.3b",
    "robbyant/lingbot-video-moe-30b-a3b",
    "rootonchair/LTX-2-19b-distilled",
    "sand-ai/MAGI-2-preview",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    "Wan-AI/Wan2.1-VACE-1.3B-diffusers",
    "Wan-AI/Wan2.1-VACE-14B-diffusers",
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
    "Wan-AI/Wan2.2-S2V-14B",
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
)
_MODELS_BY_PROFILE: Final = {
    "Gr00tN1d7": ("nvidia/GR00T-N1.7-3B",),
    "audex_tts_30b": ("nvidia/Nemotron-Labs-Audex-30B-A3B",),
    "audio8_tts": ("Audio8/Audio8-TTS-Preview-0.6b",),
    "auk": ("tencent/AuK", "tencent/AuK-Flash"),
    "aura_omni": ("aurateam/AURA",),
    "bagel": ("ByteDance-Seed/BAGEL-7B-MoT",),
    "breeze_tts_2": ("BreezeBlue/Breeze-TTS-2",),
    "cosmos3_policy_droid": ("nvidia/Cosmos3-Nano-Policy-DROID",),
    "cosyvoice3": ("FunAudioLLM/Fun-CosyVoice3-0.5B-2512",),
    "covo_audio": ("tencent/Covo-Audio-Chat",),
    "dreamzero": ("GEAR-Dreams/DreamZero-DROID",),
    "fish_qwen3_omni": ("fishaudio/s2-pro",),
    "gepard": ("nineninesix/gepard-1.0",),
    "glm_image": ("zai-org/GLM-Image",),
    "glm_tts": ("zai-org/GLM-TTS",),
    "higgs_audio_v2": ("bosonai/higgs-audio-v2-generation-3B-base",),
    "higgs_multimodal_qwen3": ("bosonai/higgs-audio-v3-tts-4b",),
    "hunyuan_image3_dit": ("tencent/HunyuanImage-3.0",),
    "hunyuan_image_3_moe": ("tencent/HunyuanImage-3.0-Instruct",),
    "indextts2": ("IndexTeam/IndexTTS-2",),
    "indextts2_5": ("IndexTeam/IndexTTS-2.5",),
    "joyai_vl_interaction": ("jdopensource/JoyAI-VL-Interaction-Preview",),
    "lance": ("bytedance-research/Lance",),
    "lingbot_world_v2_stepwise": ("robbyant/lingbot-world-v2-14b-causal-fast-diffusers",),
    "mammoth_moda2": ("bytedance-research/MammothModa2-Preview",),
    "mammoth_moda2_ar": ("bytedance-research/MammothModa2-Dev",),
    "mimo_audio": ("XiaomiMiMo/MiMo-Audio-7B-Instruct", "XiaomiMiMo/MiMo-V2.5-ASR"),
    "ming_flash_omni": ("Jonathan1909/Ming-flash-omni-2.0",),
    "ming_tts": ("inclusionAI/Ming-omni-tts-0.5B",),
    "minicpmo_4_5": ("openbmb/MiniCPM-o-4_5",),
    "minimax_music3": ("MiniMaxAI/MiniMax-Music3",),
    "moss_sound_effect": ("OpenMOSS-Team/MOSS-SoundEffect",),
    "moss_tts": ("OpenMOSS-Team/MOSS-TTS",),
    "moss_tts_local": ("OpenMOSS-Team/MOSS-TTS-Local-Transformer-v1.5",),
    "moss_tts_nano": ("OpenMOSS-Team/MOSS-TTS-Nano",),
    "moss_tts_realtime": ("OpenMOSS-Team/MOSS-TTS-Realtime",),
    "moss_ttsd": ("OpenMOSS-Team/MOSS-TTSD-v1.0",),
    "moss_voice_generator": ("OpenMOSS-Team/MOSS-VoiceGenerator",),
    "omnivoice": ("k2-fsa/OmniVoice",),
    "pi0": ("lerobot/pi0_base",),
    "pi05": ("lerobot/pi05_base",),
    "qwen2_5_omni": ("Qwen/Qwen2.5-Omni-3B", "Qwen/Qwen2.5-Omni-7B"),
    "qwen3_omni_moe": ("Qwen/Qwen3-Omni-30B-A3B-Instruct",),
    "qwen3_omni_moe_thinking": ("Qwen/Qwen3-Omni-30B-A3B-Captioner", "Qwen/Qwen3-Omni-30B-A3B-Thinking"),
    "qwen3_tts": (
        "Qwen/Qwen3-TTS-12Hz-0.6B-Base",
        "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice",
        "Qwen/Qwen3-TTS-12Hz-1.7B-Base",
        "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice",
        "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign",
    ),
    "step_audio_2": ("stepfun-ai/Step-Audio-2-mini",),
    "voxcpm2": ("openbmb/VoxCPM2",),
    "voxtral_tts": ("mistralai/Voxtral-4B-TTS-2603",),
    "wan2_2_ti2v": ("Wan-AI/Wan2.2-TI2V-5B-Diffusers",),
    DIFFUSION_PROFILE: (
        *_VIDEO_MODELS,
        "baidu/ERNIE-Image",
        "baidu/ERNIE-Image-Turbo",
        "black-forest-labs/FLUX.1-dev",
        "black-forest-labs/FLUX.1-Kontext-dev",
        "black-forest-labs/FLUX.1-schnell",
        "black-forest-labs/FLUX.2-dev",
        "black-forest-labs/FLUX.2-klein-4B",
        "black-forest-labs/FLUX.2-klein-9B",
        "Boogu/Boogu-Image-0.1-Base",
        "Boogu/Boogu-Image-0.1-Edit",
        "Boogu/Boogu-Image-0.1-Edit-Turbo",
        "Boogu/Boogu-Image-0.1-Turbo",
        "circlestone-labs/Anima",
        "HiDream-ai/HiDream-I1-Full",
        "HiDream-ai/HiDream-O1-Image",
        "InternRobotics/InternVLA-A1-3B",
        "krea/Krea-2-Raw",
        "krea/Krea-2-Turbo",
        "meituan-longcat/LongCat-Image",
        "meituan-longcat/LongCat-Image-Edit",
        "OmniGen2/OmniGen2",
        "OvisAI/Ovis-Image",
        "Qwen/Qwen-Image",
        "Qwen/Qwen-Image-2512",
        "Qwen/Qwen-Image-Edit",
        "Qwen/Qwen-Image-Edit-2509",
        "Qwen/Qwen-Image-Edit-2511",
        "Qwen/Qwen-Image-Layered",
        "SenseNova/SenseNova-U1-8B-MoT",
        "sensenova/SenseNova-U1.5-8B-MoT",
        "stabilityai/stable-audio-open-1.0",
        "stabilityai/stable-diffusion-3.5-large",
        "stabilityai/stable-diffusion-3.5-medium",
        "stabilityai/stable-diffusion-xl-base-1.0",
        "stepfun-ai/NextStep-1.1",
        "Tongyi-MAI/Z-Image-Turbo",
    ),
}

# Pipelines whose stages do not start without a variable, and what it must name.
REQUIRED_VARIABLES: Final = {
    "mimo_audio": ("MIMO_AUDIO_TOKENIZER_PATH", "a directory that holds XiaomiMiMo/MiMo-Audio-Tokenizer"),
}

# Hub ids that the engine cannot load as they are on the hub, and what to do.
_ASSEMBLE_AUK: Final = (
    "Assemble it with the engine's tools/prepare_auk_checkpoint.py, and give that folder with `profile: auk`"
)
UNPREPARED_MODELS: Final = {
    "tencent/auk": _ASSEMBLE_AUK,
    "tencent/auk-flash": _ASSEMBLE_AUK,
    "circlestone-labs/anima": (
        "Give the path of its checkpoint file, with `profile: diffusion` and model_class_name: AnimaPipeline"
    ),
}

# By pipeline: what its code imports, and neither the engine's image nor ours has.
MISSING_PACKAGES: Final = {
    "cosmos3_policy": "cosmos_framework",
    "minicpmo_4_5": "hyperpyyaml and step-audio2",
    "step_audio_2": "hyperpyyaml and step-audio2",
    "voxcpm2": "voxcpm and librosa",
}
# These open some weight files themselves, so the engine cannot stream them from a bucket.
FAMILIES_THAT_OPEN_FILES: Final = frozenset(
    (
        *("audex", "audio8_tts", "aura_omni", "cosyvoice3", "covo_audio", "fish_speech", "glm_tts"),
        *(
            "higgs_audio_v2",
            "higgs_audio_v3",
            "indextts2",
            "joyai_vl_interaction",
            "ming_tts",
            "minicpmo_4_5",
        ),
        *("moss_tts", "moss_tts_nano", "qwen2_5_omni", "qwen3_tts", "voxcpm2", "voxtral_tts"),
    )
)

# Hub id -> profile, for the default engine version.
KNOWN_MODELS: Final = {model: profile for profile, models in _MODELS_BY_PROFILE.items() for model in models}
_KANDINSKY: Final = "kandinskylab/Kandinsky-6.0-Pro-5s-Diffusers"
# What each later version adds to them. None is for a model that it no longer has.
_CHANGES: Final[dict[EngineVersion, dict[str, str | None]]] = {
    EngineVersion.V0_32: {
        "HiDream-ai/HiDream-I1-Full": None,
        "lerobot/pi05_base": None,
        _KANDINSKY: DIFFUSION_PROFILE,
        "m-a-p/YuE2-3B": "yue2",
        "vibevoice/VibeVoice-1.5B-hf": "vibevoice",
    }
}
_MODELS: Final = {
    version: {
        model: profile for model, profile in (KNOWN_MODELS | _CHANGES.get(version, {})).items() if profile
    }
    for version in EngineVersion
}
_OF_ANY_VERSION: Final = {model: profile for models in _MODELS.values() for model, profile in models.items()}
# The hub ignores case in ids.
_BY_FOLDED_ID: Final = {model.casefold(): model for model in _OF_ANY_VERSION}
_BY_NAME: Final = {model.casefold().rpartition("/")[2]: model for model in _OF_ANY_VERSION}
_LEAST_WORD: Final = 4
_ALIKE: Final = 0.8


def models_in_use() -> Mapping[str, str]:
    """The profile of each model that the engine version in use has."""
    return _MODELS[engine_in_use()]


def profile_for(model: str) -> str | None:
    return models_in_use().get(_BY_FOLDED_ID.get(hub_id(model).casefold(), ""))


def versions_with(model: str) -> list[EngineVersion]:
    known = _BY_FOLDED_ID.get(hub_id(model).casefold())
    return [version for version, models in _MODELS.items() if known in models]


def likely_model(model: str) -> str | None:
    """The known model whose whole name is in a path or in a fine-tune's id."""
    text = model.casefold()
    exact = [_BY_NAME[part] for part in re.split("/|--", text) if part in _BY_NAME]
    within = [name for name in _BY_NAME if name in text and _is_whole(name, text)]
    return exact[-1] if exact else _BY_NAME[max(within, key=len)] if within else None


def likely_profile(model: str) -> str | None:
    """The profile of the known model whose name a path or a fine-tune's id contains."""
    return models_in_use().get(likely_model(model) or "")


def misspelt_model(model: str) -> str | None:
    """The known id that differs by a slip in one long word. Any other difference may be another model."""
    words = _words(model)
    for known in models_in_use():
        if len(words) == len(own := _words(known)):
            changed = [(one, other) for one, other in zip(words, own, strict=True) if one != other]
            if len(changed) <= 1 and all(_is_a_slip(*pair) for pair in changed):
                return known
    return None


def makes_video(model: str) -> bool:
    return likely_model(hub_id(model)) in (*_VIDEO_MODELS, _KANDINSKY)


def _words(model: str) -> list[str]:
    return re.findall(r"[a-z0-9.]+", model.casefold())


def _is_a_slip(word: str, meant: str) -> bool:
    is_long = (word + meant).isalpha() and len(meant) >= _LEAST_WORD
    return is_long and not word.startswith(meant) and SequenceMatcher(None, word, meant).ratio() >= _ALIKE


def _is_whole(name: str, text: str) -> bool:
    """Whether `text` has the whole name with no version after it, and no other profile's name extends it."""
    profile = _OF_ANY_VERSION[_BY_NAME[name]]
    has_kin = any(
        other.startswith(name) and _OF_ANY_VERSION[one] != profile for other, one in _BY_NAME.items()
    )
    found = re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9]|[-_.]v?\d)", text)
    return bool(found) and not has_kin and len(_words(name)) > 1
