"""`kubectl omni scale` and `restart`."""

import json
from datetime import UTC, datetime

import click

from omni_operator.api.base import GROUP
from omni_operator.api.labels import RESTART_ANNOTATION
from omni_operator.api.names import stage_name
from omni_operator.api.parse import PIPELINE_KIND
from omni_operator.api.status import ConditionType
from omni_operator.cli.errors import CommandError, ForbiddenError
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.pipelines import PIPELINES, STAGES, Pipeline
from omni_operator.cli.terminal import count, warn


def scale_instances(kubectl: Kubectl, pipeline: Pipeline, replicas: int) -> None:
    before = pipeline.spec["replicas"]
    # An HPA leaves a count of 0 alone, so that is how an autoscaled pipeline is stopped and started.
    if replicas and before and pipeline.spec.get("autoscaling"):
        raise CommandError(
            f"the autoscaler of {pipeline.name} would undo this. "
            "Change minReplicas or maxReplicas in spec.autoscaling."
        )
    if not pipeline.spec.get("autoscaling"):
        _refuse_under_autoscaler(kubectl, PIPELINE_KIND, pipeline.name, idle=not (replicas and before))
    _scale(kubectl, PIPELINES, pipeline.name, replicas)
    click.echo(f"{pipeline.name} scaled from {before} to {count(replicas, 'instance')}")
    if pipeline.replicas_were_applied:
        warn("the applied manifest sets spec.replicas, so applying it again resets the count.")
    _warn_if_suspended(pipeline)


def scale_stage(kubectl: Kubectl, pipeline: Pipeline, spelling: str, replicas: int) -> None:
    omni_stage = scalable_omni_stage(pipeline, spelling, replicas)
    _refuse_under_autoscaler(kubectl, "OmniStage", omni_stage, idle=False)
    _scale(kubectl, STAGES, omni_stage, replicas)
    stages = " and ".join(_group(pipeline, stage_name(spelling)))
    click.echo(f"{stages} of {pipeline.name} scaled to {count(replicas, 'replica')} per instance")
    _warn_if_suspended(pipeline)


def scalable_omni_stage(pipeline: Pipeline, spelling: str, replicas: int) -> str:
    """The OmniStage to scale. Raises CommandError if the stage cannot be scaled by hand."""
    stage = pipeline.stage(spelling)
    host = pipeline.stage(stage.shares_gpus_with or stage.name)
    if not host.omni_stage:
        raise CommandError(
            f"an instance of {pipeline.name} is one pod, so its stages do not scale apart. "
            "Leave out --stage to scale instances."
        )
    if host is not stage:
        raise CommandError(
            f"{stage.name} shares the GPUs of {host.name}, and scales with it. "
            f"Use --stage {host.name}, or give {stage.name} `gpus` of its own in the spec."
        )
    if not replicas:
        raise CommandError(
            "an instance needs a replica of every stage. To stop the pipeline, leave out --stage."
        )
    for index, entry in enumerate(pipeline.spec.get("stages", [])):
        if stage_name(entry["name"]) not in _group(pipeline, host.name):
            continue
        if entry.get("autoscaling"):
            raise CommandError(
                f"the autoscaler of {stage.name} would undo this. "
                f"Change minReplicas or maxReplicas in spec.stages[{index}].autoscaling."
            )
        if entry.get("replicas"):
            raise CommandError(
                f"spec.stages[{index}].replicas fixes {stage.name} at {entry['replicas']}, so the operator "
                "would undo this. Change that field, or remove it to scale by command."
            )
    return host.omni_stage


def restart_instances(kubectl: Kubectl, pipeline: Pipeline) -> None:
    if pipeline.spec.get("suspend"):
        raise CommandError(
            f"{pipeline.name} is suspended, so nothing would restart. Unset spec.suspend first."
        )
    patch = {"metadata": {"annotations": {RESTART_ANNOTATION: datetime.now(UTC).isoformat()}}}
    flags = f"--namespace={pipeline.namespace}", "--type=merge", "--field-manager=kubectl-omni"
    kubectl.run("patch", PIPELINES, pipeline.name, *flags, f"--patch={json.dumps(patch)}")
    follow = kubectl.suggestion("omni", "status", pipeline.name, "--watch", namespace=pipeline.namespace)
    click.echo(f"{pipeline.name} restarted. To follow the rollout:\n  {follow}")
    if pipeline.holds(ConditionType.STALLED):
        warn(f"{pipeline.name} is Stalled, and a restart may not cure that. Its status says why.")


def _group(pipeline: Pipeline, host: str) -> list[str]:
    return [stage.name for stage in pipeline.status.stages if host in (stage.name, stage.shares_gpus_with)]


def _scale(kubectl: Kubectl, resource: str, name: str, replicas: int) -> None:
    kubectl.run("scale", resource, name, f"--namespace={kubectl.namespace}", f"--replicas={replicas}")


def _refuse_under_autoscaler(kubectl: Kubectl, kind: str, name: str, *, idle: bool) -> None:
    """Raises if an autoscaler would undo the scale. `idle`: it is to or from 0, which only KEDA undoes."""
    try:
        autoscalers = kubectl.find("horizontalpodautoscalers.autoscaling")
    except ForbiddenError:
        warn("you may not list autoscalers, so one of them may undo this.")
        return
    for autoscaler in autoscalers:
        target, metadata = autoscaler["spec"]["scaleTargetRef"], autoscaler["metadata"]
        if (target["kind"], target["name"]) != (kind, name) or GROUP not in target.get("apiVersion", ""):
            continue
        owners = [owner for owner in metadata.get("ownerReferences", []) if owner["kind"] == "ScaledObject"]
        if owners or not idle:
            what = f"ScaledObject {owners[0]['name']}" if owners else f"autoscaler {metadata['name']}"
            raise CommandError(f"the {what} would undo this. Change its limits, or delete it first.")


def _warn_if_suspended(pipeline: Pipeline) -> None:
    if pipeline.spec.get("suspend"):
        warn(f"{pipeline.name} is suspended, so nothing changes until spec.suspend is unset.")
