"""What every command for a GPU machine does first: it enters a sandbox, and makes its checkpoints."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import click

from e2e.commands import SetupError, run
from e2e.engine.sandbox import CPU_VARIABLES, HOST_ADDRESS, sandboxed
from e2e.paths import MODELS

_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "VLLM_HOST_IP": HOST_ADDRESS,
    "VLLM_NO_USAGE_STATS": "1",
}
sandboxed_option = click.option("--sandboxed", "is_sandboxed", is_flag=True, hidden=True)


def run_again_sandboxed(module: str, *arguments: str, on_cpu: bool) -> NoReturn:
    again = [sys.executable, "-m", module, *sys.argv[1:], *arguments, "--sandboxed"]
    variables = os.environ | _VARIABLES | (CPU_VARIABLES if on_cpu else {})
    sys.exit(subprocess.call(sandboxed(*again), env=variables))


def gpu_in_words() -> str:
    return run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").stdout.partition(
        "\n"
    )[0]


@contextmanager
def workplace(checkpoints: Sequence[str], logs: Path) -> Iterator[Path]:
    """A directory that the pods' user can read, with these checkpoints under `models`."""
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="") as name:
        models = Path(name, "models")
        models.mkdir()
        made = [checkpoint for checkpoint in checkpoints if (MODELS / checkpoint).exists()]
        for checkpoint in made:
            (models / checkpoint).symlink_to(MODELS / checkpoint)
        try:
            if missing := [checkpoint for checkpoint in checkpoints if checkpoint not in made]:
                run(sys.executable, "-m", "e2e.gpu.checkpoints", models, *missing)
            run("chmod", "-R", "a+rX", name)
            yield Path(name)
        except (SetupError, AssertionError) as error:
            raise click.ClickException(f"{error}\nThe logs are in {logs}.") from error
