"""A pipeline with nothing left to look up: the result of `resolve`, and the input of `render`."""

from dataclasses import dataclass

from omni_operator.api import spec
from omni_worker.contract import plan


@dataclass(frozen=True, kw_only=True)
class ResolvedStage:
    # Complete but for `env` and `scaled_by`, which depend on the pod.
    launch: plan.Stage
    # The user's entry, or an empty one. Its `env` starts with the profile's variables.
    spec: spec.Stage
    # Requests that one replica runs at once.
    capacity: int
    # Its weights on each of its GPUs, and its memory on the node. 0 where that is unknown.
    gpu_weight_bytes: int = 0
    host_bytes: int = 0

    @property
    def name(self) -> str:
        return self.launch.name


@dataclass(frozen=True, kw_only=True)
class StageGroup:
    """Stages that share GPUs, and so a container. Most groups have one stage."""

    # In the order of their ids.
    stages: tuple[ResolvedStage, ...]
    gpus: int
    # `spec.gpu` with the stages' overrides.
    gpu: spec.Gpu
    # Per instance: `replicas`, else `autoscaling.minReplicas`, else the profile's count.
    replicas: int
    # Whether the spec sets `replicas`, which then overrules the OmniStage.
    fixed: bool
    autoscaling: spec.Autoscaling | None
    # The stage that the others share with. It names the group's pods and its OmniStage.
    name: str
    # The profile's count.
    default_replicas: int = 1

    @property
    def uses_mps(self) -> bool:
        """One model runner alone would gain nothing from it."""
        return bool(self.gpu.mps) and sum(s.launch.copies for s in self.stages if s.launch.devices) > 1

    @property
    def capacity(self) -> int:
        """Requests that one pod runs at once."""
        return min(stage.capacity * stage.launch.copies for stage in self.stages)


@dataclass(frozen=True, kw_only=True)
class ResolvedPipeline:
    spec: spec.PipelineSpec
    profile: str | None
    # The deploy file's pipeline-wide keys.
    engine: plan.Settings
    # The first holds the first stage.
    groups: tuple[StageGroup, ...]
    edges: tuple[plan.Edge, ...]
    connector: plan.Connector
    # An instance is one pod, which has no per-stage scaling: under `scope: Pod`, or when all stages share
    # GPUs. Never depends on a count, as a change of counts must restart nothing.
    one_pod: bool
    # The worker copies the model's URI to a disk.
    fetches: bool = False
    warnings: tuple[str, ...] = ()
    # Flags for the head, before `server.args`.
    api_args: tuple[str, ...] = ()

    @property
    def stages(self) -> tuple[ResolvedStage, ...]:
        stages = (stage for group in self.groups for stage in group.stages)
        return tuple(sorted(stages, key=lambda stage: stage.launch.id))
