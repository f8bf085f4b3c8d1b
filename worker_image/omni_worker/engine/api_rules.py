"""Which requests the API refuses, and why."""

from collections.abc import Collection
from dataclasses import dataclass
from http import HTTPStatus
from typing import Final

from omni_worker.api.keys import Keys
from omni_worker.api.refusal import NO_KEY as NO_KEY
from omni_worker.api.refusal import Refusal as Refusal

HEALTH_PATH: Final = "/health"

# With all that lies below them. Most exist only when the engine is told to add them.
_ADMINISTRATION: Final = (
    "/abort_requests",
    "/adapters",
    "/collective_rpc",
    "/fault_tolerance",
    "/finish_weight_update",
    "/get_world_size",
    "/inference/v1/abort_requests",
    "/init_weight_transfer_engine",
    "/is_paused",
    "/is_scaling_elastic_ep",
    "/is_sleeping",
    "/kv_event_sources",
    "/pause",
    "/release_kv_cache_memory",
    "/reset_encoder_cache",
    "/reset_mm_cache",
    "/reset_prefix_cache",
    "/resume",
    "/scale_elastic_ep",
    "/server_info",
    "/shutdown_weight_transfer_engine",
    "/sleep",
    "/start_draft_weight_update",
    "/start_profile",
    "/start_weight_update",
    "/stop_profile",
    "/update_weight_version",
    "/update_weights",
    "/v1/load_lora_adapter",
    "/v1/omni",
    "/v1/unload_lora_adapter",
    "/wake_up",
    "/weight_checker",
    "/weight_info",
)


_CHAT: Final = frozenset({"/v1/chat/completions", "/v1/chat/completions/batch"})
_TEXT: Final = frozenset(
    {
        "/cohere/v2/chat",
        "/inference/v1/generate",
        "/invocations",
        "/v1/completions",
        "/v1/messages",
        "/v1/realtime",
        "/v1/responses",
        "/v1/video/chat/stream",
    }
)
_SPEECH: Final = frozenset({"/v1/audio/speech", "/v1/audio/speech/batch", "/v1/audio/speech/stream"})
_IMAGES: Final = frozenset({"/v1/images/edits", "/v1/images/generations"})
_VIDEOS: Final = frozenset({"/v1/realtime/video", "/v1/videos", "/v1/videos/sync"})
# The field that holds what the model is to read, by how the route starts.
_PROMPT_FIELDS: Final = {
    "/v1/audio": "input",
    "/v1/chat": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
}


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a pipeline's stages can do. The engine offers nearly every route whatever they are."""

    # The kinds of output that its stages end in, such as `text` and `audio`.
    outputs: frozenset[str]
    # The engine knows how to turn a speech request into the first stage's input.
    speaks: bool = False
    has_diffusion: bool = False
    # One diffusion stage, whose kind of output the engine does not know in advance.
    only_diffusion: bool = False
    duplex: bool = False
    robot: bool = False

    def serves(self, route: str) -> bool:
        if _under(route, "/v1/realtime/sessions"):
            return self.robot
        if route == "/generative_scoring":
            # The engine has the route, and never sets up its handler.
            return False
        if self.duplex and route == "/v1/realtime":
            return True
        if route in _TEXT:
            return "text" in self.outputs and not self.only_diffusion
        if route in _CHAT:
            return not (self.speaks and self.outputs == {"audio"}) or self.only_diffusion
        if route in _SPEECH:
            return self.speaks or "audio" in self.outputs or self.only_diffusion
        if route in _IMAGES:
            return self.has_diffusion and ("image" in self.outputs or self.only_diffusion)
        if route in _VIDEOS:
            return self.has_diffusion and ("video" in self.outputs or self.only_diffusion)
        if route == "/v1/audio/generate":
            return self.only_diffusion or (self.has_diffusion and "audio" in self.outputs)
        return True

    @property
    def main_route(self) -> str:
        if self.speaks and "text" not in self.outputs:
            return "/v1/audio/speech"
        if "video" in self.outputs:
            return "/v1/videos/sync"
        return "/v1/images/generations" if "image" in self.outputs else "/v1/chat/completions"


def _under(path: str, root: str) -> bool:
    return path == root or path.startswith(f"{root}/")


def route_path(path: str, root_path: str) -> str:
    """The path as the engine's router reads it. Its patterns also match before a final line break."""
    below_root = path.removeprefix(root_path) if _under(path, root_path) else path
    return below_root.removesuffix("\n").rstrip("/")


def prompt_field(route: str) -> str:
    return next((field for root, field in _PROMPT_FIELDS.items() if _under(route, root)), "prompt")


def refuse_route(route: str, abilities: Abilities) -> Refusal | None:
    if abilities.serves(route):
        return None
    return Refusal(
        HTTPStatus.BAD_REQUEST,
        f"This `model` cannot serve {route}: its stages make {' and '.join(sorted(abilities.outputs))}. "
        f"Use {abilities.main_route}.",
        "model",
    )


def refuse_without_key(path: str, authorization: bytes, key: str | None) -> Refusal | None:
    """For one fixed key. None leaves the API open, and a blank key closes it."""
    if key is None or path == HEALTH_PATH or Keys((), key).caller(authorization, now=0):
        return None
    return NO_KEY


def refuse_administration(path: str, *, exposed: bool) -> Refusal | None:
    if exposed or not any(_under(path, root) for root in _ADMINISTRATION):
        return None
    return Refusal(
        HTTPStatus.FORBIDDEN, "Administration routes are closed. `server.exposeAdminRoutes` opens them."
    )


def state_on_one_head(
    method: str, path: str, *, shared_voices: bool = False, routed: bool = False
) -> tuple[str, str] | None:
    """What the route keeps on one head, and what to use instead. A router finds all of it but voices."""
    if _under(path, "/v1/audio/voices") and method != "GET" and not shared_voices:
        return "Uploaded voices", "`voices.claimName`, or `ref_audio` in each request"
    if routed:
        return None
    if _under(path, "/v1/videos") and path != "/v1/videos/sync":
        return "Video jobs", "`router: {}` or /v1/videos/sync"
    if _under(path, "/v1/seedvr2/restore-long"):
        return "Restoration jobs", "`router: {}`"
    if _under(path, "/v1/realtime/sessions"):
        return "Sessions", "`router: {}` or a WebSocket"
    if path.startswith("/v1/responses/resp"):
        return "Stored responses", "the answer to the request itself"
    return None


def refuse_among_peers(state: tuple[str, str], heads: Collection[str] | None, pod_ip: str) -> Refusal | None:
    """`heads` is None when the pipeline's heads could not be looked up."""
    what, instead = state
    if heads is None:
        return Refusal(
            HTTPStatus.SERVICE_UNAVAILABLE,
            f"{what} live on one instance, and DNS did not say whether this is the only one. Try again.",
        )
    if set(heads) <= {pod_ip}:
        return None
    return Refusal(
        HTTPStatus.CONFLICT,
        f"{what} live on one instance, but this pipeline has several, so a later call could reach another. "
        f"Use {instead}, or run one instance.",
    )
