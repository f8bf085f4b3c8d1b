"""GLM-Image: an autoregressive stage, then diffusion. A side of S pixels takes 256 + (S / 32)² tokens."""

import diffusers
import transformers

from e2e.tiny_models.parts import ONE_LAYER, WIDTH, byte_vocabulary, write_json

_VOCABULARY = 16512
_IMAGE_CODES = 16384
# These follow the image codes. The engine hard-codes the id of <eos>.
_SPECIAL = {
    token: _IMAGE_CODES + offset
    for offset, token in enumerate(["<bos>", "<eos>", "<|image|>", "<sop>", "<eop>", "<|endoftext|>"])
}
_LATENT_CHANNELS = 4
_TEXT_WIDTH = 32
# With four blocks the VAE scales by 8, and only then do the image codes fit the latents.
_VAE_BLOCKS = 4
_CHAT_TEMPLATE = """\
{%- for message in messages -%}
  {%- if message.content is string -%}{{ message.content }}{%- else -%}
    {%- for part in message.content -%}
      {{ part.text if part.type == 'text' else '<bos><|image|><eos>' }}
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}"""


def write(directory):
    index = {"_class_name": "GlmImagePipeline", "_diffusers_version": diffusers.__version__}
    components = {"processor": _processor(), "vision_language_encoder": _code_generator(), **_diffusion()}
    for name, component in components.items():
        component.save_pretrained(directory / name)
        library, *_ = type(component).__module__.split(".")
        index[name] = [library, type(component).__name__]
    write_json(directory / "model_index.json", index)


def _processor():
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=byte_vocabulary(_VOCABULARY, _SPECIAL),
        merges=[],
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens={
            "image_token": "<|image|>",
            "grid_bos_token": "<sop>",
            "grid_eos_token": "<eop>",
        },
    )
    pictures = transformers.GlmImageImageProcessor(patch_size=16, merge_size=1, temporal_patch_size=1)
    return transformers.GlmImageProcessor(pictures, tokenizer, chat_template=_CHAT_TEMPLATE)


def _code_generator():
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 3, 3],
    }
    config = transformers.GlmImageConfig(
        image_token_id=_SPECIAL["<|image|>"],
        vq_config={"embed_dim": 16, "latent_channels": WIDTH},
        vision_config={
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "depth": 1,
            "num_heads": 2,
            "image_size": 64,
        },
        text_config={
            **ONE_LAYER,
            "vocab_size": _VOCABULARY,
            "pad_token_id": _SPECIAL["<|endoftext|>"],
            "initializer_range": 0.1,
            "rope_parameters": rope,
        },
    )
    model = transformers.GlmImageForConditionalGeneration(config)
    # Greedy decoding never picks a zero row, which leaves the image codes.
    model.lm_head.weight.data[_IMAGE_CODES:] = 0
    return model.bfloat16()


def _diffusion():
    text = transformers.T5Config(
        vocab_size=384, d_model=_TEXT_WIDTH, d_kv=16, d_ff=32, num_layers=1, num_heads=2
    )
    return {
        "tokenizer": transformers.ByT5Tokenizer(),
        "text_encoder": transformers.T5EncoderModel(text),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, time_shift_type="linear"
        ),
        "transformer": diffusers.GlmImageTransformer2DModel(
            in_channels=_LATENT_CHANNELS,
            out_channels=_LATENT_CHANNELS,
            text_embed_dim=_TEXT_WIDTH,
            num_layers=1,
            num_attention_heads=2,
            attention_head_dim=16,
            time_embed_dim=16,
            condition_dim=8,
        ),
        "vae": diffusers.AutoencoderKL(
            latent_channels=_LATENT_CHANNELS,
            latents_mean=[0.0] * _LATENT_CHANNELS,
            latents_std=[1.0] * _LATENT_CHANNELS,
            block_out_channels=[8] * _VAE_BLOCKS,
            down_block_types=["DownEncoderBlock2D"] * _VAE_BLOCKS,
            up_block_types=["UpDecoderBlock2D"] * _VAE_BLOCKS,
            norm_num_groups=2,
            mid_block_add_attention=False,
        ),
    }
