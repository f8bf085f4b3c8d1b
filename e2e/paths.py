"""Where things are. All that is installed, built or running lives under the git-ignored `.local/`."""

import os
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Keeps the clusters of two clones apart.
CLONE_ID = f"{zlib.crc32(bytes(ROOT)):08x}"
CRDS = ROOT / "crds"
CHART = ROOT / "charts" / "omni-operator"
REQUIREMENTS = ROOT / "requirements"
DEV_BIN = ROOT / ".venv" / "bin"

LOCAL = ROOT / ".local"
TOOLS = LOCAL / "tools"
MODELS = LOCAL / "models"
IMAGES = LOCAL / "images"
CLUSTER = LOCAL / "cluster"
LOGS = LOCAL / "logs"


def put_tools_on_path() -> None:
    """The running environment's commands come first, so that the engine's tests get the engine's."""
    ours = [str(Path(sys.executable).parent), str(DEV_BIN), str(TOOLS / "bin")]
    others = [*os.environ["PATH"].split(os.pathsep), "/usr/sbin", "/sbin"]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*ours, *others]))
