"""The hooks that only some versions of the engine need. No other hook asks for the version."""

from collections.abc import Callable
from types import ModuleType
from typing import Final

from omni_worker.contract.engines import EngineVersion
from omni_worker.engine import version
from omni_worker.engine.patching import Foreign, Patch, around


def _send_to_diffusion_with_a_time_out(module: ModuleType) -> None:
    """The engine would try a replica that is gone for ever, on the loop that routes all requests.

    A plain send has the socket's time-out, which `router.py` sets.
    """

    @around(module.StageDiffusionClient, "_send_request")
    def _(_original: Callable[..., None], client: Foreign, data: bytes) -> None:
        client._request_socket.send(data)


_PATCHES: Final[dict[EngineVersion, dict[str, Patch]]] = {
    EngineVersion.V0_30: {},
    EngineVersion.V0_32: {"vllm_omni.diffusion.stage_diffusion_client": _send_to_diffusion_with_a_time_out},
}


def patches() -> dict[str, Patch]:
    """An engine that is not supported gets the hooks of the newest version that is not newer than it."""
    line = _numbers(version.installed() or "0.0")
    older = [known for known in EngineVersion if _numbers(known) <= line]
    return _PATCHES[older[-1]] if older else {}


def _numbers(release: str) -> list[int]:
    return [int(number) for number in release.removeprefix("v").split(".")[:2] if number.isdecimal()]
