"""The files of one version of a model, and how much of them is on a disk."""

import hashlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Final

from omni_worker.contract.plan import Record
from omni_worker.contract.report import Reason

# A model that is not in the hub's layout fills the first folder, which is then renamed to the second.
PARTIAL: Final = "partial"
WHOLE: Final = "whole"
_DIGEST_CHARACTERS: Final = 24


class FetchError(Exception):
    """A failure that trying again at once would not cure."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(f"{reason}: {cause}")
        self.reason = reason
        self.cause = cause


class RemoteFile(Record):
    path: str
    size: int
    # Under the model's folder: where the file is written, and where it is once the model is whole.
    target: str
    final: str
    sha256: str | None = None
    etag: str | None = None

    def part(self, folder: Path) -> Path:
        return folder / f"{self.target}.omni-part"

    def is_in(self, folder: Path) -> bool:
        return (folder / self.target).exists() or (folder / self.final).exists()

    def bytes_in(self, folder: Path) -> int:
        # Check the partial file first, as it may be renamed to the final one at any moment.
        with suppress(OSError):
            return min(self.part(folder).stat().st_size, self.size)
        return self.size if self.is_in(folder) else 0


class Listing(Record):
    # Changes when any file does.
    version: str
    files: tuple[RemoteFile, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def bytes_in(self, folder: Path) -> int:
        return sum(file.bytes_in(folder) for file in self.files)


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def plain_file(path: str, size: int, *, sha256: str | None = None, etag: str | None = None) -> RemoteFile:
    target, final = f"{PARTIAL}/{path}", f"{WHOLE}/{path}"
    return RemoteFile(path=path, size=size, target=target, final=final, sha256=sha256, etag=etag)


def listing_of(files: list[RemoteFile], version: str | None = None) -> Listing:
    """With no `version`, the files make one. Files with the same content in a hub's layout count once."""
    if not files:
        raise FetchError(Reason.MODEL_NOT_FOUND, "there are no files there")
    for file in files:
        if ".." in PurePosixPath(file.target, file.final).parts:
            raise FetchError(Reason.DOWNLOAD_FAILED, f"the file {file.path!r} would leave the model's folder")
    distinct = {file.target: file for file in sorted(files, key=lambda file: file.path)}.values()
    return Listing(version=version or digest(*(f.model_dump_json() for f in distinct)), files=tuple(distinct))
