"""`make test` and `make soak`: runs each part to its end, then says how long each took and which failed."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO
from xml.etree import ElementTree

import click
import pytest

from e2e.cluster import lifecycle
from e2e.cluster.tools import ensure_promtool
from e2e.commands import SetupError
from e2e.engine.models import ensure_models
from e2e.paths import LOGS, ROOT, put_tools_on_path

_LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
# Ends a test that hangs. None should come near it.
_TEST_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Tests:
    command: Sequence[str]
    needs: Callable[[], None]


class Outcome(NamedTuple):
    passed: bool
    seconds: int


_TESTS = {
    "unit": Tests(
        ["pytest", "tests", "--ignore=tests/control_plane", "--ignore=tests/engine"], ensure_promtool
    ),
    "control-plane": Tests(["pytest", "tests/control_plane"], ensure_promtool),
    "engine": Tests([sys.executable, "-m", "e2e.engine", "pytest", "tests/engine"], ensure_models),
    "scenarios": Tests(["pytest", "e2e/scenarios"], lifecycle.prepare),
}
_PARTS = ("lint", *_TESTS)
# Runs beside the parts before it, which mostly wait. Its output is held back until its turn.
_EARLY_PART = "engine"


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--soak", is_flag=True, help="Run the tests marked `soak`, in place of the others.")
def main(parts: Sequence[str], soak: bool) -> None:
    put_tools_on_path()
    parts = [part for part in (_TESTS if soak else _PARTS) if part in parts or not parts]
    began, outcomes = time.monotonic(), {}
    LOGS.mkdir(parents=True, exist_ok=True)
    # What later parts need is installed while earlier ones run.
    with ThreadPoolExecutor(len(_TESTS) + 1) as pool, (LOGS / f"{_EARLY_PART}.log").open("w+") as log:
        installs = {part: pool.submit(_TESTS[part].needs) for part in parts if part in _TESTS}
        run = partial(_run, installs=installs, soak=soak)
        early = pool.submit(run, _EARLY_PART, output=log) if _EARLY_PART in parts[1:] and not soak else None
        for part in parts:
            print(f"\n=== {part}", flush=True)
            if early and part == _EARLY_PART:
                outcomes[part] = early.result()
                print(Path(log.name).read_text(), end="", flush=True)
            else:
                outcomes[part] = run(part, output=sys.stdout)

    total = Outcome(all(each.passed for each in outcomes.values()), round(time.monotonic() - began))
    print()
    for part, (passed, seconds) in [*outcomes.items(), ("total", total)]:
        print(f"{part:14}{seconds // 60:3} min {seconds % 60:2} s  {'ok' if passed else 'FAILED'}")
    if soak:
        print(json.dumps({name: figures for part in parts for name, figures in _figures(part).items()}))
    sys.exit(0 if total.passed else 1)


def _run(part: str, *, installs: Mapping[str, Future[None]], soak: bool, output: TextIO) -> Outcome:
    began = time.monotonic()
    try:
        if part in installs:
            installs[part].result()
        passed = _lint() if part == "lint" else _test(part, soak=soak, output=output)
    except SetupError as error:
        print(error, file=output, flush=True)
        passed = False
    return Outcome(passed, round(time.monotonic() - began))


def _lint() -> bool:
    return not [linter for linter in _LINTERS if subprocess.call(linter, cwd=ROOT) != 0]


def _test(part: str, *, soak: bool, output: TextIO) -> bool:
    _results(part).unlink(missing_ok=True)
    choice = ["-m", "soak"] if soak else ["-m", "not soak", f"--timeout={_TEST_TIMEOUT_SECONDS}"]
    reports = ["--durations=10", f"--junit-xml={_results(part)}", "--override-ini=junit_family=legacy"]
    code = subprocess.call([*_TESTS[part].command, *choice, *reports], cwd=ROOT, stdout=output, stderr=output)
    return code == pytest.ExitCode.OK or (soak and code == pytest.ExitCode.NO_TESTS_COLLECTED)


def _results(part: str) -> Path:
    return LOGS / f"{part}.xml"


def _figures(part: str) -> dict[str, dict[str, object]]:
    """Each test's duration, and what it gave to `record_property`."""
    cases = ElementTree.parse(_results(part)).iter("testcase") if _results(part).exists() else ()
    return {
        case.attrib["name"]: {
            "passed": not any(child.tag in ("failure", "error") for child in case),
            "seconds": round(float(case.attrib["time"])),
            **{figure.attrib["name"]: figure.attrib["value"] for figure in case.iter("property")},
        }
        for case in cases
    }


if __name__ == "__main__":
    main()
