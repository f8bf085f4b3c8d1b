"""The `omni-router` command as a process, on a loopback address that stands for its pod's."""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from e2e.waiting import eventually
from omni_router.contract import DEMAND_PATH, Demand, Demands, Member, Table
from omni_worker.contract.plan import PROBE_PORT
from omni_worker.contract.report import METRICS_PATH

MEMBER_PORT = 10_000
# A real head takes the default port on every address.
_SHARED_PORT = 8080
_COMMAND = (sys.executable, "-c", "from omni_router.main import main; main()")


@dataclass(frozen=True)
class RouterProcess:
    address: str
    member: Member
    process: psutil.Process

    @property
    def url(self) -> str:
        """The pipeline's own address."""
        return f"http://{self.address}:{self.member.port}"

    def demand(self) -> Demand:
        return Demands.model_validate_json(self._read(DEMAND_PATH)).members[self.member.name]

    def has_gauge(self, name: str, value: int) -> bool:
        return f'omni_router_{name}{{omnipipeline="{self.member.name}"}} {value}.0' in self._read(
            METRICS_PATH
        )

    def _read(self, path: str) -> str:
        return requests.get(f"http://{self.address}:{PROBE_PORT}{path}", timeout=30).text


def member_for(plan, head, **fields):
    """For a head of `tests.support.engine_pods`."""
    return Member(
        name=plan.pipeline,
        port=MEMBER_PORT,
        hosts=(head.ip,),
        report_port=int(head.probes.rpartition(":")[2]),
        identity=plan.server.peers_host or plan.pipeline,
        models=plan.server.served_model_names,
        key_dirs=plan.server.key_dirs,
        **fields,
    )


@contextlib.contextmanager
def routing(member, address, *flags, program=_COMMAND):
    """Yields once the router counts a ready instance at each of the member's hosts."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+") as log:
        table = Path(directory, "table.json")
        table.write_text(Table(members=(member,)).model_dump_json())
        command = [*program, f"--table={table}", f"--address={address}", f"--port={_SHARED_PORT}", *flags]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            router = RouterProcess(address, member, psutil.Process(process.pid))
            try:
                eventually(lambda: router.has_gauge("ready_instances", len(member.hosts)))
                yield router
            except BaseException:
                print(Path(log.name).read_text()[-6000:])
                raise
            finally:
                process.kill()
