"""In every engine process: drops the engine's own lines about single requests.

The guard logs one line for each. The engine's are many, and quote prompts. `VLLM_LOGGING_LEVEL=DEBUG`
brings them back.
"""

import logging
from collections.abc import Callable
from numbers import Number
from types import ModuleType
from typing import Final

from omni_worker.api.call import cause_of, current_call
from omni_worker.engine import faults
from omni_worker.engine.link import Mark, runtime_dir
from omni_worker.engine.patching import Foreign, Patch, around

# Ours, and the one that `--enable-log-requests` asks for.
_KEPT: Final = ("vllm.omni_worker.", "vllm.entrypoints.serve.utils.request_logger")
# Once the model has loaded, what these say is about requests.
_PER_REQUEST: Final = (
    "vllm.multimodal.",
    "vllm.renderers.",
    "vllm_omni.core.",
    "vllm_omni.diffusion.",
    "vllm_omni.engine.orchestrator",
    "vllm_omni.entrypoints.async_omni",
    "vllm_omni.metrics.stats",
    "vllm_omni.model_executor.",
    "vllm_omni.outputs.",
    "vllm_omni.worker",
)
_REPEAT_SECONDS: Final = 600


def _without_text(arguments: object) -> tuple[object, ...]:
    values = arguments if isinstance(arguments, tuple) else (arguments,)
    return tuple(value if isinstance(value, Number) else "..." for value in values)


class RequestFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        # By the place in the source.
        self._last_shown: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if record.name.startswith(_KEPT):
            return True
        if call := current_call.get():
            if error:
                call.blame(error)
            # Keep errors of work that outlasts its request, such as a video job: the guard cannot log them.
            if not call.ended or record.levelno < logging.ERROR:
                return False
        elif not record.name.startswith(_PER_REQUEST) or Mark.LOADED.read(runtime_dir()) is None:
            return True
        # An error that is the engine's own keeps its text and its traceback.
        is_own_error = not faults.is_about_input(error) if error else record.levelno >= logging.ERROR
        if not is_own_error:
            record.args = record.args and _without_text(record.args)
            record.msg, record.exc_info = f"{record.msg} {cause_of(error)}" if error else record.msg, None
        return record.levelno >= logging.WARNING and self._is_news(record)

    def _is_news(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        if record.created - self._last_shown.get(place, 0) < _REPEAT_SECONDS:
            return False
        self._last_shown[place] = record.created
        return True


def _add_filters() -> None:
    engine = logging.getLogger("vllm")
    if not engine.isEnabledFor(logging.DEBUG):
        for target in (*engine.handlers, logging.getLogger("uvicorn.error")):
            if not any(isinstance(each, RequestFilter) for each in target.filters):
                target.addFilter(RequestFilter())


def _filter_requests(module: ModuleType) -> None:
    _add_filters()

    # The engine may configure its logging again once it has read its flags, which replaces the handlers.
    @around(module, "_configure_vllm_root_logger")
    def _(original: Callable[..., None], *args: Foreign) -> None:
        original(*args)
        _add_filters()


PATCHES: Final[dict[str, Patch]] = {"vllm.logger": _filter_requests}
