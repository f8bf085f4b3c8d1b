"""Reads the words after `vllm serve`, and leaves out the flags that have no place in any pipeline."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Final

from omni_operator.api.documents import load_documents
from omni_operator.api.mistakes import nearest
from omni_operator.catalog.flags import Stated, flag_values, read_flags, spelling_of
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import Form
from omni_operator.importer.gaps import depends_on, gaps_in
from omni_operator.importer.launch import Launch
from omni_operator.importer.secrets import holds_secret
from omni_operator.importer.source import as_text, read_bytes, refuse
from omni_operator.importer.versions import version_hint
from omni_operator.resolve.engine_keys import ADDRESS_KEYS
from omni_operator.resolve.review import brief
from omni_operator.resolve.server_args import OWNED_FLAGS
from omni_worker.contract.plan import Settings

SECRET_FLAGS: Final = {"api_key": "apiKeySecretRef", "hf_token": "hubTokenSecretRef"}
# The operator owns these flags, and a pipeline says the same in another way.
_TRANSLATED: Final = frozenset(
    """async_chunk config deploy_config headless model num_gpus omni omni_dp_size_local revision
    served_model_name stage_id stage_overrides""".split()  # noqa: SIM905
)
# A gap in one of these may not matter.
_MAY_HAVE_GAPS: Final = frozenset({"config", "deploy_config", "model", *SECRET_FLAGS})
_OLDER_SPELLING: Final = re.compile(r"^--stage[-_]configs[-_]path(?==|$)")
_TYPOGRAPHY: Final = re.compile("^[\u2010-\u2015\u2212]|[\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True, kw_only=True)
class ServeLine:
    launch: Launch
    model: str | None
    flags: Sequence[Stated]
    # The machine, where a worker names it.
    address: str

    @property
    def values(self) -> Settings:
        return flag_values(self.flags)

    def place(self, name: str) -> str:
        older = filter(None, map(_OLDER_SPELLING.match, self.launch.words if name == "deploy_config" else ()))
        return f"{self.launch.place}: {next((found[0] for found in older), spelling_of(name))}"


def read_line(launch: Launch, folder: Path, notes: list[str]) -> ServeLine:
    words = [_OLDER_SPELLING.sub(spelling_of("deploy_config"), word) for word in launch.words]
    if any(_TYPOGRAPHY.search(word) for word in words if not word.startswith(("{", "["))):
        refuse(launch.place, "has a long dash or a curly quote, as a word processor writes", "Retype it")
    if isinstance(config := flag_values(read_flags(words)).get("config"), str):
        words += _from_config(config, launch, folder, flag_values(read_flags(words)))
    stated = list(read_flags(words))
    loose = [one.words[0] for one in stated if not one.spelling]
    values = flag_values(stated)
    model = (
        loose.pop(0) if loose and (stated[0].spelling == "" or "model" not in values) else values.get("model")
    )
    if unknown := "".join(filter(gaps_in, loose)):
        refuse(launch.place, depends_on(unknown), "Write the flags in its place")
    if loose:
        cure = "Check its quotes, and that no switch has a value such as `true`"
        refuse(launch.place, "has a word that is neither the model nor a flag's value", cure)
    return ServeLine(
        launch=launch,
        model=model if isinstance(model, str) else None,
        flags=list(_kept([one for one in stated if one.spelling], launch.place, notes)),
        address=str(values.get("omni_replica_address")),
    )


def find_file(reference: str, launch: Launch, folder: Path) -> Path | None:
    """A file that the command names may be in the set-up itself, at its path, or in `folder`."""
    path, host = PurePosixPath(reference), launch.host
    if held := [name for name in host.files if PurePosixPath(name) == path]:
        return Path(held[0])
    mounted = [
        PurePosixPath(mount.source, path.relative_to(mount.path))
        for mount in host.mounts
        if mount.source and path.is_relative_to(mount.path)
    ]
    places = (folder / place for place in (*mounted, path, PurePosixPath(path.name)))
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def _from_config(reference: str, launch: Launch, folder: Path, stated: Settings) -> Iterator[str]:
    """vLLM's own file of flags, over which the command line wins."""
    path = find_file(reference, launch, folder)
    if path is None:
        refuse(f"{launch.place}: --config", "names a file that is not here", "Put it beside this file")
    catalog = load_catalog()
    for document in load_documents(read_bytes(path, launch.host.files), for_kubectl=False):
        for key, value in document.items():
            spelling = f"--{key.replace('_', '-')}"
            name = catalog.server_flags.get(spelling)
            if name in stated or value is None:
                continue
            if name and catalog.flags[name].form is Form.SWITCH:
                yield from [spelling] if value else sorted(catalog.flags[name].off - {spelling})[:1]
            else:
                items = value if isinstance(value, list) else [value]
                yield from (
                    spelling,
                    *(json.dumps(one) if isinstance(one, dict) else as_text(one) for one in items),
                )


def _kept(flags: Sequence[Stated], place: str, notes: list[str]) -> Iterator[Stated]:
    catalog = load_catalog()
    owned = []
    for stated in flags:
        name, text, spelling = stated.name, " ".join(stated.words), brief(stated.spelling)
        if gaps_in(spelling):
            refuse(place, depends_on(spelling), "Write the flag in its place")
        elif name is None:
            if cure := _cure_for_unknown(spelling):
                refuse(f"{place}: {spelling}", "is not a flag of the engine", cure)
            notes.append(f"Left out {spelling}: vLLM-Omni {catalog.engine_version} has no such flag.")
        elif _is_the_operators(name):
            cure = OWNED_FLAGS[name]
            owned += [spelling] if cure == "Remove it" else []
            notes += [] if cure == "Remove it" else [f"Left out {spelling}. {cure}."]
        elif gaps_in(text) and name not in _MAY_HAVE_GAPS:
            refuse(f"{place}: {spelling}", depends_on(text), "Write the value in its place")
        elif stated.fault:
            refuse(f"{place}: {spelling}", *stated.fault)
        elif name not in {*SECRET_FLAGS, *_TRANSLATED} and holds_secret(name, stated.value):
            notes.append(f"Left out {spelling}: its value holds a secret.")
        else:
            yield stated
    if owned:
        notes.append(
            f"Left out {', '.join(owned)}: the operator sets addresses, ports, time-outs and statistics."
        )


def _cure_for_unknown(spelling: str) -> str:
    meant = nearest(spelling, load_catalog().server_flags)
    hint = version_hint(lambda other: spelling in other.server_flags)
    return hint or (f"Write `{meant}`, or remove it" if meant else "")


def _is_the_operators(name: str) -> bool:
    is_a_stages = load_catalog().flags[name].key is not None and name not in ADDRESS_KEYS
    return name in OWNED_FLAGS and not is_a_stages and name not in {*_TRANSLATED, *SECRET_FLAGS}
