"""`make test` and `make soak`: runs each part to its end, then says how long each took and which failed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO
from xml.etree import ElementTree

import click
import pytest

from e2e.cluster import lifecycle
from e2e.cluster.tools import KUBERNETES_VARIABLE, OLDEST_KUBERNETES_VERSION, ensure_promtool
from e2e.commands import SetupError
from e2e.engine.install import VERSION_VARIABLE
from e2e.engine.models import ensure_every_engine, ensure_models
from e2e.paths import LOGS, ROOT, put_tools_on_path
from omni_worker.contract.engines import EngineVersion

_LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
# Ends a test that hangs. None should come near it.
_TEST_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Tests:
    command: Sequence[str]
    needs: Callable[[], None]
    variables: Mapping[str, str] = field(default_factory=dict)
    # Arguments that choose the tests for `make test`, which leaves out a part that has none.
    short: Sequence[str] | None = ()
    long: Sequence[str] = ("-m", "soak")


class Outcome(NamedTuple):
    passed: bool
    seconds: int


_BESIDE_THE_ENGINE = (sys.executable, "-m", "e2e.engine", "pytest")
# It reads both versions.
_REVIEW = "tests/engine/catalog/test_review_command.py"
_SHORT_ON_OTHER_ENGINE = (
    _REVIEW,
    "tests/engine/agent/test_runner_v2.py",
    "tests/engine/catalog/test_catalog.py",
    "tests/engine/catalog/test_review.py",
    "tests/engine/connector/test_runners.py",
    "tests/engine/requests/test_speech.py::test_a_request_logs_one_line_with_its_id_and_no_prompt",
)
_TESTS = {
    "unit": Tests(
        ["pytest", "tests", "--ignore=tests/control_plane", "--ignore=tests/engine"], ensure_promtool
    ),
    "control-plane": Tests(["pytest", "tests/control_plane"], ensure_promtool),
    "oldest-kubernetes": Tests(
        ["pytest", "tests/control_plane"],
        ensure_promtool,
        {KUBERNETES_VARIABLE: OLDEST_KUBERNETES_VERSION},
        short=None,
        long=["-m", "not device_claims"],
    ),
    "engine": Tests([*_BESIDE_THE_ENGINE, "tests/engine", f"--ignore={_REVIEW}"], ensure_models),
    "engine-v0.32": Tests(
        _BESIDE_THE_ENGINE,
        ensure_every_engine,
        {VERSION_VARIABLE: EngineVersion.V0_32},
        short=_SHORT_ON_OTHER_ENGINE,
        long=["tests/engine", *(f"--ignore={path}" for path in _SHORT_ON_OTHER_ENGINE)],
    ),
    "scenarios": Tests(["pytest", "e2e/scenarios"], lifecycle.prepare),
}
_PARTS = ("lint", *_TESTS)
_SHORT_PARTS = ("lint", *(part for part, tests in _TESTS.items() if tests.short is not None))
# These run in turn beside the parts before them, which mostly wait. Their output is held back.
_EARLY_PARTS = ("engine", "engine-v0.32")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--soak", is_flag=True, help="Run the tests marked `soak`, in place of the others.")
def main(parts: Sequence[str], soak: bool) -> None:
    put_tools_on_path()
    offered = tuple(_TESTS) if soak else _SHORT_PARTS
    if others := set(parts) - set(offered):
        raise click.UsageError(f"{', '.join(others)} runs only under `make {'test' if soak else 'soak'}`.")
    parts = [part for part in offered if part in parts or not parts]
    began, outcomes = time.monotonic(), {}
    LOGS.mkdir(parents=True, exist_ok=True)
    # What later parts need is installed while earlier ones run.
    with ThreadPoolExecutor(len(_TESTS)) as pool, ThreadPoolExecutor(1) as beside:
        installs = {part: pool.submit(_TESTS[part].needs) for part in parts if part in _TESTS}
        run = partial(_run, installs=installs, soak=soak)

        def run_into_log(part: str) -> Outcome:
            with _log(part).open("w") as log:
                return run(part, output=log)

        is_early = parts[0] not in _EARLY_PARTS
        early = {
            part: beside.submit(run_into_log, part) for part in parts if is_early and part in _EARLY_PARTS
        }
        for part in parts:
            print(f"\n=== {part}", flush=True)
            if part in early:
                outcomes[part] = early[part].result()
                print(_log(part).read_text(), end="", flush=True)
            else:
                outcomes[part] = run(part, output=sys.stdout)

    total = Outcome(all(each.passed for each in outcomes.values()), round(time.monotonic() - began))
    print()
    for part, (passed, seconds) in [*outcomes.items(), ("total", total)]:
        print(f"{part:18}{seconds // 60:3} min {seconds % 60:2} s  {'ok' if passed else 'FAILED'}")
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
    tests = _TESTS[part]
    short = [*(tests.short or ()), "-m", "not soak", f"--timeout={_TEST_TIMEOUT_SECONDS}"]
    choice = tests.long if soak else short
    reports = ["--durations=10", f"--junit-xml={_results(part)}", "--override-ini=junit_family=legacy"]
    command, environment = [*tests.command, *choice, *reports], {**os.environ, **tests.variables}
    code = subprocess.call(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    return code == pytest.ExitCode.OK or (soak and code == pytest.ExitCode.NO_TESTS_COLLECTED)


def _log(part: str) -> Path:
    return LOGS / f"{part}.log"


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
