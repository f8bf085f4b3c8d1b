"""The commands that need no cluster."""

from pathlib import Path
from typing import Final

import click

from omni_operator.cli.commands import options, suggestions
from omni_operator.cli.kubectl import Kubectl
from omni_worker.contract.engines import DEFAULT_ENGINE, EngineVersion

_profile = click.option(
    "--profile",
    metavar="NAME",
    shell_complete=suggestions.profiles,
    help="The engine's bundled deploy file, where the model does not tell.",
)
_engine_version = click.option(
    "--engine-version",
    type=click.Choice([version.value for version in EngineVersion]),
    callback=lambda _context, _option, value: value and EngineVersion(value),
    help=f"The version of vLLM-Omni whose catalog to use. Default: {DEFAULT_ENGINE}.",
)
_name = click.option("--name", metavar="NAME", help="The pipeline's name. Default: from the model.")


@options.command()
@options.files()
@click.pass_obj
def validate(kubectl: Kubectl, filenames: tuple[str, ...], recursive: bool) -> None:
    """Check manifests as the API server and the operator would.

    Objects of other kinds are passed over. Exits with 1 if a pipeline is invalid, or if there is none.

    \b
      kubectl omni validate -f pipeline.yaml
      kustomize build . | kubectl omni validate -f -
    """
    from omni_operator.cli.manifests import load
    from omni_operator.cli.preview import show_verdicts

    show_verdicts(*load(filenames, recursive=recursive, namespace=kubectl.chosen_namespace))


@options.command()
@options.files()
@options.output("yaml", "json")
@click.option("--worker-image", metavar="IMAGE", help="The worker image that the chart is set to.")
@click.pass_obj
def render(
    kubectl: Kubectl,
    filenames: tuple[str, ...],
    recursive: bool,
    output: str | None,
    worker_image: str | None,
) -> None:
    """Print the objects of a pipeline once it is fully started.

    \b
      kubectl omni render -f pipeline.yaml
    """
    from omni_operator.cli.manifests import load_pipelines
    from omni_operator.cli.preview import show_objects

    sources = load_pipelines(filenames, recursive=recursive, namespace=kubectl.chosen_namespace)
    show_objects(sources, worker_image=worker_image, output=output)


@options.command()
@click.argument("search", required=False)
@_engine_version
@options.output("json", "yaml", "wide")
def models(search: str | None, engine_version: EngineVersion | None, output: str | None) -> None:
    """List the models that the catalog knows, with the GPUs they need.

    SEARCH keeps those whose id or profile contains it. With SEARCH or -o, profiles that no model id leads to
    are listed too.

    \b
      kubectl omni models tts
    """
    from omni_operator.cli.models import show_models

    show_models(search or "", output, engine_version or DEFAULT_ENGINE)


@options.command()
@click.argument("model", shell_complete=suggestions.models)
@_profile
@_name
@_engine_version
@click.pass_obj
def init(
    kubectl: Kubectl, model: str, profile: str | None, name: str | None, engine_version: EngineVersion | None
) -> None:
    """Print a commented manifest for a model.

    MODEL is a hub id, or a path in the pods.

    \b
      kubectl omni init Qwen/Qwen3-Omni-30B-A3B-Instruct > pipeline.yaml
    """
    from omni_operator.cli.starter import show_starter

    show_starter(
        model,
        profile=profile,
        name=name,
        namespace=kubectl.chosen_namespace,
        engine_version=engine_version or DEFAULT_ENGINE,
    )


@options.command("import")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--model",
    shell_complete=suggestions.models,
    help="A hub id, or a path in the pods. Needed only where the file has none.",
)
@_profile
@_name
@_engine_version
@options.output("yaml", "json")
@click.pass_obj
def import_(
    kubectl: Kubectl,
    file: Path,
    model: str | None,
    profile: str | None,
    name: str | None,
    engine_version: EngineVersion | None,
    output: str | None,
) -> None:
    """Convert the set-up that you have to an OmniPipeline.

    FILE holds a `vllm serve` line, a shell script, `docker run`, a Compose file, a Deployment or
    StatefulSet, or one of the engine's deploy files. Nothing in it is run. The manifest goes to standard
    output, and notes on what changed to standard error.

    \b
      kubectl omni import serve.sh > pipeline.yaml
      kubectl get deployment speech -o yaml | kubectl omni import - > pipeline.yaml
      kubectl omni import my_deploy.yaml --model Qwen/Qwen3-Omni-30B-A3B-Instruct > pipeline.yaml
    """
    from omni_operator.cli.importing import show_imported

    namespace = kubectl.chosen_namespace
    show_imported(
        file,
        model=model,
        profile=profile,
        name=name,
        namespace=namespace,
        output=output,
        engine_version=engine_version or DEFAULT_ENGINE,
    )


COMMANDS: Final = (validate, render, models, init, import_)
