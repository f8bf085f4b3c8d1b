"""Puts the model's files in place before the engine starts, and so outside all of its time-outs."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Final

from omni_worker.agent.failure import WorkerError
from omni_worker.agent.fetching import Fetch
from omni_worker.agent.settings import Settings
from omni_worker.contract.report import Download, Reason
from omni_worker.weights.listing import FetchError, digest
from omni_worker.weights.transfer import as_fetch_error

# Images that are built for KServe keep their model here.
_FOLDER_IN_IMAGE: Final = "models"
# What this container uses stays in the node's cache for as long as the process lives.
_HOLDS: Final = ExitStack()


def _check_directory(path: Path, cure: str) -> None:
    try:
        if path.is_file() or any(path.iterdir()):
            return
        problem = "is empty"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    raise WorkerError(Reason.MODEL_NOT_FOUND, f"{path} {problem}; {cure}")


def _in_image(mount: Path) -> Path:
    """A cluster with no image volumes drops the mount without a word, or leaves it empty."""
    cure = "oci:// needs image volumes, which come with Kubernetes 1.35 and containerd 2.1 or CRI-O 1.31"
    _check_directory(mount, cure)
    at_the_top = any(mount.glob("*.json")) or not (mount / _FOLDER_IN_IMAGE).is_dir()
    return mount if at_the_top else mount / _FOLDER_IN_IMAGE


def _named(settings: Settings, folder: Path, name: str) -> str:
    """A link to the model's folder that ends in the model's name, which parts of the engine read.

    The engine gets a path and not a hub id, because other parts of it ignore a revision.
    """
    parts = [part for part in name.partition("://")[2].split("/") if part.strip(".")] or name.split("/")
    link = settings.work_dir.joinpath("models", digest(str(folder)), *parts[-2:])
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(folder)
    return str(link)


async def locate_model(
    settings: Settings, holds: ExitStack = _HOLDS, on_progress: Callable[[Download], None] = lambda _: None
) -> str:
    """What to give the engine as its model. The node's cache keeps it until `holds` is closed."""
    model = settings.plan.model
    if model.image:
        return _named(settings, _in_image(Path(model.source)), model.image.partition("@")[0])
    if "://" in model.source and not model.fetch:
        # The engine streams from object storage itself.
        return model.source
    if model.source.startswith(("/", ".")) or Path(model.source).exists():
        _check_directory(Path(model.source), "check `model` and `modelVolume`")
        return model.source
    try:
        return _named(settings, await Fetch(settings, holds, on_progress).run(), model.source)
    except (FetchError, OSError) as error:
        failure = as_fetch_error(error)
        raise WorkerError(failure.reason, f"{model.source}: {failure.cause}") from None
