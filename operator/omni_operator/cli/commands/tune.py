"""The flags of `kubectl omni tune`."""

import math
import re
from pathlib import Path
from typing import Final

import click

from omni_operator.cli.commands import options
from omni_operator.cli.kubectl import Kubectl

_UNITS: Final = {"ms": 0.001, "s": 1, "m": 60}
# Each stream is a thread and a connection through kubectl.
_MOST_STREAMS: Final = 1024


def _duration(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+) ?(ms|s|m)", text.strip())
    if not found or not float(found[1]):
        raise ValueError(f'"{text}" is not a time above 0 with its unit, such as 500ms or 2s.')
    return float(found[1]) * _UNITS[found[2]]


def _factor(text: str) -> float:
    if not (re.fullmatch(r"[\d.]+", text) and 0 < float(text) < math.inf):
        raise ValueError(f'"{text}" is not a number above 0, such as 0.8.')
    return float(text)


@options.command()
@options.pipeline_name()
@click.option(
    "--first-audio", type=_duration, metavar="TIME", help="The longest wait for audio. Default: 500ms."
)
@click.option(
    "--rtf",
    type=_factor,
    metavar="FACTOR",
    help="The most time for an answer, over its audio's. Default: 0.8.",
)
@click.option(
    "--latency", type=_duration, metavar="TIME", help="The most time for a whole answer, as for images."
)
@click.option(
    "--prompts",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with a prompt on each line, like your callers'. Default: one short sentence.",
)
@options.what_to_ask()
@click.option(
    "--level-time", type=_duration, metavar="TIME", default="30s", help="The least time for a level."
)
@click.option(
    "--level-requests",
    type=click.IntRange(1),
    metavar="N",
    default=50,
    help="The least requests for a level.",
)
@click.option(
    "--max-streams",
    type=click.IntRange(1, _MOST_STREAMS),
    metavar="N",
    default=512,
    help="The highest level.",
)
@click.option("--allow-traffic", is_flag=True, help="Load the instance even if it has other callers.")
@options.whom_to_ask()
@options.output("json", "yaml")
@click.pass_obj
def tune(
    kubectl: Kubectl,
    name: str,
    first_audio: float | None,
    rtf: float | None,
    latency: float | None,
    prompts: Path | None,
    kind: str | None,
    settings: tuple[str, ...],
    level_time: float,
    level_requests: int,
    max_streams: int,
    allow_traffic: bool,
    instance: str | None,
    api_key_file: Path | None,
    timeout: int,
    output: str | None,
) -> None:
    """Measure how many streams one instance holds, and print a patch.

    It raises the load, level by level, until 5% of the answers miss a target. That takes some minutes. It
    changes nothing.

    \b
      kubectl omni tune qwen3-tts --first-audio 300ms --set voice=vivian --prompts sentences.txt
      kubectl omni tune qwen-image --latency 20s --level-requests 10
    """
    from omni_operator.cli.pipelines import get_pipeline
    from omni_operator.cli.tune.command import TuneCommand
    from omni_operator.cli.tune.driver import Effort
    from omni_operator.cli.tune.search import Figures

    TuneCommand(
        kubectl=kubectl,
        pipeline=get_pipeline(kubectl, name),
        targets=Figures(first_audio_seconds=first_audio, real_time_factor=rtf, latency_seconds=latency),
        kind=kind,
        prompts=prompts,
        settings=settings,
        effort=Effort(level_time, level_requests),
        most_streams=max_streams,
        instance=instance,
        allow_traffic=allow_traffic,
        api_key_file=api_key_file,
        timeout=timeout,
        output=output,
    ).run()
