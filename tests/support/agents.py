"""Runs `omni-worker` as PID 1 of a process namespace, on a loopback address that stands for its pod's."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from e2e.waiting import eventually
from omni_worker.contract.report import Report
from omni_worker.engine.link import Mark

OMNI_WORKER = (sys.executable, "-c", "from omni_worker.main import main; main()")
AS_PID_1 = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *(["-r"] if os.getuid() else []))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Container:
    def __init__(self, directory, plan, *, role, stages, ip, head, command=OMNI_WORKER, env=None):
        self.ip = ip
        self.directory = Path(tempfile.mkdtemp(dir=directory, prefix=""))
        self.probes = f"http://{ip}:{free_port()}"
        (self.directory / "plan.json").write_text(plan.model_dump_json())
        flags = {
            "role": role,
            "stages": stages,
            "probe-port": self.probes.rpartition(":")[2],
            "plan": self.directory / "plan.json",
            "scratch-dir": self.directory,
            "termination-log": self.directory / "termination",
        }
        pod = {"POD_IP": ip, "POD_NAME": f"pod-{ip}", "OMNI_INSTANCE": "a", "OMNI_HEAD_HOST": head}
        with (self.directory / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [*AS_PID_1, *command, "run", *(f"--{name}={value}" for name, value in flags.items())],
                env=os.environ | pod | (env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def report(self):
        return Report.model_validate_json(requests.get(f"{self.probes}/report", timeout=10).content)

    def is_ready(self):
        return requests.get(f"{self.probes}/readyz", timeout=10).ok

    def wait_ready(self, timeout=60):
        def ready():
            if self._process.poll() is not None:
                raise RuntimeError(f"exited with {self._process.returncode}:\n{self.output()[-6000:]}")
            report = self.report()
            assert report.ready, report.obstacle
            return report

        return eventually(ready, timeout=timeout)

    def wait_obstacle(self, reason, timeout=60):
        def obstacle():
            found = self.report().obstacle
            assert found is not None
            assert found.reason == reason, found
            return found.message

        return eventually(obstacle, timeout=timeout)

    def metric(self, name, **labels):
        """The sum of the matching samples, or None if there is none."""
        text = requests.get(f"{self.probes}/metrics", timeout=10).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def output(self):
        return (self.directory / "log").read_text()

    def log(self):
        return [json.loads(line) for line in self.output().splitlines()]

    def termination_message(self):
        return (self.directory / "termination").read_text()

    def agent(self):
        return psutil.Process(self._process.pid).children()[0]

    def runner(self, stage):
        """Waits, because an orphan that the agent has yet to reap has no command line to read."""
        flag = f"--stage-id={stage}"
        return eventually(lambda: [child for child in self.agent().children() if flag in child.cmdline()])[0]

    def model_process(self, stage):
        """The one that runs the model. Its mark has the id that it has in the container."""
        inner_id = eventually(lambda: Mark.LOADED.read(self.directory / "omni-worker" / f"stage-{stage}"))
        return next(
            process
            for process in self.agent().children(recursive=True)
            if f"\t{inner_id}\nNSpgid" in Path(f"/proc/{process.pid}/status").read_text()
        )

    def terminate(self):
        self.agent().send_signal(signal.SIGTERM)

    def is_running(self):
        return self._process.poll() is None

    def wait(self, timeout=60):
        return self._process.wait(timeout)

    def kill(self):
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            self.agent().kill()
            # The agent is PID 1, so it ends only after every process that could still write a file.
            self._process.wait()
        self._process.kill()
        self._process.wait()
