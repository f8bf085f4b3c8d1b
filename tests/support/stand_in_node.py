"""Real agents on loopback addresses, around a stand-in for the engine."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

from tests.support.agents import Container
from tests.support.launch_plans import plan_of

_RUNNER = Path(__file__).with_name("stand_in_runner.py")
_SUBNETS = itertools.count(1)


class Node:
    def __init__(self, directory, python):
        self.command = (str(python), str(_RUNNER))
        self.directory = directory
        self.shm = directory / "shm"
        self.shm.mkdir()
        self.containers = []
        self._subnet = f"127.77.{next(_SUBNETS)}"
        self.hold_requests(0)

    def hold_requests(self, count):
        (self.directory / "requests").write_text(str(count))

    def start(self, role, stages, plan=None, **env):
        ip = f"{self._subnet}.{2 if role == 'head' else len(self.containers) + 3}"
        env = {"STAND_IN_DIR": str(self.directory), "STAND_IN_SHM": str(self.shm)} | env
        where = {"ip": ip, "head": f"{self._subnet}.2", "command": self.command, "env": env}
        self.containers.append(
            Container(self.directory, plan or plan_of(), role=role, stages=stages, **where)
        )
        return self.containers[-1]

    def start_instance(self, **env):
        head, worker = self.start("head", "talker", **env), self.start("worker", "vocoder", **env)
        head.wait_ready()
        worker.wait_ready()
        return head, worker


@contextlib.contextmanager
def stand_in_node(python=sys.executable):
    """The agents are the `omni_worker` that this Python has."""
    # Not under tmp_path: a socket's path is limited to 108 bytes.
    with tempfile.TemporaryDirectory() as directory:
        node = Node(Path(directory), python)
        try:
            yield node
        finally:
            for container in node.containers:
                container.kill()
                print(container.output())
