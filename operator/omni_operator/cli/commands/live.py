"""The commands that work on a cluster."""

import re
from pathlib import Path
from typing import Final

import click

from omni_operator.cli.commands import options, suggestions
from omni_operator.cli.commands.rollout import ROLLOUT
from omni_operator.cli.commands.tune import tune
from omni_operator.cli.kubectl import Kubectl

_DURATION: Final = re.compile(r"(\d+(\.\d+)?(ms|s|m|h))+")


@options.command()
@options.pipeline_name(required=False)
@click.option("-A", "--all-namespaces", "everywhere", is_flag=True, help="List every namespace's pipelines.")
@click.option("-l", "--selector", metavar="LABELS", default="", help="List only those with these labels.")
@click.option("-w", "--watch", is_flag=True, help="Keep showing changes, until Ctrl-C.")
@options.output("json", "yaml", "wide")
@click.pass_obj
def status(
    kubectl: Kubectl, name: str | None, everywhere: bool, selector: str, watch: bool, output: str | None
) -> None:
    """Show a pipeline, and the cause and cure of any fault.

    Without NAME it lists the namespace's pipelines, or draws the only one.

    \b
      kubectl omni status -A
      kubectl omni status qwen3-omni --watch
    """
    if name is not None and (everywhere or selector):
        raise click.UsageError("a NAME cannot go with --all-namespaces or --selector.")
    from omni_operator.cli.status import StatusCommand

    command = StatusCommand(
        kubectl=kubectl, name=name, everywhere=everywhere, selector=selector, output=output
    )
    if watch:
        command.watch()
    else:
        command.once()


@options.command()
@options.pipeline_name()
@click.option(
    "--stage",
    "stages",
    metavar="NAME",
    multiple=True,
    shell_complete=suggestions.stages,
    help="Only this stage. May be repeated.",
)
@click.option("--instance", metavar="NAME", help="Only this instance.")
@click.option("-f", "--follow", is_flag=True, help="Keep reading, new and restarted pods too, until Ctrl-C.")
@click.option(
    "-p", "--previous", is_flag=True, help="Read what each container wrote before its last restart."
)
@click.option("--tail", type=click.IntRange(-1), metavar="N", default=-1, help="The last N lines of each.")
@click.option("--since", metavar="DURATION", help="Only lines newer than this, such as 10m.")
@click.option("--timestamps", is_flag=True, help="Start each line with its time.")
@click.option("--prefix/--no-prefix", default=True, help="Start each line with its stage and pod (default).")
@options.output("json")
@click.pass_obj
def logs(
    kubectl: Kubectl,
    name: str,
    stages: tuple[str, ...],
    instance: str | None,
    follow: bool,
    previous: bool,
    tail: int,
    since: str | None,
    timestamps: bool,
    prefix: bool,
    output: str | None,
) -> None:
    """Print the logs of a pipeline's stages, merged by time.

    \b
      kubectl omni logs qwen3-omni --stage talker -f
      kubectl omni logs qwen3-omni --previous --tail 50
    """
    if follow and previous:
        raise click.UsageError("--follow cannot go with --previous, as that container has ended.")
    if since is not None and not _DURATION.fullmatch(since):
        raise click.UsageError(f'--since is "{since}", not a duration such as 30s, 10m or 1h30m.')
    from omni_operator.cli.log_lines import LogLayout
    from omni_operator.cli.logs import LogsCommand
    from omni_operator.cli.pipelines import get_pipeline

    pipeline = get_pipeline(kubectl, name)
    layout = LogLayout(
        stages=[stage.name for stage in pipeline.status.stages],
        wanted=frozenset(pipeline.stage(spelling).name for spelling in stages),
        as_json=output == "json",
        timestamps=timestamps,
        prefix=prefix,
    )
    command = LogsCommand(
        kubectl=kubectl,
        pipeline=pipeline,
        layout=layout,
        instance=instance,
        previous=previous,
        tail=tail,
        since=since,
    )
    if follow:
        command.follow()
    else:
        command.once()


