"""Gets a whole copy of a remote model into a cache, once for all the pods that share that cache."""

import asyncio
import logging
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Final

from omni_worker.agent import download
from omni_worker.agent.command import stage_environment
from omni_worker.agent.failure import describe_exit, engine_error
from omni_worker.agent.logs import log_engine_line
from omni_worker.agent.processes import Process
from omni_worker.agent.prover import in_thread
from omni_worker.agent.settings import Settings
from omni_worker.contract.plan import MODELSCOPE_SCHEME
from omni_worker.contract.report import Download, Reason
from omni_worker.weights.disk import check_free_space, try_lock, unwritable
from omni_worker.weights.listing import FetchError, Listing, digest
from omni_worker.weights.node_cache import NodeCache

log = logging.getLogger(__name__)

_LOOK_SECONDS: Final = 0.5
# The rate is that of this many looks.
_LOOKS_IN_RATE: Final = 20
_OFFLINE_VARIABLE: Final = "HF_HUB_OFFLINE"
_STORE_VARIABLES: Final = ("AWS_", "GOOGLE_", "HF_", "MODELSCOPE_")
_TRUE: Final = ("1", "on", "yes", "true")


class Fetch:
    def __init__(self, settings: Settings, holds: ExitStack, on_progress: Callable[[Download], None]) -> None:
        self._settings = settings
        self._holds = holds
        self._on_progress = on_progress
        self._model = model = settings.plan.model
        self._from_hub = "://" not in model.source
        # A Secret that was made from a file or with `echo` ends in a newline, which no header may hold.
        self._environment = {
            name: value.strip() if name.startswith(_STORE_VARIABLES) else value
            for name, value in stage_environment(settings, settings.stages[0]).items()
        }
        # A claim is shared more widely than a node, so it comes first.
        node = None if model.cache_dir else model.node_cache
        self._node_cache = NodeCache(Path(node.path), node.max_bytes) if node else None
        self._root = Path(node.path) if node else download.hub_cache(self._environment)
        # Holds the version that the model's name last stood for.
        self._reference = self._root / f".omni-worker-{digest(model.source, model.revision or '')}.version"

    async def run(self) -> Path:
        """Raises FetchError."""
        if obstacle := await in_thread(partial(unwritable, self._root)) or self._offline():
            return await self._from_cache(or_else=obstacle)
        try:
            listing = Listing.model_validate_json(await self._call("list", "listing"))
        except FetchError as error:
            # The hub's own client also serves a cached copy that the hub now refuses.
            if error.reason is not Reason.DOWNLOAD_FAILED and not self._from_hub:
                raise
            return await self._from_cache(or_else=error)
        folder = await in_thread(partial(self._folder, listing.version))
        watching = asyncio.create_task(self._watch(listing, folder))
        try:
            path = await self._download(listing, folder)
        finally:
            watching.cancel()
        draft = self._reference.with_suffix(
            f".{digest(self._settings.pod_name, str(self._settings.probe_port))}"
        )
        draft.write_text(listing.version)
        draft.replace(self._reference)
        return path

    def _offline(self) -> FetchError | None:
        hub_is_closed = self._from_hub and self._environment.get(_OFFLINE_VARIABLE, "").lower() in _TRUE
        # Offline does not apply to buckets, which may be the only source of an air-gapped cluster.
        if hub_is_closed or (self._model.offline and self._model.source.startswith(MODELSCOPE_SCHEME)):
            return FetchError(Reason.MODEL_NOT_FOUND, "it is not in the cache, and the pipeline is offline")
        return None

    async def _from_cache(self, *, or_else: FetchError) -> Path:
        with suppress(FetchError, OSError):
            in_hub_layout = self._from_hub and not self._node_cache
            folder = await in_thread(
                lambda: self._folder("" if in_hub_layout else self._reference.read_text())
            )
            path = Path(await self._call("fetch", "path", str(folder), offline=True))
            log.info("using the cached copy of %s, without asking its store", self._model.source)
            return path
        raise or_else

    def _folder(self, version: str) -> Path:
        name = f"weights-{digest(self._model.source, version)}"
        if self._node_cache:
            return self._node_cache.hold(name, self._holds)
        return self._root if self._from_hub else self._root / "omni-worker" / name

    async def _download(self, listing: Listing, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        name = self._model.source.replace("/", "--") if self._from_hub else "download"
        while not (lock := try_lock(folder / f".omni-worker-{name}.lock")):
            await asyncio.sleep(_LOOK_SECONDS)
        with lock:
            await in_thread(partial(self._make_room, listing, folder))
            return Path(
                await self._call("fetch", "path", str(folder), str(self._settings.work_dir / "listing"))
            )

    def _make_room(self, listing: Listing, folder: Path) -> None:
        if self._node_cache:
            # The work directory is on the kubelet's disk, so the same device means that the cache is too.
            shared = folder.stat().st_dev == self._settings.work_dir.stat().st_dev
            self._node_cache.make_room(folder.name, listing.size, on_kubelets_disk=shared)
        else:
            check_free_space(folder, listing.size - listing.bytes_in(folder))

    async def _watch(self, listing: Listing, folder: Path) -> None:
        """Looks at the files, so a pod that waits for another's download sees its progress too."""
        looks: deque[tuple[float, int]] = deque(maxlen=_LOOKS_IN_RATE)
        while True:
            done = await in_thread(partial(listing.bytes_in, folder))
            looks.append((time.monotonic(), done))
            seconds, gained = looks[-1][0] - looks[0][0], max(done - looks[0][1], 0)
            rate = round(gained / seconds) if seconds else None
            self._on_progress(Download(done_bytes=done, total_bytes=listing.size, bytes_per_second=rate))
            await asyncio.sleep(_LOOK_SECONDS)

    async def _call(self, command: str, result_name: str, *arguments: str, offline: bool = False) -> str:
        result = self._settings.work_dir / result_name
        model = [self._model.source, self._model.revision or ""]
        process = await Process.start(
            [sys.executable, "-m", download.__name__, command, *model, str(result), *arguments],
            self._environment
            | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            | ({_OFFLINE_VARIABLE: "1"} if offline else {}),
            partial(log_engine_line, self._settings.stages[0].name),
        )
        try:
            code = await process.wait()
        finally:
            await process.kill()
        if not code:
            return result.read_text()
        for word, _, cause in (line.partition(": ") for line in reversed(process.last_lines)):
            if code == download.NOT_FOUND_STATUS and word in list(Reason):
                raise FetchError(Reason(word), cause)
        cause = engine_error(process.last_lines) or describe_exit(code).replace("the engine", "the download")
        raise FetchError(Reason.DOWNLOAD_FAILED, cause)
