"""The versions of vLLM-Omni that the operator and the worker support."""

from enum import StrEnum
from typing import Final


class EngineVersion(StrEnum):
    # The `v` keeps YAML from reading a number.
    V0_30 = "v0.30"
    V0_32 = "v0.32"


# This never changes, because a stored spec that names no version must keep its engine.
DEFAULT_ENGINE: Final = EngineVersion.V0_30
# The one release of each version that the catalog and the hooks were checked against.
RELEASES: Final = {EngineVersion.V0_30: "0.30.0", EngineVersion.V0_32: "0.32.0rc1"}


def suffix(version: EngineVersion) -> str:
    """Ends the name of a file or an image tag that exists once for each version."""
    return "" if version is DEFAULT_ENGINE else f"-{version}"
