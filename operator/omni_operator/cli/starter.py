"""`kubectl omni init`: a manifest that is valid as it is, and with any `# key:` block switched on."""

import re
from pathlib import PurePosixPath

from omni_operator.api.base import API_VERSION, Manifest
from omni_operator.api.documents import dump_documents
from omni_operator.api.names import child_name
from omni_operator.api.parse import PIPELINE_KIND, parse_pipeline
from omni_operator.api.problems import InvalidSpecError
from omni_operator.cli.errors import CommandError
from omni_operator.cli.layout import describe_layout, instance_gpus
from omni_operator.cli.manifests import refusal
from omni_operator.cli.serialize import show_text
from omni_operator.cli.terminal import count, warn
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_operator.resolve.resolver import resolve
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion

_EVERY_PIPELINE = """
  ## Instances: whole copies of the pipeline behind one Service. Leave it out to scale by command or HPA.
  # replicas: 2

  ## Which GPUs will do, by the labels of GPU Feature Discovery.
  # gpu:
  #   minMemory: 40Gi

  ## A key that callers must send as a bearer token.
  # apiKeySecretRef: {name: api-key, key: key}

  ## By default an edit starts a new instance before it stops an old one, which takes spare GPUs.
  ## With none to spare, stop first:
  # rollout: {maxSurge: 0, maxUnavailable: 1}
"""
_FROM_THE_HUB = """
  ## A claim that keeps the weights, so that they are fetched once and not by every pod.
  # cache:
  #   models: {claimName: model-cache}

  ## The hub token, if the model is gated.
  # hubTokenSecretRef: {name: hub-token, key: token}
"""
_SEVERAL_PODS = """
  ## By default each stage has a pod, and they meet in one node's shared memory, which takes hostIPC.
  ## Under Pod Security `baseline` or `restricted`, put them in one pod. To span nodes: `type: Mooncake`.
  # connector:
  #   type: SharedMemory
  #   sharedMemory: {scope: Pod}
"""


def show_starter(
    model: str,
    *,
    profile: str | None,
    name: str | None,
    namespace: str | None,
    engine_version: EngineVersion = DEFAULT_ENGINE,
) -> None:
    manifest: Manifest = {
        "apiVersion": API_VERSION,
        "kind": PIPELINE_KIND,
        "metadata": {"name": name or _name_for(model)} | ({"namespace": namespace} if namespace else {}),
        "spec": {"model": model, "engineVersion": engine_version.value}
        | ({"profile": profile} if profile else {}),
    }
    try:
        resolved = resolve(parse_pipeline(manifest))
    except InvalidSpecError as error:
        hint = "Give a profile with --profile. `kubectl omni models -o wide` lists them."
        about_profile = any(problem.field in ("spec.model", "spec.profile") for problem in error.problems)
        message = refusal("cannot write a valid manifest", error).replace(
            "set spec.engineVersion:", "pass --engine-version"
        )
        raise CommandError(f"{message}\n{hint}" if about_profile else message) from None
    for warning in resolved.warnings:
        warn(warning)
    show_text(starter_text(manifest, resolved))


def starter_text(manifest: Manifest, resolved: ResolvedPipeline) -> str:
    need = f"{count(instance_gpus(resolved), 'GPU')} ({describe_layout(resolved)})"
    model = PurePosixPath(resolved.spec.model)
    return "".join(
        [
            f"## An instance takes {need}, by the engine's profile {resolved.profile}.\n",
            "## This is whole as it is. Remove the `# ` from a block to use it, and check the result with\n",
            "## `kubectl omni validate -f`. `kubectl explain omnipipeline.spec` has every field.\n",
            dump_documents([manifest]),
            _volume(model) if model.is_absolute() else _FROM_THE_HUB,
            _stages(resolved),
            "" if resolved.one_pod else _SEVERAL_PODS,
            _EVERY_PIPELINE,
        ]
    )


def _name_for(model: str) -> str:
    return child_name(re.sub(r"[^a-z0-9]+", "-", PurePosixPath(model).name.lower()).strip("-") or "pipeline")


def _volume(model: PurePosixPath) -> str:
    mount = model.parent if model.parent.name else model
    block = dump_documents([{"modelVolume": {"claimName": "models", "mountPath": str(mount)}}])
    return "\n  ## The claim that holds the weights, unless they are in the image.\n" + _switched_off(block)


def _stages(resolved: ResolvedPipeline) -> str:
    lines = ["stages:"]
    for group in resolved.groups:
        for stage in group.stages:
            lines.append(f"  - name: {stage.name}  # {stage.launch.kind}")
            if stage.name == group.name:
                lines.append(f"    gpus: {group.gpus}")
            else:
                lines.append(f"    shareGpusWith: {group.name}")
            if len(stage.launch.devices) < group.gpus:
                lines.append(f"    gpuIndices: {list(stage.launch.devices)}")
            lines.append(f"    engine: {{max_num_seqs: {stage.capacity}}}")
    return (
        "\n  ## The stages as the profile has them. `engine` takes the keys of the engine's deploy file.\n"
        "  ## A stage with its own `gpus` can also have `replicas: 2` or `autoscaling: {maxReplicas: 4}`.\n"
    ) + _switched_off("\n".join(lines))


def _switched_off(block: str) -> str:
    return "".join(f"  # {line}\n" for line in block.splitlines())
