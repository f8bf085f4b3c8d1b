"""What the warm process imports, so that no process that is forked from it has to."""

import gc
import importlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

OF_ANY_RUNNER: Final = (
    "vllm.entrypoints.serve.utils.api_utils",
    "vllm_omni.entrypoints.cli.benchmark.main",
    "vllm_omni.entrypoints.cli.serve",
    "vllm_omni.engine.stage_engine_core_proc",
)
OF_A_HEAD: Final = (
    "vllm_omni.entrypoints.openai.api_server",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.serve.instrumentator.metrics",
)


def of_the_model_process() -> list[str]:
    """The modules that the model's process needs. They import GPU libraries, which may start CUDA."""
    from vllm_omni.platforms import current_omni_platform

    worker = current_omni_platform.get_omni_ar_worker_cls().rpartition(".")[0]
    return [worker, "vllm.model_executor.layers.quantization.online.base"]


def import_all(modules: Iterable[str]) -> None:
    """A module that fails is passed over. If it is needed, the engine imports it again and reports that."""
    # Imports make little garbage, and looking for it takes about a seventh of their time.
    gc.disable()
    for name in modules:
        with suppress(Exception):
            importlib.import_module(name)
    # Later collections then leave these objects alone, so forked processes go on sharing their pages.
    gc.freeze()
    gc.enable()