@options.command()
@options.pipeline_name()
@click.argument("prompt", required=False)
@options.what_to_ask()
@click.option("--stream", is_flag=True, help="Stream text, speech or both, and time the first part.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, allow_dash=True, readable=False, path_type=Path),
    help="The file for the answer, or - for standard output. Default: a new file named for the pipeline.",
)
@options.whom_to_ask()
@options.output("json", "yaml")
@click.pass_obj
def request(
    kubectl: Kubectl,
    name: str,
    prompt: str | None,
    kind: str | None,
    settings: tuple[str, ...],
    stream: bool,
    save: Path | None,
    instance: str | None,
    api_key_file: Path | None,
    timeout: int,
    output: str | None,
) -> None:
    """Send one request, save the answer and time it.

    \b
      kubectl omni request qwen3-tts "Good morning." --set voice=vivian --stream
      kubectl omni request qwen-image "A lighthouse" --set size=512x512 --save lighthouse.png
    """
    from omni_operator.cli.pipelines import get_pipeline
    from omni_operator.cli.request import RequestCommand

    RequestCommand(
        kubectl=kubectl,
        pipeline=get_pipeline(kubectl, name),
        prompt=prompt,
        kind=kind,
        settings=settings,
        stream=stream,
        save=save,
        instance=instance,
        api_key_file=api_key_file,
        timeout=timeout,
        output=output,
    ).run()


@options.command()
@options.pipeline_name()
@click.option("--replicas", type=click.IntRange(0), metavar="N", required=True, help="The new count.")
@click.option(
    "--stage", metavar="NAME", shell_complete=suggestions.stages, help="Scale this stage in every instance."
)
@click.pass_obj
def scale(kubectl: Kubectl, name: str, replicas: int, stage: str | None) -> None:
    """Set the number of instances, or of a stage's replicas.

    It refuses, with the reason, where an autoscaler or the spec would undo the change.

    \b
      kubectl omni scale qwen3-omni --replicas 2
      kubectl omni scale qwen3-omni --stage talker --replicas 3
    """
    from omni_operator.cli.changes import scale_instances, scale_stage
    from omni_operator.cli.pipelines import get_pipeline

    pipeline = get_pipeline(kubectl, name)
    if stage is None:
        scale_instances(kubectl, pipeline, replicas)
    else:
        scale_stage(kubectl, pipeline, stage, replicas)


@options.command()
@options.pipeline_name()
@click.pass_obj
def restart(kubectl: Kubectl, name: str) -> None:
    """Replace every instance, within the pipeline's rollout budgets."""
    from omni_operator.cli.changes import restart_instances
    from omni_operator.cli.pipelines import get_pipeline

    restart_instances(kubectl, get_pipeline(kubectl, name))


@options.command()
@options.files()
@options.output("json", "yaml")
@click.pass_context
def diff(context: click.Context, filenames: tuple[str, ...], recursive: bool, output: str | None) -> None:
    """Show what an edit would restart, and the spare GPUs it needs.

    Exits with 0 if nothing would change, 1 if something would, and 2 on an error.

    \b
      kubectl omni diff -f pipeline.yaml
    """
    from omni_operator.cli.diff import show_diff
    from omni_operator.cli.manifests import load_pipelines

    kubectl: Kubectl = context.obj
    sources = load_pipelines(filenames, recursive=recursive, namespace=kubectl.chosen_namespace)
    context.exit(1 if show_diff(kubectl, sources, output) else 0)


@options.command()
@options.pipeline_name(required=False)
@options.files(required=False)
@options.output("json", "yaml")
@click.pass_context
def doctor(
    context: click.Context, name: str | None, filenames: tuple[str, ...], recursive: bool, output: str | None
) -> None:
    """Check that the cluster has what the operator, or a pipeline, needs.

    It checks against the manifests given with -f, or the pipeline NAME. Exits with 1 if a check fails.

    \b
      kubectl omni doctor
      kubectl omni doctor -f pipeline.yaml
    """
    if name is not None and filenames:
        raise click.UsageError("give a NAME or --filename, not both.")
    from omni_operator.cli.doctor.command import show_checks
    from omni_operator.cli.manifests import load_pipelines, source_of
    from omni_operator.cli.pipelines import get_pipeline

    kubectl: Kubectl = context.obj
    sources = [] if name is None else [source_of(get_pipeline(kubectl, name).manifest)]
    if filenames:
        sources = load_pipelines(filenames, recursive=recursive, namespace=kubectl.chosen_namespace)
    context.exit(0 if show_checks(kubectl, sources, output) else 1)


COMMANDS: Final = (status, logs, request, tune, scale, restart, ROLLOUT, diff, doctor)
