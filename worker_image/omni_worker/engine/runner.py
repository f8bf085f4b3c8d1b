"""`python -m omni_worker.engine.runner ARGS` is `vllm-omni ARGS`, with the hooks in place from the start.

The engine is imported at once, while the agent may still be fetching the weights.
"""

import os
import sys
from typing import Final

from omni_worker.contract.plan import Server
from omni_worker.engine import fork_server, plugin, preload, warm
from omni_worker.engine.link import SERVER_VARIABLE, Mark, runtime_dir

_MODEL_ARGUMENT: Final = 2

# Children that the engine spawns import this module again, which hooks them before their first handshake.
plugin.register()


def main() -> None:
    server = os.environ.get(SERVER_VARIABLE)
    warm.leave_cuda_alone()
    preload.import_all([*preload.OF_ANY_RUNNER, *(preload.OF_A_HEAD if server else ())])
    if not warm.obstacle():
        warm.import_if_harmless(preload.of_the_model_process())
    if obstacle := warm.obstacle():
        print(f"WARNING Each process will import the engine for itself, which is slower: {obstacle}")
        Mark.IMPORTED.write(runtime_dir())
    else:
        warm.fork_launchers()
        fork_server.start()
    sys.argv[_MODEL_ARGUMENT] = Mark.CLEARED.wait(runtime_dir())
    if server:
        from omni_worker.engine.head import Head

        Head(Server.model_validate_json(server)).install()

    from vllm_omni.entrypoints.cli.main import main as run_engine

    run_engine()


if __name__ == "__main__":
    main()
