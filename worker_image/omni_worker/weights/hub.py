"""The Hugging Face hub. A cache has the hub's own layout, so other tools can fill it and read it.

The hub's client starts an interrupted file again from nothing. So the files are copied here into the
cache's `blobs`, where the client finds them when it makes the snapshot.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from omni_worker.contract.report import Reason
from omni_worker.weights.listing import FetchError, Listing, RemoteFile, listing_of
from omni_worker.weights.transfer import CHUNK_BYTES, SILENCE_SECONDS, Store, from_offset, range_headers

_MISSING: Final = (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
# Users who set this want the speed of the hub's Xet protocol, which only its own client speaks.
_XET_VARIABLE: Final = "HF_XET_HIGH_PERFORMANCE"


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _MISSING as error:
        cause = " ".join(line for line in str(error).splitlines() if line and "Request ID" not in line)
        raise FetchError(Reason.MODEL_NOT_FOUND, cause) from None
    except errors.LocalEntryNotFoundError:
        raise FetchError(Reason.MODEL_NOT_FOUND, "it is not in the cache, or not all of it") from None


@dataclass(frozen=True)
class Hub(Store):
    model: str
    revision: str | None

    @property
    def _repository(self) -> str:
        return f"models--{self.model.replace('/', '--')}"

    def list(self) -> Listing:
        with _explained():
            commit = str(hub.model_info(self.model, revision=self.revision, timeout=SILENCE_SECONDS).sha)
            tree = hub.list_repo_tree(self.model, revision=commit, recursive=True)
            files = [self._file(entry, commit) for entry in tree if isinstance(entry, RepoFile)]
        return listing_of(files, commit)

    def _file(self, entry: RepoFile, commit: str) -> RemoteFile:
        sha256 = entry.lfs.sha256 if entry.lfs else None
        return RemoteFile(
            path=entry.path,
            size=entry.size,
            target=f"{self._repository}/blobs/{sha256 or entry.blob_id}",
            final=f"{self._repository}/snapshots/{commit}/{entry.path}",
            sha256=sha256,
        )

    def read(self, listing: Listing, file: RemoteFile, offset: int) -> Iterator[bytes]:
        url = hub.hf_hub_url(self.model, file.path, revision=listing.version)
        headers = build_hf_headers() | range_headers(offset)
        request = get_session().stream("GET", url, headers=headers, timeout=SILENCE_SECONDS)
        with _explained(), request as answer:
            hf_raise_for_status(answer)
            yield from from_offset(answer.iter_bytes(CHUNK_BYTES), answer.status_code, offset)

    def fetch(self, listing: Listing | None, folder: Path) -> Path:
        if listing is None:
            path = self._snapshot(self.revision, folder)
            if self._unfinished(path.name, folder).exists():
                raise FetchError(Reason.MODEL_NOT_FOUND, "only a part of it is in the cache")
            return path
        unfinished = self._unfinished(listing.version, folder)
        if listing.bytes_in(folder) < listing.size:
            unfinished.parent.mkdir(parents=True, exist_ok=True)
            unfinished.touch()
            # The client leaves these behind when it is killed, and never uses them again.
            for leftover in (folder / self._repository).glob("blobs/*.incomplete"):
                leftover.unlink()
        if _XET_VARIABLE not in os.environ:
            self.copy(
                listing, (f for f in listing.files if f.size <= constants.MAX_HTTP_DOWNLOAD_SIZE), folder
            )
        path = self._snapshot(listing.version, folder)
        # Update the branch or tag last, so that an offline pod always finds a complete version.
        reference = folder / self._repository / "refs" / (self.revision or constants.DEFAULT_REVISION)
        if self.revision != listing.version:
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(listing.version)
        unfinished.unlink(missing_ok=True)
        return path

    def _unfinished(self, commit: str, folder: Path) -> Path:
        return folder / self._repository / f".omni-unfinished-{commit}"

    def _snapshot(self, revision: str | None, folder: Path) -> Path:
        offline = constants.HF_HUB_OFFLINE
        with _explained():
            found = hub.snapshot_download(
                self.model, revision=revision, cache_dir=folder, local_files_only=offline
            )
        return Path(found)
