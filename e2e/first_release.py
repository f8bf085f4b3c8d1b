"""The source of the first release, for the tests of upgrades. It comes from Git's history."""

import shutil
from pathlib import Path

from e2e.cache import ensure
from e2e.commands import run
from e2e.paths import LOCAL, ROOT

COMMIT = "c6b5eb5"
_SOURCE = LOCAL / "first-release"


def first_release() -> Path:
    ensure(_SOURCE, key=COMMIT, description=f"Checking out {COMMIT}", make=_check_out)
    return _SOURCE


def _check_out() -> None:
    shutil.rmtree(_SOURCE, ignore_errors=True)
    archive = _SOURCE.with_suffix(".tar")
    run("git", "archive", f"--prefix={_SOURCE.name}/", f"--output={archive}", COMMIT, cwd=ROOT)
    run("tar", "--extract", f"--file={archive}", cwd=LOCAL)
    archive.unlink()
