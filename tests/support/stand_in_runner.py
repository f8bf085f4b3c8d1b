"""A model runner with no engine, for testing supervision. It speaks `omni_worker.engine.link`.

`run ...` is `omni-worker run` with this file for its engine. Files in $STAND_IN_DIR steer it:
`requests` holds a count of requests in flight on every replica, `hold-<stage id>` keeps a stage loading, and
`hang` keeps a launcher from returning when its model's process has ended.
"""

import dataclasses
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

from omni_worker.contract.plan import MASTER_PORT
from omni_worker.engine import warm
from omni_worker.engine.link import HEAD_SOCKET, Api, HeadOrders, HeadState, Mark, Replica, runtime_dir
from omni_worker.engine.runner_hooks import launch_again_when_unloaded

STEERING = Path(os.environ["STAND_IN_DIR"])
POD_IP = os.environ["POD_IP"]


def run_agent():
    from omni_worker import main
    from omni_worker.agent import settings

    load = settings.load_settings
    changes = {
        "engine_command": (sys.executable, __file__),
        "shared_memory_dir": Path(os.environ["STAND_IN_SHM"]),
    }
    settings.load_settings = lambda *args, **kwargs: dataclasses.replace(load(*args, **kwargs), **changes)
    main.main()


def wait_until(condition):
    while not (value := condition()):
        time.sleep(0.05)
    return value


def serve(server_class, address, on_line):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                self.wfile.write(on_line(line).encode() + b"\n")

    server_class.allow_reuse_address = True
    threading.Thread(target=server_class(address, Handler).serve_forever, daemon=True).start()


def run_head():
    replicas, started = {}, threading.Event()

    def register(line):
        replica = Replica.model_validate_json(line)
        replicas[replica.address] = replica
        return ""

    def follow(line):
        for address in HeadOrders.model_validate_json(line).evict:
            replicas.pop(address, None)
        listed = list(replicas.values())
        if {replica.stage for replica in listed if replica.attached} == {0, 1}:
            started.set()
        requests = int((STEERING / "requests").read_text() or 1)
        return HeadState(
            listening=True,
            routing=started.is_set(),
            api=Api(requests=requests) if started.is_set() else None,
            replicas=[each.model_copy(update={"bound": requests}) for each in listed],
            requests=requests,
        ).model_dump_json()

    serve(socketserver.ThreadingTCPServer, (POD_IP, MASTER_PORT), register)
    serve(socketserver.UnixStreamServer, str(runtime_dir() / HEAD_SOCKET), follow)


def tell(head, replica):
    with socket.create_connection((head, MASTER_PORT)) as connection:
        connection.sendall(replica.model_dump_json().encode() + b"\n")
        connection.recv(1)


def run_runner():
    stage = int(next(word for word in sys.argv if word.startswith("--stage-id=")).partition("=")[2])
    if warm.obstacle():
        Mark.IMPORTED.write(runtime_dir())
    else:
        warm.fork_launchers()
    Mark.CLEARED.wait(runtime_dir())
    print(f"INFO says {os.environ.get('SAYS')}")
    if error := os.environ.get("FAILS_WITH"):
        sys.exit(print(error))
    # Its parent ends at once, which leaves it to PID 1.
    subprocess.run(["setsid", "--fork", "true"], check=True)
    if "--headless" in sys.argv:
        launch_again_when_unloaded(launch_headless, stage=stage)
    else:
        run_head()
        launch(POD_IP, stage)


def launch_headless(stage):
    Mark.WAITING.write(runtime_dir())
    launch(Mark.ADMITTED.wait(runtime_dir()), stage)


def launch(head, stage):
    model = subprocess.Popen(["sleep", "infinity"])
    replica = Replica(stage=stage, address=os.urandom(4).hex())
    tell(head, replica)
    Mark.REGISTERED.write(runtime_dir(), replica.address)
    wait_until(lambda: not (STEERING / f"hold-{stage}").exists())
    Mark.LOADED.write(runtime_dir(), str(model.pid))
    tell(head, replica.model_copy(update={"attached": True}))
    if survived := os.environ.get("SURVIVES"):
        print(survived)
    model.wait()
    wait_until(lambda: not (STEERING / "hang").exists())


if __name__ == "__main__":
    run_agent() if sys.argv[1] == "run" else run_runner()
