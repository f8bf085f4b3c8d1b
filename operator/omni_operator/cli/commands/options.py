"""The flags that commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Final, TypeVar

import click

from omni_operator.cli.commands import suggestions
from omni_operator.cli.kubectl import Kubectl

Function = TypeVar("Function", bound=Callable[..., object])

_QUIET_FLAGS: Final = (
    *(("--cluster",), ("--user",), ("--as",), ("--as-group",), ("--as-uid",), ("--request-timeout",)),
    *(("--server", "-s"), ("--token",), ("--certificate-authority",), ("--tls-server-name",)),
    *(("--client-certificate",), ("--client-key",), ("--cache-dir",)),
)


def connection_options() -> list[click.Option]:
    """The connection flags. They fill in the context's Kubectl, so they work before or after the command."""
    return [
        click.Option(
            ["-n", "--namespace"],
            metavar="NAME",
            help="The namespace. Default: the context's.",
            callback=_choose_namespace,
            expose_value=False,
            shell_complete=suggestions.namespaces,
        ),
        _passed_on(("--context",), "NAME", "The kubeconfig context to use."),
        _passed_on(("--kubeconfig",), "FILE", "The kubeconfig file to use."),
        *(_passed_on(names) for names in _QUIET_FLAGS),
        click.Option(
            ["--insecure-skip-tls-verify"],
            is_flag=True,
            hidden=True,
            callback=_pass_switch,
            expose_value=False,
        ),
    ]


def _passed_on(names: tuple[str, ...], metavar: str | None = None, text: str | None = None) -> click.Option:
    return click.Option(
        names,
        type=click.Path() if metavar == "FILE" else None,
        metavar=metavar,
        help=text,
        hidden=text is None,
        multiple=True,
        callback=_pass_on,
        expose_value=False,
        shell_complete=suggestions.contexts if "--context" in names else None,
    )


def _choose_namespace(context: click.Context, _option: click.Parameter, value: str | None) -> None:
    if value:
        context.find_root().ensure_object(Kubectl).chosen_namespace = value


def _pass_on(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    kubectl = context.find_root().ensure_object(Kubectl)
    kubectl.flags += (f"{option.opts[0]}={value}" for value in values or ())


def _pass_switch(context: click.Context, option: click.Parameter, given: bool) -> None:
    _pass_on(context, option, ("true",) if given else ())


class PluginCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Also takes the spellings that kubectl has and click lacks: `-n=x` and `--watch=true`."""
        flags = {name: p for p in self.params if isinstance(p, click.Option) for name in p.opts}
        words: list[str] = []
        for word in args:
            name, equals, value = word.partition("=")
            option = flags.get(name) if equals else None
            if option and option.is_flag and value in ("true", "false"):
                words += [name] if value == "true" else option.secondary_opts
            else:
                words += [name, value] if option and not option.is_flag else [word]
        return super().parse_args(ctx, words)


def command(name: str | None = None) -> Callable[[Callable[..., object]], click.Command]:
    def declare(function: Callable[..., object]) -> click.Command:
        declared = click.command(name, cls=PluginCommand)(function)
        declared.params += connection_options()
        return declared

    return declare


def pipeline_name(*, required: bool = True) -> Callable[[Function], Function]:
    return click.argument("name", required=required, shell_complete=suggestions.pipelines)


def files(*, required: bool = True) -> Callable[[Function], Function]:
    filenames = click.option(
        "-f",
        "--filename",
        "filenames",
        type=click.Path(readable=False, allow_dash=True),
        multiple=True,
        required=required,
        help="A file, a directory, or - for standard input. May be repeated.",
    )
    recursive = click.option("-R", "--recursive", is_flag=True, help="Read directories to any depth.")
    return lambda function: filenames(recursive(function))


def output(*formats: str) -> Callable[[Function], Function]:
    return click.option("-o", "--output", type=click.Choice(formats), help="The output format.")


def what_to_ask() -> Callable[[Function], Function]:
    return _together(
        click.option(
            "--type",
            "kind",
            type=click.Choice(["text", "speech", "image", "video", "sound"]),
            help="What to ask for. Default: what the pipeline's stages suggest.",
        ),
        click.option(
            "--set",
            "settings",
            metavar="KEY=VALUE",
            multiple=True,
            help="A field of the request's body. VALUE is JSON, or else text. May be repeated.",
        ),
    )


def whom_to_ask() -> Callable[[Function], Function]:
    return _together(
        click.option("--instance", metavar="NAME", help="Ask this instance. Default: one that serves."),
        click.option(
            "--api-key-file",
            type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
            help="Holds the API key. Default: $OMNI_API_KEY, or the pipeline's Secret if you may read it.",
        ),
        click.option(
            "--timeout",
            type=click.IntRange(1),
            metavar="SECONDS",
            default=600,
            help="The longest silence to bear.",
        ),
    )


def _together(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda function: reduce(lambda decorated, option: option(decorated), reversed(options), function)
