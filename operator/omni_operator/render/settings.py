"""What the installation, not the pipeline's author, decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion, suffix

DEFAULT_WORKER_IMAGE = f"omni-worker:{version('omni-operator')}"
DEFAULT_ROUTER_IMAGE = f"omni-operator:{version('omni-operator')}"


@dataclass(frozen=True, kw_only=True)
class Installation:
    # For the default engine version.
    worker_image: str = DEFAULT_WORKER_IMAGE
    worker_images: Mapping[EngineVersion, str] = field(default_factory=dict, hash=False)
    router_image: str = DEFAULT_ROUTER_IMAGE
    image_pull_secrets: tuple[str, ...] = ()
    # Lets stage pods, not a waiting rival, take the room that their placeholder frees.
    priority_class: str | None = None
    # Where the operator and the metrics API run, so that NetworkPolicies can admit them.
    namespace: str | None = None
    # Off on OpenShift, which gives each namespace user and group ids of its own.
    sets_user_ids: bool = True

    def worker_image_for(self, engine: EngineVersion) -> str:
        """By default, the images differ only by the end of the tag, as `make images` names them."""
        if engine in self.worker_images or engine is DEFAULT_ENGINE:
            return self.worker_images.get(engine, self.worker_image)
        # A digest is that of the default version's image.
        image = self.worker_image.partition("@")[0]
        has_tag = ":" in image.rpartition("/")[2]
        return (image if has_tag else f"{image}:latest") + suffix(engine)
