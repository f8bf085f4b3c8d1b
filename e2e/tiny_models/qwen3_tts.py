"""Qwen3-TTS: talker, then code2wav. `max_new_tokens: N` gives N - 1 frames of 3840 bytes of PCM."""

from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer
from vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz import (
    configuration_qwen3_tts_tokenizer_v2 as codec_configuration,
)
from vllm_omni.model_executor.models.qwen3_tts.tokenizer_12hz import modeling_qwen3_tts_tokenizer_v2 as codec

from e2e.tiny_models.parts import (
    CODEC_TOKENS,
    CODES,
    ONE_LAYER,
    TALKER_VOCABULARY,
    byte_vocabulary,
    write_json,
)


@dataclass(frozen=True)
class Dimensions:
    code_groups: int
    text_vocabulary: int
    # Each holds keys of the checkpoint's config.
    talker: dict
    code_predictor: dict
    encoder: dict
    decoder: dict


def _transformer(width, inner, layers, heads, key_heads, head_width):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_width,
    }


TINY = Dimensions(
    code_groups=4,
    text_vocabulary=512,
    talker=ONE_LAYER | {"head_dim": 32},
    code_predictor=ONE_LAYER | {"head_dim": 32},
    encoder=_transformer(32, 32, 1, 2, 2, 16)
    | {"num_filters": 4, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    | {"upsample_groups": 32, "num_quantizers": 4},
    decoder=_transformer(32, 32, 1, 2, 2, 16) | {"latent_dim": 32, "codebook_dim": 32, "decoder_dim": 32},
)
# Those of Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice.
REAL = Dimensions(
    code_groups=16,
    text_vocabulary=151936,
    talker=_transformer(2048, 6144, 28, 16, 8, 128)
    | {"rope_theta": 1_000_000, "max_position_embeddings": 32768}
    | {"rope_scaling": {"interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}},
    code_predictor=_transformer(1024, 3072, 5, 16, 8, 128) | {"rope_theta": 1_000_000},
    encoder=_transformer(512, 2048, 8, 8, 8, 64)
    | {"num_filters": 64, "codebook_dim": 256, "vector_quantization_hidden_dimension": 256}
    | {"upsample_groups": 512, "num_quantizers": 32},
    decoder=_transformer(512, 1024, 8, 16, 16, 64)
    | {"latent_dim": 1024, "codebook_dim": 512, "decoder_dim": 1536},
)

_SPECIAL_TOKENS = {
    "im_start_token_id": "<|im_start|>",
    "im_end_token_id": "<|im_end|>",
    "tts_pad_token_id": "<pad>",
    "tts_bos_token_id": "<bos>",
    "tts_eos_token_id": "<eos>",
}


def write(directory, size=TINY):
    tokenizer = Qwen2Tokenizer(vocab=byte_vocabulary(), merges=[])
    tokenizer.add_tokens(list(_SPECIAL_TOKENS.values()), special_tokens=True)
    # The engine cuts the prompt by position, so each role must be one token.
    tokenizer.add_tokens(["assistant", "user"])
    tokenizer.save_pretrained(directory)
    token_ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _SPECIAL_TOKENS.items()}
    write_json(directory / "config.json", _config(size) | token_ids)
    save_file(_talker_weights(size), directory / "model.safetensors")
    _write_codec(directory / "speech_tokenizer", size)


def _config(size):
    groups, width = {"num_code_groups": size.code_groups}, size.talker["hidden_size"]
    return {
        "model_type": "qwen3_tts",
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "tts_model_type": "custom_voice",
        "tts_model_size": "1b7",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "speaker_encoder_config": {
            "enc_dim": width,
            "enc_channels": [16, 16, 16, 16, 48],
            "enc_attention_channels": 8,
            "enc_se_channels": 8,
        },
        "talker_config": {
            **size.talker,
            **groups,
            **CODEC_TOKENS,
            "codec_think_id": 2154,
            "codec_language_id": {"english": 2050},
            "vocab_size": TALKER_VOCABULARY,
            "text_vocab_size": size.text_vocabulary,
            "text_hidden_size": width,
            "position_id_per_seconds": 13,
            "spk_id": {"vivian": 3065},
            "spk_is_dialect": {"vivian": False},
            "code_predictor_config": size.code_predictor | groups | {"vocab_size": CODES},
        },
    }


def _stack_shapes(stack, config):
    width, inner, head = (config[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    layers = range(config["num_hidden_layers"])
    shapes = {f"{stack}.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()}
    return shapes | {f"{stack}.norm": (width,)}


def _talker_weights(size):
    width, predictor_width = size.talker["hidden_size"], size.code_predictor["hidden_size"]
    shapes = {
        "model.codec_embedding": (TALKER_VOCABULARY, width),
        "model.text_embedding": (size.text_vocabulary, width),
        "codec_head": (TALKER_VOCABULARY, width),
        **_stack_shapes("model", size.talker),
        **_stack_shapes("code_predictor.model", size.code_predictor),
    }
    for group in range(size.code_groups - 1):
        shapes[f"code_predictor.model.codec_embedding.{group}"] = (CODES, width)
        shapes[f"code_predictor.lm_head.{group}"] = (CODES, predictor_width)
    biased = dict.fromkeys(("text_projection.linear_fc1", "text_projection.linear_fc2"), (width, width))
    if predictor_width != width:
        biased["code_predictor.small_to_mtp_projection"] = (predictor_width, width)

    def random(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()

    weights = {
        f"{name}.weight": random(*shape) if len(shape) > 1 else torch.ones(shape).bfloat16()
        for name, shape in (shapes | biased).items()
    }
    weights |= {f"{name}.bias": random(rows) for name, (rows, _) in biased.items()}
    # Greedy decoding never picks a zero row, so speech neither pads nor ends by itself.
    weights["codec_head.weight"][[0, CODEC_TOKENS["codec_eos_token_id"]]] = 0
    return {f"talker.{name}": tensor for name, tensor in weights.items()}


def _write_codec(directory, size):
    upsampling = {"upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2]}
    settings = {
        "encoder_valid_num_quantizers": size.code_groups,
        "encoder_config": size.encoder,
        "decoder_config": size.decoder | upsampling | {"num_quantizers": size.code_groups},
    }
    write_json(directory / "config.json", settings | {"model_type": "qwen3_tts_tokenizer_12hz"})
    features = {
        "feature_extractor_type": "EncodecFeatureExtractor",
        "feature_size": 1,
        "sampling_rate": 24000,
    }
    write_json(directory / "preprocessor_config.json", features)

    config = codec_configuration.Qwen3TTSTokenizerV2Config(**settings)
    halves = torch.nn.ModuleDict(
        {
            "encoder": codec.Qwen3TTSTokenizerV2Encoder._from_config(config.encoder_config),
            "decoder": codec.Qwen3TTSTokenizerV2Decoder._from_config(config.decoder_config),
        }
    )
    # Codebooks start as zeros, with which every text would sound the same.
    for parameter in halves.decoder.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.7 / parameter[0].numel() ** 0.5)
    save_file(
        {name: value.clone() for name, value in halves.state_dict().items()}, directory / "model.safetensors"
    )
