"""The engine's own all-in-one run of the demo's model, with nothing of ours in it: the audio to match.

Run beside the engine. It writes `whole.pcm`, `streamed.pcm` and `start-seconds` into the directory that it
is given.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from e2e.commands import SetupError
from e2e.engine.install import CHOSEN
from e2e.engine.models import QWEN3_TTS
from e2e.engine.sandbox import HOST_ADDRESS
from e2e.paths import MODELS
from e2e.support.api import Api
from e2e.support.manifests import speech
from e2e.waiting import eventually
from omni_worker.engine import inspection

_PORT = 8000
_START_TIMEOUT_SECONDS = 420


def main(directory: Path) -> None:
    spec = speech("reference")["spec"]
    deploy_file = directory / "deploy.yaml"
    # The engine itself lays the demo's settings over its bundled profile.
    overlay = {
        "base_config": str(CHOSEN.site_packages / "vllm_omni" / "deploy" / f"{spec['profile']}.yaml"),
        "stages": [{"stage_id": number, **stage["engine"]} for number, stage in enumerate(spec["stages"])],
        **spec["engine"],
    }
    deploy_file.write_text(yaml.safe_dump(overlay))
    flags = ["--omni", f"--deploy-config={deploy_file}", f"--host={HOST_ADDRESS}", f"--port={_PORT}"]
    # The engine's cache knows the models, as our image does.
    shutil.copytree(inspection.folder(), directory / "modelinfos")
    os.environ["VLLM_CACHE_ROOT"], began = str(directory), time.monotonic()
    server = subprocess.Popen(["vllm-omni", "serve", str(MODELS / QWEN3_TTS), *flags])
    api = Api(f"http://{HOST_ADDRESS}:{_PORT}")

    def healthy() -> bool:
        if server.poll() is not None:
            raise SetupError(f"The engine exited with {server.returncode}")
        return api.get("/health").ok

    try:
        eventually(healthy, _START_TIMEOUT_SECONDS)
        (directory / "start-seconds").write_text(str(time.monotonic() - began))
        (directory / "whole.pcm").write_bytes(api.speak())
        (directory / "streamed.pcm").write_bytes(api.speak(stream=True))
    finally:
        server.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
