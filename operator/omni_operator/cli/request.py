"""`kubectl omni request`."""

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from omni_operator.api.base import Manifest
from omni_operator.catalog.outputs import likely_output
from omni_operator.cli.access import STANDARD_STREAM, Door, api_key, port_forward, serving_head
from omni_operator.cli.errors import CommandError
from omni_operator.cli.inference import Answer, Api, Part, request_body
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import Pipeline
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import note, printable, table
from omni_worker.contract.plan import API_PORT


@dataclass(frozen=True, kw_only=True)
class RequestCommand:
    kubectl: Kubectl
    pipeline: Pipeline
    prompt: str | None
    kind: str | None
    settings: Sequence[str]
    stream: bool
    save: Path | None
    instance: str | None
    api_key_file: Path | None
    timeout: int
    output: str | None

    def run(self) -> None:
        if self.save == STANDARD_STREAM and self.output:
            raise CommandError("--save - and --output both need standard output. Leave one out.")
        if self.save and not self.save.parent.is_dir():
            raise CommandError(f"cannot save to {self.save}: {self.save.parent} is not a directory.")
        kind = self.kind or likely_kind(self.pipeline)
        body = request_body(kind, self.prompt, stream=self.stream, settings=parse_settings(self.settings))
        door, key = self._door(), api_key(self.kubectl, self.pipeline, self.api_key_file)
        if door.router and self.pipeline.status.asleep_since:
            note(f"{self.pipeline.name} is asleep. The request wakes it, and waits for it to start.")
        with port_forward(self.kubectl, door) as port:
            answer = Api(port=port, key=key, timeout=self.timeout).ask(kind, body)
        paths = [self._store(part, index) for index, part in enumerate(answer.parts)]
        if self.output:
            show_data(_figures(answer, door, paths), self.output)
        else:
            click.echo("\n".join(_summary(answer, door, paths)), err=self.save == STANDARD_STREAM)

    def _door(self) -> Door:
        status = self.pipeline.status
        if status.router and status.url and self.instance is None:
            # kubectl finds a router pod, and the port that stands for the pipeline there.
            return Door(f"service/{status.service}", int(status.url.rpartition(":")[2]), router=status.router)
        head = serving_head(self.kubectl, self.pipeline, self.instance)
        return Door(f"pod/{head.name}", API_PORT, instance=head.instance)

    def _store(self, part: Part, index: int) -> Path:
        """Only the file that the user named is ever overwritten."""
        if self.save and index == 0:
            if self.save == STANDARD_STREAM:
                click.echo(part.content, nl=False)
            else:
                self.save.write_bytes(part.content)
            return self.save
        stem = self.save.with_suffix("") if self.save and self.save != STANDARD_STREAM else self.pipeline.name
        names = (Path(f"{stem}{f'-{n}' if n > 1 else ''}.{part.suffix}") for n in itertools.count(1))
        path = next(name for name in names if not os.path.lexists(name))
        path.write_bytes(part.content)
        return path


def likely_kind(pipeline: Pipeline) -> str:
    stages = [(stage.name, stage.kind) for stage in pipeline.status.stages]
    return likely_output(str(pipeline.spec.get("model", "")), stages)


def parse_settings(settings: Sequence[str]) -> Manifest:
    parsed: Manifest = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not (key and equals):
            raise CommandError(f'--set "{setting}" is not KEY=VALUE.')
        try:
            parsed[key] = json.loads(value)
        except ValueError:
            parsed[key] = value
    return parsed


def _figures(answer: Answer, door: Door, paths: Sequence[Path]) -> Manifest:
    return {
        "path": answer.path,
        "instance": door.instance,
        "router": door.router,
        "files": list(map(str, paths)),
        "firstSeconds": answer.first_seconds,
        "totalSeconds": answer.total_seconds,
        "audioSeconds": answer.audio_seconds,
        "tokens": answer.tokens,
    }


def _summary(answer: Answer, door: Door, paths: Sequence[Path]) -> list[str]:
    where = f"through the router {door.router}" if door.router else f"on instance {door.instance}"
    rows = [["Request:", f"{answer.path} {where}"]]
    if answer.first_seconds is not None:
        first = "First token:" if answer.parts[0].suffix == "txt" else "First audio:"
        rows.append([first, f"{answer.first_seconds:.3f} s"])
    rows.append(["Total:", f"{answer.total_seconds:.3f} s"])
    if answer.tokens:
        rows.append(["Tokens:", f"{answer.tokens} ({answer.tokens / answer.total_seconds:.1f} per second)"])
    if audio := answer.audio_seconds:
        rows.append(["Audio:", f"{audio:.2f} s (real-time factor {answer.total_seconds / audio:.2f})"])
    saved = [(path, part) for path, part in zip(paths, answer.parts, strict=True) if path != STANDARD_STREAM]
    rows += (["Saved:", f"{path} ({len(part.content):,} bytes)"] for path, part in saved)
    texts = [printable(part.content.decode()) + "\n" for _, part in saved if part.suffix == "txt"]
    return [*texts, *table(rows)]
