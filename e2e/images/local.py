"""The images of the local cluster. The operator's and the worker's come from the shipped Dockerfiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from e2e.cache import digest, ensure
from e2e.first_release import first_release
from e2e.images.builders import Builder
from e2e.paths import IMAGES, REQUIREMENTS, ROOT
from omni_worker.contract.engines import EngineVersion, suffix

OPERATOR = "localhost/omni-operator:dev"
WORKER = "localhost/omni-worker:dev"
WORKERS = {version: WORKER + suffix(version) for version in EngineVersion}
FIRST_TAG = "first"
FIRST_OPERATOR = f"localhost/omni-operator:{FIRST_TAG}"
FIRST_WORKER = f"localhost/omni-worker:{FIRST_TAG}"
STAND_IN = "localhost/omni-stand-in:dev"
PAUSE = "localhost/omni-pause:dev"
_ENGINE = "localhost/omni-engine-cpu:dev"

_HERE = Path(__file__).parent
_WORKER_SOURCE = ROOT / "worker_image" / "omni_worker"
_WHEEL_INPUTS = (ROOT / "pyproject.toml", REQUIREMENTS / "build.txt")


@dataclass(frozen=True)
class _Recipe:
    dockerfile: Path
    context: Path
    inputs: Sequence[Path]
    base: str | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)


def _recipe(image: str, python_image: str) -> _Recipe:
    worker_arguments = {"BUILD_IMAGE": python_image, "MOONCAKE": "cpu"}
    if image == FIRST_OPERATOR:
        return _Recipe(first_release() / "Dockerfile", first_release(), [])
    if image == FIRST_WORKER:
        dockerfile = first_release() / "worker_image" / "Dockerfile"
        return _Recipe(dockerfile, first_release(), [], _ENGINE, worker_arguments)
    if image == OPERATOR:
        sources = [ROOT / "operator" / "omni_operator", ROOT / "router" / "omni_router"]
        sources += [_WORKER_SOURCE / "contract", _WORKER_SOURCE / "api"]
        return _Recipe(ROOT / "Dockerfile", ROOT, [*sources, REQUIREMENTS / "operator.txt", *_WHEEL_INPUTS])
    if image == WORKER:
        inputs = [
            _WORKER_SOURCE,
            REQUIREMENTS / "mooncake-cpu.txt",
            REQUIREMENTS / "worker.txt",
            *_WHEEL_INPUTS,
        ]
        return _Recipe(ROOT / "worker_image" / "Dockerfile", ROOT, inputs, _ENGINE, worker_arguments)
    if version := next((version for version, worker in WORKERS.items() if worker == image), None):
        directory = _HERE / "other_engine"
        return _Recipe(directory / "Dockerfile", directory, [directory], WORKER, {"ENGINE_VERSION": version})
    directory = _HERE / {_ENGINE: "engine", PAUSE: "pause", STAND_IN: "stand_in"}[image]
    return _Recipe(directory / "Dockerfile", directory, [directory])


def ensure_image(builder: Builder, image: str) -> str:
    """Builds it if its sources have changed. Returns a key that changes when they do."""
    python_image = builder.python_image()
    recipe = _recipe(image, python_image)
    base_key = ensure_image(builder, recipe.base) if recipe.base else python_image
    key = digest(base_key, recipe.dockerfile, *recipe.inputs)
    marker = IMAGES / builder.name / short_name(image)

    def build() -> None:
        arguments = {"BASE_IMAGE": recipe.base or python_image, **recipe.arguments}
        builder.build_dockerfile(image, recipe.dockerfile, recipe.context, arguments)
        marker.write_text(key)

    ensure(marker, key=key, description=f"Building {image}", make=build)
    return key


def short_name(image: str) -> str:
    return image.removeprefix("localhost/").replace(":dev", "")
