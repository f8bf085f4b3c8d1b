"""Saves each new pod an import of the engine, by inspecting its models when the image is built.

vLLM inspects each architecture in a new interpreter, unless its cache has the result. A hash of the model's
source guards each entry, so one that is out of date is ignored.

`python -m omni_worker.engine.inspection [ARCHITECTURE...]` writes the entries, by default for all.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Final

from omni_worker.engine import preload
from omni_worker.engine.patching import Foreign, Patch, around

# Beside the engine's package.
FOLDER: Final = "omni_worker_inspections"


def folder() -> Path:
    return Path(str(metadata.distribution("vllm-omni").locate_file(FOLDER)))


def _with_our_cache(model: Foreign) -> Foreign:
    twin = copy.copy(model)
    # The class is a frozen dataclass.
    object.__setattr__(twin, "_get_cache_dir", folder)
    return twin


def _read_ours_too(registry: ModuleType) -> None:
    @around(registry._LazyRegisteredModel, "_load_modelinfo_from_cache")
    def _(original: Callable[..., Foreign], model: Foreign, source_hash: str) -> Foreign:
        return original(_with_our_cache(model), source_hash) or original(model, source_hash)


def record(architectures: Sequence[str]) -> None:
    preload.import_all([*preload.OF_ANY_RUNNER, *preload.OF_A_HEAD])
    preload.import_all(preload.of_the_model_process())
    from vllm.model_executor.models import registry
    from vllm_omni.model_executor.models.registry import _OMNI_MODELS, OmniModelRegistry

    # vLLM uses a new interpreter to leave CUDA untouched, which does not matter here.
    registry._run_in_subprocess = lambda inspect: inspect()
    folder().mkdir(exist_ok=True)
    for architecture in architectures or _OMNI_MODELS:
        try:
            _with_our_cache(OmniModelRegistry.models[architecture]).inspect_model_cls()
        except Exception as error:
            print(f"{architecture} will be inspected at each start: {type(error).__name__}: {error}")
    entries = list(folder().iterdir())
    for entry in entries:
        entry.chmod(0o644)
    print(f"Inspected {len(entries)} model classes.")


PATCHES: Final[dict[str, Patch]] = {"vllm.model_executor.models.registry": _read_ours_too}

if __name__ == "__main__":
    record(sys.argv[1:])
