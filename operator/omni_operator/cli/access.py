"""Reaching a pipeline's API from outside the cluster: a head that serves, a tunnel to it, and a key."""

import base64
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NamedTuple

from omni_operator.cli.errors import CommandError, ForbiddenError
from omni_operator.cli.kubectl import Kubectl, failure
from omni_operator.cli.pipelines import Pipeline, Pod, find_pods

STANDARD_STREAM: Final = Path("-")
_KEY_VARIABLE: Final = "OMNI_API_KEY"
_FORWARDING: Final = re.compile(rb"Forwarding from 127\.0\.0\.1:(\d+)")


class Door(NamedTuple):
    """What a port is forwarded to: a head, or a router."""

    target: str
    port: int
    instance: str | None = None
    router: str | None = None


def serving_head(kubectl: Kubectl, pipeline: Pipeline, instance: str | None) -> Pod:
    for pod in find_pods(kubectl, pipeline):
        if pod.is_head and pod.ready and instance in (None, pod.instance):
            return pod
    which = "no instance" if instance is None else f'no instance "{instance}"'
    status = kubectl.suggestion("omni", "status", pipeline.name, namespace=pipeline.namespace)
    raise CommandError(f"{pipeline.name} has {which} that serves. `{status}` says why.")


def api_key(kubectl: Kubectl, pipeline: Pipeline, file: Path | None) -> str | None:
    reference = pipeline.spec.get("apiKeySecretRef") or pipeline.spec.get("apiKeysSecretRef")
    if file:
        key = sys.stdin.buffer.read() if file == STANDARD_STREAM else file.read_bytes()
    elif os.environ.get(_KEY_VARIABLE):
        key = os.fsencode(os.environ[_KEY_VARIABLE])
    elif reference:
        key = _read_secret(kubectl, reference["name"], reference.get("key"))
    else:
        return None
    if not re.fullmatch(rb"[ -~]+", key.strip()):
        raise CommandError("the API key is not one line of ASCII text.")
    return key.strip().decode()


def _read_secret(kubectl: Kubectl, name: str, key: str | None) -> bytes:
    """Of a Secret with an entry for each caller, `default` is taken, or else the first."""
    cure = f"Give the API key in ${_KEY_VARIABLE} or with --api-key-file."
    try:
        entries = kubectl.get("secrets", name).get("data") or {}
    except ForbiddenError:
        raise CommandError(f"you may not read the Secret {name}. {cure}") from None
    if key is None:
        filled = (entry for entry, value in entries.items() if base64.b64decode(value).strip())
        key = min(filled, key=lambda entry: (entry != "default", entry), default="default")
    if key not in entries:
        raise CommandError(f"the Secret {name} has no key {key}. {cure}")
    return base64.b64decode(entries[key])


@contextmanager
def port_forward(kubectl: Kubectl, door: Door) -> Iterator[int]:
    words = door.target, f":{door.port}", "--address=127.0.0.1", f"--namespace={kubectl.namespace}"
    with (
        tempfile.TemporaryFile() as complaints,
        kubectl.start("port-forward", *words, stderr=complaints) as run,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            found = next(filter(None, map(_FORWARDING.match, run.stdout or ())), None)
            if not found:
                run.wait()
                complaints.seek(0)
                raise failure(complaints.read())
            # kubectl prints a line for each connection, and would stop at a full pipe.
            reader.submit(deque, run.stdout or (), maxlen=0)
            yield int(found[1])
        finally:
            run.kill()
