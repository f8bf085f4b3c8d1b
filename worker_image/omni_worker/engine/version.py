"""Which engine the image has, and whether the hooks in this package were written for it."""

from importlib import metadata
from typing import Final

from omni_worker.contract.engines import DEFAULT_ENGINE, RELEASES, EngineVersion

SUPPORTED: Final = RELEASES[DEFAULT_ENGINE]


def installed() -> str | None:
    try:
        return metadata.version("vllm-omni")
    except metadata.PackageNotFoundError:
        return None


def version_of(found: str | None) -> EngineVersion | None:
    """A suffix such as `+cu129` only names a build."""
    release = found and found.partition("+")[0]
    return next((version for version in EngineVersion if RELEASES[version] == release), None)


def problem(found: str | None, wanted: str | None = None) -> str | None:
    """Why the worker must not run on this engine. Without `wanted`, any supported version will do."""
    own = version_of(found)
    if own and wanted in (None, own):
        return None
    has = f"the image has vllm-omni {found}" if found else "the image has no vllm-omni"
    if own:
        return f"{has}, but spec.engineVersion is {wanted}; set it to {own}, or use an image for {wanted}"
    if wanted is None:
        return f"{has}, but this worker needs {' or '.join(RELEASES.values())}; build it on one of those"
    needed = next((release for version, release in RELEASES.items() if version == wanted), "a newer worker")
    return f"{has}, but spec.engineVersion {wanted} needs {needed}; use a worker image that is built on that"
