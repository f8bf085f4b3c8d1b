"""Reads the catalogs that `python -m omni_operator.catalog.generate` wrote, one for each engine version.

`resolve` and the importer each choose the version once, with `using_engine`. All that they call then reads
that version's catalog, so no helper can be handed the wrong one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Final

from pydantic import TypeAdapter

from omni_operator.catalog.model import Catalog
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion, suffix

_in_use: Final = ContextVar("engine_version", default=DEFAULT_ENGINE)


def data_path(version: EngineVersion) -> Path:
    return Path(__file__).with_name(f"catalog{suffix(version)}.json")


DATA_PATH: Final = data_path(DEFAULT_ENGINE)


@contextmanager
def using_engine(version: EngineVersion) -> Iterator[None]:
    token = _in_use.set(version)
    try:
        yield
    finally:
        _in_use.reset(token)


def engine_in_use() -> EngineVersion:
    return _in_use.get()


def other_engines() -> list[EngineVersion]:
    """Newest first."""
    return [version for version in reversed(EngineVersion) if version is not engine_in_use()]


def load_catalog(version: EngineVersion | None = None) -> Catalog:
    """By default, that of the version in use."""
    return _read(version or engine_in_use())


@cache
def _read(version: EngineVersion) -> Catalog:
    return TypeAdapter(Catalog).validate_json(data_path(version).read_bytes())
