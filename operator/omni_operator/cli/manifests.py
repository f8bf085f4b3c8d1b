"""Finding the OmniPipelines in what `-f` names, as kubectl would."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from omni_operator.api.base import GROUP, Manifest
from omni_operator.api.documents import MAX_FILE_BYTES, load_documents
from omni_operator.api.parse import PIPELINE_KIND, ROUTER_KIND, parse_pipeline, parse_router
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.cli.errors import CommandError
from omni_operator.cli.terminal import warn
from omni_operator.plan.router import checked_spec
from omni_operator.render.preview import preview
from omni_operator.render.settings import Installation
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve

_SUFFIXES: Final = (".yaml", ".yml", ".json")
_STDIN: Final = "-"


@dataclass(frozen=True)
class Source:
    """A pipeline that the operator would accept."""

    manifest: Manifest
    resolved: ResolvedPipeline

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def namespace(self) -> str | None:
        return self.manifest["metadata"].get("namespace") or None


def source_of(manifest: Manifest) -> Source:
    try:
        return _check(manifest, None)
    except InvalidSpecError as error:
        raise CommandError(refusal(f"{manifest['metadata']['name']} is not valid", error)) from None


class Loaded(NamedTuple):
    pipelines: list[Source]
    # By name.
    routers: list[str]


def load_pipelines(filenames: Sequence[str], *, recursive: bool, namespace: str | None) -> list[Source]:
    return load(filenames, recursive=recursive, namespace=namespace).pipelines


def load(filenames: Sequence[str], *, recursive: bool, namespace: str | None) -> Loaded:
    """Raises one error that holds every file's problems, routers' too. Warnings go to standard error."""
    sources: list[Source] = []
    refusals: list[str] = []
    routers: list[str] = []
    for filename in (found for given in dict.fromkeys(filenames) for found in _expand(given, recursive)):
        origin = "standard input" if filename == _STDIN else filename
        try:
            documents = load_documents(_read(filename))
        except InvalidSpecError as error:
            refusals.append(refusal(f"{origin} cannot be read", error))
            continue
        for document in filter(_is_meant_for_us, documents):
            try:
                if _is_router(document):
                    parse_router(document)
                    checked_spec(document.get("spec") or {})
                    routers.append(document["metadata"]["name"])
                else:
                    sources.append(_check(document, namespace))
            except InvalidSpecError as error:
                refusals.append(refusal(f"{origin}: {_title(document)} is not valid", error))
    _warn_about(sources)
    if refusals:
        raise CommandError("\n".join(refusals))
    if not sources and not routers:
        raise CommandError(f"no {PIPELINE_KIND} in {', '.join(filenames)}. `kubectl omni init` writes one.")
    return Loaded(sources, routers)


def refusal(title: str, error: InvalidSpecError) -> str:
    return "\n  ".join([f"{title}:", *map(str, error.problems)])


def _check(manifest: Manifest, namespace: str | None) -> Source:
    resolved = resolve(parse_pipeline(manifest))
    if namespace:
        own = manifest["metadata"].get("namespace")
        if own and own != namespace:
            cause = f"is {own}, but --namespace is {namespace}"
            raise InvalidSpecError([Problem("metadata.namespace", cause, "Leave one of them out")])
        manifest = {**manifest, "metadata": {**manifest["metadata"], "namespace": namespace}}
    # Some mistakes, in pod templates above all, show only once there are pods.
    preview(manifest, Installation())
    return Source(manifest, resolved)


def _warn_about(sources: Sequence[Source]) -> None:
    seen = set()
    for source in sources:
        if (source.namespace, source.name) in seen:
            warn(f"{source.name} is defined twice. Applied together, the later one wins.")
        seen.add((source.namespace, source.name))
        for warning in source.resolved.warnings:
            warn(f"{source.name}: {warning}")


def _is_meant_for_us(document: Manifest) -> bool:
    """Whether the document is meant as a pipeline, even with a mistake in `apiVersion` or `kind`."""
    kind, version = document.get("kind"), document.get("apiVersion")
    if kind == "OmniStage":
        return False
    if str(kind).lower() == PIPELINE_KIND.lower() or str(version).startswith(GROUP):
        return True
    spec = document.get("spec")
    return not (kind and version) and isinstance(spec, dict) and "model" in spec


def _title(document: Manifest) -> str:
    metadata = document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    kind = ROUTER_KIND if _is_router(document) else PIPELINE_KIND
    return f"{kind} {name}" if name else f"an {kind}"


def _is_router(document: Manifest) -> bool:
    return str(document.get("kind")).lower() == ROUTER_KIND.lower()


def _expand(filename: str, recursive: bool) -> Iterator[str]:
    if filename.startswith(("http://", "https://")):
        raise CommandError(f"cannot read the URL {filename}. Fetch it, and pipe it to `-f -`.")
    path = Path(filename)
    if filename != _STDIN and path.is_dir():
        found = path.rglob("*") if recursive else path.iterdir()
        yield from (str(file) for file in sorted(found) if file.suffix in _SUFFIXES and file.is_file())
    else:
        yield filename


def _read(filename: str) -> bytes:
    """Reads one byte past the limit, for the loader to refuse."""
    if filename == _STDIN:
        return sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    try:
        with Path(filename).open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read {filename}: {error.strerror}.") from None
