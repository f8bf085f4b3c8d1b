"""`kubectl omni import`."""

import sys
import tempfile
from pathlib import Path

from omni_operator.api.documents import MAX_FILE_BYTES
from omni_operator.api.problems import InvalidSpecError
from omni_operator.cli.errors import CommandError
from omni_operator.cli.manifests import refusal
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import note
from omni_operator.importer.files import import_file
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion


def show_imported(
    path: Path,
    *,
    model: str | None,
    profile: str | None,
    name: str | None,
    namespace: str | None,
    output: str | None,
    engine_version: EngineVersion = DEFAULT_ENGINE,
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        origin, folder = str(path), path.parent
        if origin == "-":
            origin, path = "standard input", Path(directory, "stdin.yaml")
            path.write_bytes(sys.stdin.buffer.read(MAX_FILE_BYTES + 1))
        try:
            imported = import_file(
                path, model=model, profile=profile, name=name, folder=folder, engine_version=engine_version
            )
        except InvalidSpecError as error:
            raise CommandError(refusal(f"{origin} cannot be imported", error)) from None
    for remark in imported.notes:
        note(f"Note: {remark}")
    metadata = imported.manifest["metadata"] | ({"namespace": namespace} if namespace else {})
    show_data(imported.manifest | {"metadata": metadata}, output or "yaml")
