"""Warns where video jobs, which live on one head, would be refused."""

from omni_operator.api.spec import PipelineSpec
from omni_operator.catalog.known_models import makes_video
from omni_operator.catalog.model import Topology
from omni_operator.resolve.review import Review


def check_video_jobs(spec: PipelineSpec, topology: Topology, review: Review) -> None:
    most = spec.autoscaling.max_replicas if spec.autoscaling else spec.replicas
    if most > 1 and spec.router is None and (topology.makes_video or makes_video(spec.model)):
        path = "spec.autoscaling.maxReplicas" if spec.autoscaling else "spec.replicas"
        cause = "allows several instances, and video jobs (/v1/videos) get 409 while more than one is ready"
        review.warn(path, cause, "Set spec.router, or have callers use /v1/videos/sync")
