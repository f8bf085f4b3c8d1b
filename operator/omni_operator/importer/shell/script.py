"""Follows a script's assignments, branches, loops and functions, and lists the commands that it reaches."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Final, NamedTuple

from tree_sitter import Node

from omni_operator.importer.gaps import gap
from omni_operator.importer.shell.conditions import holds, matches, negated
from omni_operator.importer.shell.syntax import parse, place_of, text_of
from omni_operator.importer.shell.words import Scope, value_of, words_of
from omni_operator.importer.source import refuse

MAX_STEPS: Final = 20_000
# Programs that are run for their answer. Any other is taken to succeed, unless it is an `if`'s condition.
_QUESTIONS: Final = frozenset(
    {"command", "curl", "grep", "hash", "nvidia-smi", "pgrep", "test", "type", "which"}
)
# `getopts` finds no option, as the script is taken to have no arguments.
_ANSWERS: Final = {":": True, "true": True, "false": False, "getopts": False}
_ECHO_OPTION: Final = re.compile(r"-[neE]+( |$)")
_REDIRECTS: Final = re.compile(r"[<>]|(?<!\|)\|(?!\|)")


@dataclass(frozen=True)
class Command:
    place: str
    words: Sequence[str]
    env: Mapping[str, str]


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    # What its here-documents write, by path.
    files: dict[str, str] = field(default_factory=dict)
    # False if it has the commands of both sides of a branch.
    is_certain: bool = True


class _Jump(NamedTuple):
    keyword: str
    scope: Scope
    node: Node


def follow(text: str, env: Mapping[str, str], arguments: list[str] | None, notes: list[str]) -> Script:
    follower = _Follower(env, arguments, notes)
    follower.run(parse(text))
    return follower.script


class _Follower:
    def __init__(self, env: Mapping[str, str], arguments: list[str] | None, notes: list[str]) -> None:
        self.script = Script()
        variables = {name: [value] for name, value in env.items()}
        self._scope = Scope(notes, self._output, variables, set(env), arguments)
        self._functions: dict[str, Node] = {}
        # For each running function, what its `local` variables hide.
        self._hidden: list[dict[str, list[str] | None]] = []
        # The paths through the script that have left a block with `return`, `break` or `continue`.
        self._jumps: list[_Jump] = []
        # How many of the branches around the current statement may not be taken.
        self._doubts = 0
        self._exports_all = False
        self._steps = 0

    def run(self, node: Node, *, asked: bool = False) -> bool | None:
        """Whether the statement succeeds, if the file says."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            refuse("file", f"takes over {MAX_STEPS} steps", "Give only the part that starts the server")
        parts = node.named_children
        match node.type if self._scope.is_reached else None:
            case "command":
                return self._command(node, asked)
            case "test_command":
                return holds(node, self._scope)
            case "negated_command":
                return negated(self.run(parts[0], asked=True))
            case "list":
                return self._list(node, asked)
            case "redirected_statement":
                return self.run(parts[0], asked=asked)
            case "subshell" | "pipeline":
                return self._apart(partial(self._all, parts, asked=asked))
            case "program" | "compound_statement" | "do_group" | "variable_assignments" | "else_clause":
                return self._all(parts, asked=asked)
            case "variable_assignment":
                self._assign(node)
            case "declaration_command" | "unset_command":
                self._declare(node)
            case "function_definition":
                self._functions[text_of(parts[0])] = parts[-1]
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(parts[0], [part for part in parts if part.type == "case_item"])
            case "for_statement":
                words = words_of(node.children_by_field_name("value"), self._scope)
                self._loop(parts[-1], ({text_of(parts[0]): [word]} for word in words))
            case "while_statement" | "c_style_for_statement":
                # How often a loop runs is not worked out, so what it changes is not known.
                is_skipped = node.children[0].type == "while" and self.run(parts[0], asked=True) is False
                self._branch(node, False if is_skipped else None, partial(self._loop, parts[-1], [{}]))
        return True

    def _apart(self, run: Callable[[], bool | None]) -> bool | None:
        outer, self._scope = self._scope, self._scope.copy()
        answer, self._scope = run(), outer
        return answer

    def _loop(self, body: Node, rounds: Iterable[dict[str, list[str]]]) -> None:
        with self._landing("break"):
            for variables in rounds:
                self._scope.variables |= variables
                with self._landing("continue"):
                    self.run(body)

    @contextmanager
    def _landing(self, keyword: str) -> Iterator[None]:
        """At the end of the block, merges in the paths that left it with `keyword`."""
        earlier = len(self._jumps)
        yield
        self._jumps, later = self._jumps[:earlier], self._jumps[earlier:]
        for jump in later:
            if jump.keyword == keyword:
                self._scope = self._scope.joined(jump.scope, jump.node)
            else:
                self._jumps.append(jump)

    def _all(self, nodes: Iterable[Node], *, asked: bool = False) -> bool | None:
        answers = [
            self._apart(partial(self.run, node)) if _is_in_background(node) else self.run(node, asked=asked)
            for node in nodes
            if node.is_named and node.type != "comment"
        ]
        return answers[-1] if answers else True

    def _output(self, node: Node) -> str | None:
        """Known only where `echo` prints it all, as scripts do to pick a flag."""
        outer, self.script = self.script, Script()
        self._apart(partial(self._all, node.named_children))
        inner, self.script = self.script, outer
        lines = [command.words for command in inner.commands]
        only_echoes = all(
            words[0] == "echo" and not _ECHO_OPTION.match(" ".join(words[1:])) for words in lines
        )
        is_known = inner.is_certain and only_echoes and not _REDIRECTS.search(text_of(node))
        return "\n".join(" ".join(words[1:]) for words in lines) if is_known else None

    def _branch(
        self, node: Node, answer: bool | None, then: Callable[[], object], other: Callable[[], object] = bool
    ) -> None:
        if answer is not None:
            (then if answer else other)()
            return
        self.script.is_certain = False
        self._doubts += 1
        before = self._scope.copy()
        then()
        one, self._scope = self._scope, before
        other()
        self._scope = self._scope.joined(one, node)
        self._doubts -= 1

    def _list(self, node: Node, asked: bool) -> bool | None:
        first = self.run(node.children[0], asked=asked)
        goes_on = first if node.children[1].type == "&&" else negated(first)
        if goes_on:
            return self.run(node.children[-1], asked=asked)
        self._branch(node, goes_on, partial(self.run, node.children[-1]))
        return first

    def _if(self, parts: Sequence[Node]) -> None:
        if not parts or parts[0].type == "else_clause":
            self._all(parts)
            return
        if parts[0].type == "elif_clause":
            parts = [*parts[0].children, *parts[1:]]
        then = next(index for index, part in enumerate(parts) if part.type == "then")
        others = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        body = [part for part in parts[then:] if part not in others]
        answer = self._all(parts[:then], asked=True)
        self._branch(parts[0], answer, partial(self._all, body), partial(self._if, others))

    def _case(self, subject: Node, items: Sequence[Node]) -> None:
        if items:
            patterns = items[0].children_by_field_name("value")
            answers = {matches(subject, pattern, self._scope) for pattern in patterns}
            body = [part for part in items[0].children if part not in patterns]
            answer = True in answers or (None if None in answers else False)
            self._branch(subject, answer, partial(self._all, body), partial(self._case, subject, items[1:]))

    def _assign(self, node: Node) -> str:
        scope, value = self._scope, node.child_by_field_name("value")
        name, is_element, _ = text_of(node.children[0]).partition("[")
        old = scope.variables.get(name, []) if node.children[1].type == "+=" else []
        if is_element:
            scope.variables[name] = [gap(f"what {place_of(node)} computes")]
        elif value and value.type == "array":
            items = [item for item in value.named_children if item.type != "comment"]
            scope.variables[name] = [*old, *words_of(items, scope)]
        else:
            scope.variables[name] = ["".join(old[:1]) + value_of(value, scope), *old[1:]]
        if sum(map(len, scope.variables[name]), len(scope.variables[name])) > MAX_STEPS:
            refuse(place_of(node), f"makes a variable of over {MAX_STEPS} characters", "Shorten it")
        if self._exports_all:
            scope.exported.add(name)
        return name

    def _declare(self, node: Node) -> None:
        scope, keyword = self._scope, node.children[0].type
        exports = keyword == "export" or "-x" in map(text_of, node.children)
        for part in node.named_children:
            name = text_of(part).partition("=")[0]
            if keyword == "local" and self._hidden:
                self._hidden[-1].setdefault(name, scope.variables.get(name))
            if part.type == "variable_assignment":
                name = self._assign(part)
            elif keyword in ("local", "unset"):
                scope.variables[name] = []
                scope.exported.discard(name)
            elif "=" in (word := value_of(part, scope)):
                name, _, value = word.partition("=")
                scope.variables[name] = [value]
            if exports:
                scope.exported.add(name)

    def _command(self, node: Node, asked: bool) -> bool | None:
        redirects = _redirects(node)
        # The grammar takes the words after a redirection for more of its targets.
        late = [word for one in redirects for word in one.children_by_field_name("destination")[1:]]
        stated = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *late]
        words = words_of(stated, self._scope)
        outer, self._scope = self._scope, self._scope.copy()
        self._scope.exported |= {
            self._assign(one) for one in node.children if one.type == "variable_assignment"
        }
        env, self._scope = self._scope.environment, outer
        if not words:
            return True
        if words[0].startswith("--"):
            cure = "End the line before it with `\\`, with no comment in between"
            refuse(place_of(node), "starts with a flag, so the shell would not pass it on", cure)
        if words[0] in self._functions:
            self._call(self._functions[words[0]], words[1:], env)
        elif not self._built_in(node, words):
            self._write(words, redirects)
            self.script.commands.append(Command(place_of(node), words, env))
            self._scope.is_reached = not (words[0] == "exec" and words[1:])
        return _ANSWERS.get(words[0], None if asked or words[0] in _QUESTIONS else True)

    def _call(self, body: Node, arguments: list[str], env: Mapping[str, str]) -> None:
        scope = self._scope
        prefixes = {name: [value] for name, value in env.items() if scope.environment.get(name) != value}
        self._hidden.append({name: scope.variables.get(name) for name in prefixes})
        own, scope.arguments = scope.arguments, arguments
        scope.variables |= prefixes
        scope.exported |= prefixes.keys()
        with self._landing("return"):
            self.run(body)
        self._scope.arguments = own
        restored = self._scope.variables | self._hidden.pop()
        self._scope.variables = {name: value for name, value in restored.items() if value is not None}

    def _built_in(self, node: Node, words: list[str]) -> bool:
        scope = self._scope
        match words:
            case ["eval", *rest]:
                self.run(parse("\n" * node.start_point[0] + " ".join(rest)))
            case ["exit", *status]:
                # Read on past a certain `exit 1`: it checks something outside the file, such as arguments.
                scope.is_reached = status not in ([], ["0"]) and not self._doubts
            case ["return" | "break" | "continue" as keyword, *_]:
                self._jumps.append(_Jump(keyword, scope.copy(), node))
                scope.is_reached = False
            case ["set", "--", *rest]:
                scope.arguments = rest
            case ["set", "-a" | "+a" as switch]:
                self._exports_all = switch == "-a"
            case ["shift", *rest] if scope.arguments:
                scope.arguments = scope.arguments[int(rest[0]) if rest and rest[0].isdecimal() else 1 :]
            case ["read" | "mapfile" | "readarray", *rest]:
                scope.variables |= {name: [gap(f"what {place_of(node)} reads")] for name in rest}
            case ["source" | ".", *_]:
                scope.notes.append(f"Left out the file that {place_of(node)} sources, and what it sets.")
            case _:
                return False
        return True

    def _write(self, words: list[str], redirects: Sequence[Node]) -> None:
        documents = [one for one in redirects if one.type == "heredoc_redirect"]
        if words[0] not in ("cat", "tee") or not documents:
            return
        parts = {part.type: part for part in documents[0].children}
        body = parts.get("heredoc_body")
        is_literal = not text_of(parts["heredoc_start"]).isidentifier()
        text = text_of(body) if body and is_literal else value_of(body, self._scope)
        outputs = [one for one in (*redirects, *documents[0].children) if text_of(one).startswith(">")]
        targets = [value_of(one.child_by_field_name("destination"), self._scope) for one in outputs]
        for path in words[1:] if words[0] == "tee" else targets:
            appends = "-a" in words or any(text_of(one).startswith(">>") for one in outputs)
            self.script.files[path] = (self.script.files.get(path, "") if appends else "") + text


def _is_in_background(node: Node) -> bool:
    return node.next_sibling is not None and node.next_sibling.type == "&"


def _redirects(node: Node) -> list[Node]:
    """A command's redirections. The grammar attaches those of a list's last command to the whole list."""
    while (parent := node.parent) and parent.type in ("list", "pipeline") and parent.children[-1] == node:
        node = parent
    return (
        parent.children_by_field_name("redirect") if parent and parent.type == "redirected_statement" else []
    )
