import sys
from pathlib import Path

import torch

from e2e.engine.models import GLM_IMAGE, QWEN3_OMNI, QWEN3_TTS
from e2e.tiny_models import glm_image, qwen3_omni, qwen3_tts

GENERATORS = {QWEN3_TTS: qwen3_tts, QWEN3_OMNI: qwen3_omni, GLM_IMAGE: glm_image}

for name, generator in GENERATORS.items():
    torch.manual_seed(0)
    generator.write(Path(sys.argv[1]) / name)
