"""Checks what puts more work on one GPU: copies of a stage, and NVIDIA's Multi-Process Service."""

from collections.abc import Sequence

from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog import cards
from omni_operator.catalog.profile import Profile
from omni_operator.resolve.baseline import StageInput
from omni_operator.resolve.pipeline import StageGroup
from omni_operator.resolve.review import Review
from omni_worker.contract.plan import Implementation


def check_copies(
    spec: PipelineSpec,
    profile: Profile,
    stages: Sequence[StageInput],
    groups: Sequence[StageGroup],
    review: Review,
) -> None:
    gpus = {stage.name: len(stage.launch.devices) for group in groups for stage in group.stages}
    for stage in stages:
        path = f"{stage.path}.copies"
        if stage.copies == 1:
            _warn_of_lost_replicas(profile, stage, review)
        elif not profile.topology.may_have_copies(stage.base.topology):
            cause = f"is {stage.copies}, but only the last of several stages can have copies"
            review.refuse(path, cause, "Remove it, and raise the stage's engine.max_num_seqs or its replicas")
        elif gpus[stage.name] > 1:
            review.refuse(path, f"is {stage.copies}, but {stage.name} spans several GPUs", "Set it to 1")
        elif spec.connector.implementation is Implementation.ENGINE:
            review.refuse(
                path, "needs the worker's connector", "Set it to 1, or use implementation: Operator"
            )


def _warn_of_lost_replicas(profile: Profile, stage: StageInput, review: Review) -> None:
    entry, wanted = stage.entry, stage.base.replicas_in_file
    is_chosen = entry.gpus is not None or entry.replicas or entry.autoscaling or entry.copies
    if stage.base.replicas < wanted and not is_chosen:
        cause = f"{profile.name} has {wanted} replicas of {stage.name} that share GPUs, and pods cannot"
        cure = f"Expect {stage.base.replicas}, or give the stage its own gpus and replicas"
        review.warn("spec.profile", cause, cure)


def check_mps(profile: Profile, groups: Sequence[StageGroup], review: Review) -> None:
    for group in groups:
        runners = sum(stage.launch.copies for stage in group.stages if stage.launch.devices)
        own = next((stage.name for stage in group.stages if stage.spec.gpu and stage.spec.gpu.mps), None)
        path = f"spec.stages[name={own}].gpu.mps" if own else "spec.gpu.mps"
        if group.gpu.mps is None and profile.mps and runners > 1:
            cause = f"is not set, and the profile {profile.name} was tuned with MPS"
            review.warn(path, cause, "Set it to true, or to false to keep the lower throughput")
        elif not group.uses_mps:
            continue
        elif group.gpus > 1:
            review.refuse(path, f"is true, but {group.name} has {group.gpus} GPUs", "Set it to false there")
        elif cards.is_slice(name := group.gpu.resource_name or "") or name.endswith(".shared"):
            review.refuse(
                path, f"is true, but {name} is only a part of a GPU", "Remove it, or use whole GPUs"
            )
    if any(group.gpu.mps for group in groups) and not any(group.uses_mps for group in groups):
        cure = "Remove it, or use shareGpusWith or copies"
        review.warn("spec.gpu.mps", "does nothing, as no GPU has more than one model runner", cure)
