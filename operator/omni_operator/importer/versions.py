"""Points at the engine version that has what the chosen one lacks."""

from collections.abc import Callable

from omni_operator.catalog.load import load_catalog, other_engines
from omni_operator.catalog.model import Catalog


def version_hint(has_it: Callable[[Catalog], bool]) -> str:
    """A sentence without its full stop, or nothing."""
    other = next((version for version in other_engines() if has_it(load_catalog(version))), None)
    return f"The engine {other} has it: pass --engine-version {other}" if other else ""
