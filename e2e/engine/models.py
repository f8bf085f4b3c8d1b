"""Tiny checkpoints of real architectures, with seeded random weights. Their output is noise."""

import shutil

from e2e.cache import digest, ensure
from e2e.commands import Argument, run
from e2e.engine.install import CHOSEN, Engine
from e2e.engine.sandbox import engine_environment, sandboxed
from e2e.paths import MODELS, ROOT
from omni_worker.contract.engines import EngineVersion
from omni_worker.engine.inspection import FOLDER

QWEN3_TTS = "tiny-qwen3-tts"
QWEN3_OMNI = "tiny-qwen3-omni"
GLM_IMAGE = "tiny-glm-image"
_ARCHITECTURES = (
    "GlmImageForConditionalGeneration",
    "Qwen3OmniMoeForConditionalGeneration",
    "Qwen3TTSCode2Wav",
    "Qwen3TTSForConditionalGeneration",
    "Qwen3TTSTalkerForConditionalGeneration",
)


def ensure_models(engine: Engine = CHOSEN) -> None:
    """Makes the checkpoints, which serve every engine, and gets this engine ready to run them."""
    maker = Engine()
    maker.ensure()
    key = digest(maker.key, ROOT / "e2e" / "tiny_models")
    ensure(MODELS, key=key, description="Generating the tiny models", make=lambda: _generate(maker))
    engine.ensure()
    # As the worker's Dockerfile does, but only for the tiny models. Pods mount the environment read-only,
    # so this also writes the bytecode of nearly all that they import.
    ensure(
        engine.site_packages / FOLDER,
        key=digest(engine.key, *_ARCHITECTURES),
        description=f"Inspecting the tiny models with the engine {engine.version}",
        make=lambda: _run(engine, "omni_worker.engine.inspection", *_ARCHITECTURES),
    )


def ensure_every_engine() -> None:
    for version in EngineVersion:
        ensure_models(Engine(version))


def _generate(engine: Engine) -> None:
    # The directory itself stays, as a running cluster has it mounted.
    MODELS.mkdir(exist_ok=True)
    for old in MODELS.iterdir():
        shutil.rmtree(old)
    _run(engine, "e2e.tiny_models", MODELS)
    # Pods do not run as the owner, and safetensors writes private files.
    run("chmod", "-R", "a+rX", MODELS)


def _run(engine: Engine, module: str, *arguments: Argument) -> None:
    run(*sandboxed(engine.python, "-m", module, *arguments), env=engine_environment(engine), cwd=ROOT)
