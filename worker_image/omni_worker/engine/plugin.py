"""The entry point that every engine process loads.

It does nothing in an engine that `omni-worker` did not start. Otherwise it patches each engine module
as that module is imported, so no process pays for a module that it never uses.
"""

import functools
import os
import sys

from omni_worker.engine import version
from omni_worker.engine.link import ALLOW_OTHER_ENGINE_VARIABLE, RUNTIME_DIR_VARIABLE
from omni_worker.engine.patching import patch_on_import


def register() -> None:
    if RUNTIME_DIR_VARIABLE in os.environ:
        _install()


@functools.cache
def _install() -> None:
    if ALLOW_OTHER_ENGINE_VARIABLE not in os.environ and (problem := version.problem(version.installed())):
        sys.exit(problem)

    from omni_worker.engine import (
        connector_hooks,
        differences,
        diffusion_faults,
        inspection,
        last_words,
        lost_payloads,
        quiet,
        runner_hooks,
        steps,
    )

    modules = (
        connector_hooks,
        diffusion_faults,
        inspection,
        last_words,
        lost_payloads,
        quiet,
        runner_hooks,
        steps,
    )
    for hooks in modules:
        patch_on_import(hooks.PATCHES)
    patch_on_import(differences.patches())
