"""`python -m e2e.engine COMMAND...` installs what is missing and runs the command beside the engine.

OMNI_TEST_ENGINE chooses the engine's version.
"""

import subprocess
import sys

from e2e.commands import SetupError
from e2e.engine.models import ensure_models
from e2e.engine.sandbox import engine_environment, sandboxed
from e2e.paths import put_tools_on_path

put_tools_on_path()
try:
    ensure_models()
except SetupError as error:
    sys.exit(str(error))
if command := sys.argv[1:]:
    sys.exit(subprocess.call(sandboxed(*command), env=engine_environment()))
