"""Run it with the engine's Python. The last line is JSON."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from e2e.engine.models import QWEN3_TTS
from e2e.gpu import sandbox
from e2e.gpu.run import TINY_MODELS, Run
from e2e.gpu.specs import REAL_SIZE_TTS
from e2e.paths import LOGS


@click.command()
@click.option("--model", default="", help="A Qwen3-TTS CustomVoice checkpoint: a folder or a hub id.")
@click.option("--without", multiple=True, type=click.Choice(TINY_MODELS), help="Leave this model out.")
@click.option("--rehearse", is_flag=True, help="Use the CPU and a tiny Qwen3-TTS, and judge no speed.")
@click.option("--logs", type=click.Path(path_type=Path), default=LOGS / "gpu", show_default=True)
@sandbox.sandboxed_option
def main(model: str, without: Sequence[str], rehearse: bool, logs: Path, is_sandboxed: bool) -> None:
    if not is_sandboxed:
        sandbox.run_again_sandboxed("e2e.gpu", f"--model={_folder(model)}", on_cpu=rehearse)
    # The tiny Qwen3-TTS is there to test MPS, which a CPU does not have.
    left_out = [*without, QWEN3_TTS] if rehearse else without
    tiny = [name for name in TINY_MODELS if name not in left_out]
    speech = QWEN3_TTS if rehearse else REAL_SIZE_TTS
    with sandbox.workplace([*tiny, *([] if model else [speech])], logs) as directory:
        test, models = Run(directory=directory, logs=logs, on_cpu=rehearse), directory / "models"
        test.say("the CPU" if rehearse else sandbox.gpu_in_words())
        figures = test.all(Path(model or models / speech), {n: models / n for n in tiny}, is_random=not model)
    print(json.dumps(figures))
    sys.exit(1 if test.problems else 0)


def _folder(model: str) -> str:
    """A hub model is fetched now, as the sandbox has no network."""
    if not model or Path(model).is_dir():
        return model and str(Path(model).resolve())
    from huggingface_hub import snapshot_download

    return str(snapshot_download(model))


main()
