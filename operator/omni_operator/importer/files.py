"""The way in: tells which kind of file it is, and imports it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from omni_operator.api.documents import decode_text, load_documents
from omni_operator.api.parse import PIPELINE_KIND
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.catalog.load import other_engines, using_engine
from omni_operator.importer.commands import launches_in_script
from omni_operator.importer.compose import launches_in_compose
from omni_operator.importer.convert import Imported, import_deploy_file
from omni_operator.importer.gaps import RESERVED
from omni_operator.importer.launch import Launch
from omni_operator.importer.setups import import_launches
from omni_operator.importer.source import read_bytes, refuse
from omni_operator.importer.workloads import launches_in_objects
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion

_PREAMBLE: Final = re.compile(r"(?:\s|#.*|```.*)*+")
_YAML_START: Final = re.compile(r"""---|%YAML|-\s|\{\s*["'}\w{]|["']?[\w.-]+["']?\s*:(\s|$)""")


def import_file(
    path: Path,
    *,
    model: str | None = None,
    profile: str | None = None,
    name: str | None = None,
    folder: Path | None = None,
    engine_version: EngineVersion = DEFAULT_ENGINE,
) -> Imported:
    """Raises InvalidSpecError, naming the place in the file.

    The files that a command names are looked for in `folder`, or else beside `path`.
    """
    convert = partial(_import, path, model, profile, name, folder)
    with using_engine(engine_version):
        try:
            return convert()
        except InvalidSpecError as error:
            problems, others = list(error.problems), other_engines()
    for other in others if "--engine-version" not in str(problems) else ():
        with using_engine(other), suppress(InvalidSpecError):
            convert()
            cause = f"is {engine_version}, and the file is one for {other}"
            problems.append(Problem("--engine-version", cause, f"Pass --engine-version {other}"))
            break
    raise InvalidSpecError(problems)


def _import(
    path: Path, model: str | None, profile: str | None, name: str | None, folder: Path | None
) -> Imported:
    notes: list[str] = []
    try:
        launches = _launches(path, notes)
    except RecursionError:
        refuse(
            "file", "nests too deeply, or has a function that calls itself", "Give only the server's command"
        )
    if launches is None:
        if model is None:
            refuse("--model", "is missing, and a deploy file names no model", "Pass a hub id, or a path")
        return import_deploy_file(path, model=model, profile=profile, name=name)
    if not launches:
        cure = "Give the command, or the script that holds it. An image's own command is not in a manifest"
        refuse("file", "has no `vllm serve` command that would run, and is not a deploy file", cure)
    return import_launches(
        launches, folder or path.parent, model=model, profile=profile, name=name, notes=notes
    )


def _launches(path: Path, notes: list[str]) -> list[Launch] | None:
    """None for a deploy file."""
    data = read_bytes(path)
    text = decode_text(data)
    if found := re.search(f"[\0{RESERVED}]", text):
        line = text.count("\n", 0, found.start()) + 1
        refuse(f"line {line}", "has a character that is not text", "Remove it, and save the file as UTF-8")
    if not _YAML_START.match(_PREAMBLE.sub("", text, count=1)):
        return list(launches_in_script(text, notes))
    documents = load_documents(data, for_kubectl=False)
    launches: Iterable[Launch]
    if any(document.get("kind") == PIPELINE_KIND for document in documents):
        refuse("kind", f"is {PIPELINE_KIND} already", "Check it with `kubectl omni validate -f`")
    if any("apiVersion" in document or "kind" in document for document in documents):
        launches = launches_in_objects(documents, notes)
    elif len(documents) == 1 and "services" in documents[0]:
        launches = launches_in_compose(documents[0], notes)
    else:
        return None
    return list(launches)
