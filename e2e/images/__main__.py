"""`make images`: builds the shipped images on their real bases, and can push them."""

import tomllib
from pathlib import Path

import click

from e2e.cache import step
from e2e.commands import SetupError
from e2e.images.builders import Buildah, Docker, docker_answers
from e2e.paths import ROOT
from omni_worker.contract.engines import DEFAULT_ENGINE, RELEASES, EngineVersion, suffix

_OFFICIAL_IMAGE = "vllm/vllm-omni"


@click.command()
@click.option("--registry", default="", help="Push there, such as registry.example.com/team.")
@click.option("--tag", default="", help="Default: the project's version.")
@click.option(
    "--engine-version",
    type=click.Choice([version.value for version in EngineVersion]),
    help=f"Build only this version's worker. Default: all, or {DEFAULT_ENGINE} with --engine-image.",
)
@click.option("--engine-image", default="", help="The worker's base, in place of the official image.")
@click.option("--mooncake", default="", help="The build of Mooncake for that base: cuda13, cuda12 or cpu.")
@click.option("--platform", default="linux/amd64", help="That of the nodes, whatever this machine's is.")
def main(
    registry: str, tag: str, engine_version: str | None, engine_image: str, mooncake: str, platform: str
) -> None:
    builder = Docker() if docker_answers() else Buildah()
    tag = tag or tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    only = engine_version or (engine_image and DEFAULT_ENGINE)
    builds: list[tuple[str, Path, dict[str, str]]] = [(f"omni-operator:{tag}", ROOT / "Dockerfile", {})]
    for version in [EngineVersion(only)] if only else EngineVersion:
        bases = {
            "BASE_IMAGE": engine_image or f"{_OFFICIAL_IMAGE}:v{RELEASES[version]}",
            "MOONCAKE": mooncake,
        }
        builds.append((f"omni-worker:{tag}{suffix(version)}", ROOT / "worker_image" / "Dockerfile", bases))
    for tagged, dockerfile, chosen in builds:
        image = f"{registry.rstrip('/') or 'localhost'}/{tagged}"
        try:
            with step(f"Building {image} with {builder.name}"):
                arguments = {name: value for name, value in chosen.items() if value}
                builder.build_dockerfile(image, dockerfile, ROOT, arguments, platform=platform)
            if registry:
                with step(f"Pushing {image}"):
                    builder.run("push", image)
        except SetupError as error:
            raise click.ClickException(str(error)) from error


main()
