"""`kubectl omni models`. Each row comes from resolving the model, so it is what the operator would do."""

from dataclasses import dataclass
from typing import Final

from omni_operator.api.base import Manifest
from omni_operator.api.problems import InvalidSpecError
from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog.known_models import KNOWN_MODELS, models_in_use
from omni_operator.catalog.load import load_catalog, using_engine
from omni_operator.catalog.sizes import Figure, size_of
from omni_operator.cli.errors import CommandError
from omni_operator.cli.layout import describe_layout, instance_gpus
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import show, table
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion
from omni_worker.contract.report import size_in_words

_UNKNOWN: Final = "unknown"


@dataclass(frozen=True)
class _Entry:
    model: str | None
    profile: str
    # None where the profile alone is not a whole spec.
    resolved: ResolvedPipeline | None

    def row(self) -> list[str]:
        if not self.resolved:
            return [
                self.model or "-",
                "-",
                self.profile,
                "(needs more than the profile; `init` says what)",
                "-",
                "-",
            ]
        gpus = str(instance_gpus(self.resolved))
        size, stages = size_of(self.model or ""), [stage.name for stage in self.resolved.stages]
        weights = ", ".join(_in_words(size.gpu.get(stage)) for stage in stages) if size.gpu else _UNKNOWN
        layout = describe_layout(self.resolved)
        return [self.model or "-", gpus, self.profile, layout, _in_words(size.download), weights]

    def to_manifest(self) -> Manifest:
        groups = [
            {"stages": [stage.name for stage in group.stages], "gpus": group.gpus, "replicas": group.replicas}
            for group in (self.resolved.groups if self.resolved else ())
        ]
        gpus = instance_gpus(self.resolved) if self.resolved else None
        size, stages = size_of(self.model or ""), self.resolved.stages if self.resolved else ()
        sizes = {
            "download": _as_data(size.download),
            "gpuMemory": {stage.name: _as_data(size.gpu.get(stage.name)) for stage in stages},
            "hostMemory": {stage.name: _as_data(size.host.get(stage.name)) for stage in stages},
        }
        return {"model": self.model, "profile": self.profile, "gpus": gpus, "groups": groups} | sizes


def _in_words(figure: Figure | None) -> str:
    return f"{'over ' * figure.at_least}{size_in_words(figure.bytes)}" if figure else _UNKNOWN


def _as_data(figure: Figure | None) -> Manifest | str:
    return (
        {"bytes": figure.bytes, "atLeast": figure.at_least, "source": figure.source} if figure else _UNKNOWN
    )


def known_models() -> list[str]:
    return sorted(KNOWN_MODELS, key=str.casefold)


def known_profiles() -> list[str]:
    return sorted({name for version in EngineVersion for name in load_catalog(version).profiles})


def show_models(search: str, output: str | None, version: EngineVersion = DEFAULT_ENGINE) -> None:
    entries = [_entry(model, profile, version) for model, profile in _matches(search, bool(output), version)]
    if not entries:
        other = next((other for other in EngineVersion if _matches(search, True, other)), None)
        cure = (
            f"The engine {other} has one: pass --engine-version {other}"
            if other
            else "`-o wide` lists them all"
        )
        raise CommandError(f'no model or profile has "{search}" in its name. {cure}.')
    if output in ("json", "yaml"):
        show_data({"items": [entry.to_manifest() for entry in entries]}, output)
    else:
        header = ["MODEL", "GPUS", "PROFILE", "GPUS BY STAGE", "DOWNLOAD", "WEIGHTS BY STAGE"]
        show(table([header, *(entry.row() for entry in entries)]))


def _matches(search: str, with_profiles: bool, version: EngineVersion) -> list[tuple[str | None, str]]:
    with using_engine(version):
        known, files = models_in_use(), load_catalog().files
    pairs: list[tuple[str | None, str]] = [(model, known[model]) for model in sorted(known, key=str.casefold)]
    if with_profiles or search:
        pairs += ((None, name) for name in files if name not in known.values())
    return [(model, name) for model, name in pairs if search.casefold() in f"{model or ''} {name}".casefold()]


def _entry(model: str | None, profile: str, version: EngineVersion) -> _Entry:
    spec = PipelineSpec(model=model or "any/model", profile=profile, engine_version=version)
    try:
        return _Entry(model, profile, resolve(spec))
    except InvalidSpecError:
        return _Entry(model, profile, None)
