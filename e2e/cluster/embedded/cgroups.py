"""A cgroup for each node, under version 1 or 2, which the node then sees as the root."""

import json
from pathlib import Path

from e2e.commands import run
from e2e.paths import CLONE_ID, CLUSTER
from e2e.waiting import eventually

_MOUNT = Path("/sys/fs/cgroup")
# Recorded, because whoever removes the cluster may be in another cgroup than whoever started it.
_RECORD = CLUSTER / "cgroups.json"
# That of four processes, under version 1 and 2. By default a whole node competes as one.
_CPU_WEIGHTS = {"cpu.shares": 4096, "cpu.weight": 400}


def is_unified() -> bool:
    return (_MOUNT / "cgroup.controllers").exists()


def create(node: str) -> list[Path]:
    name = f"omni-{CLONE_ID}-{node}"
    if is_unified():
        # Only the root may both hold processes and hand controllers down, so ours cannot be the parent.
        parents = [_MOUNT]
        _delegate(_MOUNT)
    else:
        parents = [_MOUNT / _directory(controllers) / own.lstrip("/") for controllers, own in _hierarchies()]
    groups = [parent / name for parent in parents]
    _RECORD.write_text(json.dumps([*_recorded(), *map(str, groups)]))
    for group in groups:
        group.mkdir(exist_ok=True)
        # Under version 1, a cpuset admits no process until it has CPUs and memory.
        if not is_unified() and (group / "cpuset.cpus").exists():
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((group.parent / setting).read_text())
        for setting, weight in _CPU_WEIGHTS.items():
            if (group / setting).exists():
                (group / setting).write_text(str(weight))
    return groups


def remove_all() -> None:
    def remove(group: Path) -> bool:
        for child in filter(Path.is_dir, group.iterdir()):
            remove(child)
        group.rmdir()
        return True

    eventually(lambda: all(remove(group) for group in map(Path, _recorded()) if group.exists()))


def remount_sys() -> None:
    """Inside a node: a /sys that shows the node's own links and cgroups."""
    unified, hierarchies = is_unified(), _hierarchies()
    # Lazily, because the command that polls the node for containerd may have a file of /sys open.
    run("umount", "--lazy", "/sys")
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    if unified:
        run("mount", "-t", "cgroup2", "cgroup2", _MOUNT)
        (_MOUNT / "init").mkdir()
        for pid in (_MOUNT / "cgroup.procs").read_text().split():
            (_MOUNT / "init" / "cgroup.procs").write_text(pid)
        _delegate(_MOUNT)
        return
    run("mount", "-t", "tmpfs", "-o", "mode=755", "cgroups", _MOUNT)
    for controllers, _ in hierarchies:
        directory = _MOUNT / _directory(controllers)
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        directory.mkdir()
        run("mount", "-t", "cgroup", "-o", options, "cgroup", directory)
        for controller in controllers.split(",") if "," in controllers else ():
            (_MOUNT / controller).symlink_to(directory.name)


def _delegate(group: Path) -> None:
    available = (group / "cgroup.controllers").read_text().split()
    (group / "cgroup.subtree_control").write_text(" ".join(f"+{controller}" for controller in available))


def _hierarchies() -> list[tuple[str, str]]:
    """Version 1: the controllers of each mounted hierarchy, and this process's place in it."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [(names, own) for _, names, own in rows if names and (_MOUNT / _directory(names)).exists()]


def _directory(controllers: str) -> str:
    return controllers.removeprefix("name=")


def _recorded() -> list[str]:
    return list(json.loads(_RECORD.read_text())) if _RECORD.exists() else []
