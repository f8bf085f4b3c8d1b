"""Qwen3-Omni: thinker, talker, code2wav. Each stage's `max_tokens` sets the length of its output."""

import torch
import transformers

from e2e.tiny_models.parts import CODEC_TOKENS, CODES, ONE_LAYER, TALKER_VOCABULARY, WIDTH, byte_vocabulary

# The engine hard-codes these ids, so the vocabulary keeps its real size.
_VOCABULARY = 151680
_ROLES = {"user": 872, "system": 8948, "assistant": 77091}
_CONTROL = {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}
_MEDIA = {
    "vision_bos_token": ("<|vision_start|>", 151652),
    "vision_eos_token": ("<|vision_end|>", 151653),
    "image_token": ("<|image_pad|>", 151655),
    "video_token": ("<|video_pad|>", 151656),
    "audio_bos_token": ("<|audio_start|>", 151669),
    "audio_eos_token": ("<|audio_end|>", 151670),
    "audio_token": ("<|audio_pad|>", 151675),
}
_SPECIAL = _CONTROL | dict(_MEDIA.values())
_CODE_GROUPS = 16
_CHAT_TEMPLATE = """\
{%- for message in messages -%}
  {{ '<|im_start|>' + message.role + '\\n' }}
  {%- if message.content is string -%}{{ message.content }}{%- else -%}
    {%- for part in message.content -%}
      {%- if part.type == 'text' -%}{{ part.text }}
      {%- elif 'audio' in part.type -%}<|audio_start|><|audio_pad|><|audio_end|>
      {%- else -%}<|vision_start|><|image_pad|><|vision_end|>{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""


def write(directory):
    _processor().save_pretrained(directory)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(_config()).requires_grad_(False)
    # At the default scale the output is silence, whatever the input.
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.normal_(std=0.7 / inputs**0.5)
    # Greedy decoding never picks a zero row, so neither text nor speech ends by itself.
    model.thinker.lm_head.weight[min(_SPECIAL.values()) :] = 0
    model.talker.codec_head.weight[CODES:] = 0
    # The code predictor samples without a seed. One huge logit, of either sign, makes it repeatable.
    for head in model.talker.code_predictor.lm_head:
        decisive = head.weight[0] * 1e8
        head.weight.zero_()
        head.weight[:2] = torch.stack([decisive, -decisive])
    model.bfloat16().save_pretrained(directory)


def _processor():
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=byte_vocabulary(_VOCABULARY, _ROLES | _SPECIAL),
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens={name: token for name, (token, _) in _MEDIA.items()},
    )
    tokenizer.add_tokens(list(_SPECIAL), special_tokens=True)
    tokenizer.add_tokens(list(_ROLES))
    pictures = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 64**2}}
    return transformers.Qwen3OmniMoeProcessor(
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        image_processor=transformers.Qwen2VLImageProcessor(**pictures),
        video_processor=transformers.Qwen2VLVideoProcessor(**pictures),
    )


def _config():
    dense = ONE_LAYER | {"head_dim": 32}
    rope = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [6, 5, 5],
        "interleaved": True,
        "mrope_interleaved": True,
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

    def sparse(**settings):
        return dense | experts | {"rope_parameters": dict(rope)} | settings

    media = {
        "audio_token_id": _SPECIAL["<|audio_pad|>"],
        "audio_start_token_id": _SPECIAL["<|audio_start|>"],
        "audio_end_token_id": _SPECIAL["<|audio_end|>"],
        "vision_start_token_id": _SPECIAL["<|vision_start|>"],
        "vision_end_token_id": _SPECIAL["<|vision_end|>"],
        "position_id_per_seconds": 13,
        "seconds_per_chunk": 2,
    }
    hearing = {
        "d_model": WIDTH,
        "output_dim": WIDTH,
        "encoder_ffn_dim": WIDTH,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "downsample_hidden_size": 8,
    }
    sight = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "out_hidden_size": WIDTH,
        "depth": 1,
        "num_heads": 2,
        "image_size": 64,
        "num_position_embeddings": 16,
        "apply_vit_abs_pos_embed": True,
        "deepstack_visual_indexes": [0],
    }
    return transformers.Qwen3OmniMoeConfig(
        thinker_config={
            **media,
            "text_config": sparse(vocab_size=_VOCABULARY, num_hidden_layers=2),
            "audio_config": hearing,
            "vision_config": sight,
        },
        talker_config={
            **media,
            **CODEC_TOKENS,
            "text_config": sparse(vocab_size=TALKER_VOCABULARY, shared_expert_intermediate_size=32),
            "code_predictor_config": dense | {"num_code_groups": _CODE_GROUPS},
            "num_code_groups": _CODE_GROUPS,
            "thinker_hidden_size": WIDTH,
            "accept_hidden_layer": 1,
            "spatial_merge_size": 2,
            "speaker_id": {"chelsie": 2301, "ethan": 2302},
        },
        code2wav_config=ONE_LAYER | {"hidden_size": 32, "intermediate_size": 32, "decoder_dim": 32},
    )
