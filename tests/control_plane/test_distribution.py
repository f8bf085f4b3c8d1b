"""The package as a user gets it: outside the checkout, with only the dependencies that it declares."""

import json
import shutil
import sys

import pytest
import requests

from e2e.commands import run
from e2e.paths import REQUIREMENTS, ROOT, TOOLS
from e2e.waiting import eventually
from tests.support.launch_plans import plan_of
from tests.support.operator_fixtures import api, kubelet  # noqa: F401
from tests.support.operator_process import OperatorProcess
from tests.support.pipelines import Pipeline, pipeline_manifest
from tests.support.router_process import member_for, routing
from tests.support.stand_in_node import stand_in_node


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false")
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "--message=Test"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module", params=["wheel", "git"])
def source(request, repository, tmp_path_factory):
    if request.param == "git":
        return f"git+{repository.as_uri()}"
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    [wheel] = folder.glob("*.whl")
    return wheel.as_uri()


def install(folder, requirement, *flags):
    """Returns the folder that holds the installed commands."""
    environment, pins = folder / "environment", REQUIREMENTS / "dev.txt"
    run("uv", "venv", "--python", sys.executable, environment)
    run(
        "uv",
        "pip",
        "install",
        "--python",
        environment,
        "--constraints",
        pins,
        *flags,
        requirement,
        cwd=folder,
    )
    return environment / "bin"


@pytest.mark.usefixtures("kubelet")
def test_the_plugin_and_the_operator_work(source, api, kubectl, tmp_path):  # noqa: F811
    commands = install(tmp_path, f"omni-operator @ {source}")

    def omni(*arguments, stdin=""):
        environment = kubectl.environment | {"PATH": f"{commands}:{TOOLS / 'bin'}", "PYTHONPATH": ""}
        return run("kubectl", "omni", *arguments, stdin=stdin, env=environment, cwd=tmp_path).stdout

    manifest = json.dumps(pipeline_manifest(kubectl.namespace, "demo"))
    assert "kind: Deployment" in omni("render", "-f", "-", stdin=manifest)
    assert not list(commands.parent.glob("lib/*/site-packages/torch"))

    scope = f"--namespace={kubectl.namespace}"
    with OperatorProcess(kubectl.kubeconfig, tmp_path / "operator.log", scope, commands=commands):
        Pipeline(api, kubectl.namespace).create().settle()
    assert "code2wav" in omni("status", "demo", scope)


def test_the_worker_and_the_router_work(source, tmp_path, monkeypatch):
    """The engine is a stand-in here. The scenarios run the real one under the wheel in the worker image."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (excluded := tmp_path / "excluded.txt").write_text("torch")
    commands = install(tmp_path, f"omni-operator[worker] @ {source}", f"--excludes={excluded}")
    assert "--stages" in run(commands / "omni-worker", "run", "--help").stdout

    with stand_in_node(commands / "python") as node:
        head, worker = node.start_instance()
        member = member_for(plan_of(), head)
        with routing(member, "127.78.0.1", program=[commands / "omni-router"]) as router:
            assert requests.get(f"{router.url}/health", timeout=30).ok
            worker.kill()
            eventually(lambda: router.has_gauge("ready_instances", 0))
