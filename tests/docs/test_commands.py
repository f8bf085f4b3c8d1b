"""The manual's commands name targets, flags, values and files that exist."""

import json
import re
import shlex

import click
import pytest
import tree_sitter
import tree_sitter_bash

from e2e.commands import run
from e2e.paths import CHART, ROOT
from omni_operator.api.parse import parse_spec
from omni_operator.cli.main import omni
from omni_operator.main import main as operator
from tests.support.manual import blocks
from tests.support.pipelines import MODEL

BASH = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
SCRIPTS = {
    block.place: BASH.parse(block.code.encode()).root_node for block in blocks() if block.language == "sh"
}


def commands_in(node):
    if node.type == "command":
        yield [word for word in shlex.split(node.text.decode()) if word != "\n"]
    for child in node.children:
        yield from commands_in(child)


def each_command(*start):
    """The words that follow `start`."""
    found = [
        pytest.param(words[len(start) :], id=place)
        for place, script in SCRIPTS.items()
        for words in commands_in(script)
        if tuple(words[: len(start)]) == start
    ]
    assert found, f"The manual has no `{' '.join(start)}`"
    return pytest.mark.parametrize("words", found)


def parse(command, words):
    """Raises click.UsageError for an unknown command or flag, and runs nothing."""
    context = click.Context(command)
    _, rest, _ = command.make_parser(context).parse_args(list(words))
    if isinstance(command, click.Group):
        _, inner, rest = command.resolve_command(context, rest)
        parse(inner, rest)
    elif rest:
        raise click.UsageError(f"{rest} is left over")


@pytest.mark.parametrize("place", SCRIPTS)
def test_a_script_is_valid_and_names_only_files_that_exist(place):
    named = re.findall(
        r"(?<![\w/])(?:examples|charts|deploy|tests|e2e)/[\w./-]+", SCRIPTS[place].text.decode()
    )
    assert not SCRIPTS[place].has_error
    assert [path for path in named if not (ROOT / path).exists()] == []


@each_command("kubectl", "omni")
def test_the_plugin_takes_the_command(words):
    parse(omni, words)


@each_command("omni-operator")
def test_the_operator_takes_the_command(words):
    parse(operator, words)


@pytest.mark.parametrize("words", [["stauts"], ["status", "--wacth"], ["rollout", "undo", "a", "b"]])
def test_a_wrong_command_is_noticed(words):
    with pytest.raises(click.UsageError):
        parse(omni, words)


@each_command("kubectl", "patch", "omnipipeline")
def test_a_patch_gives_a_valid_spec(words):
    patch = json.loads(words[words.index("-p") + 1])["spec"]
    assert parse_spec({"model": MODEL} | patch) != parse_spec({"model": MODEL})


@each_command("helm")
def test_the_chart_takes_the_values(words):
    settings = [words[index + 1] for index, word in enumerate(words) if word == "--set"]
    values = [f"--set={each.replace('$TAG', 'build-1234567')}" for each in settings]
    monitoring = "--api-versions=monitoring.coreos.com/v1"
    assert "kind: Deployment" in run("helm", "template", CHART, monitoring, *values).stdout


@each_command("make")
def test_the_makefile_has_the_target_and_its_variables(words):
    makefile = (ROOT / "Makefile").read_text()
    wanted = [f"$({word.partition('=')[0]})" if "=" in word else f"\n{word}:" for word in words]
    assert [each for each in wanted if each not in makefile] == []
