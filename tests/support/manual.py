"""The pages of the manual, and the code that they show."""

import os
import re
import sys
import textwrap
from typing import NamedTuple

from e2e.commands import run
from e2e.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

_CALLING = ROOT / "docs" / "calling-the-api.md"


class Block(NamedTuple):
    place: str
    language: str
    section: str
    code: str


def blocks(pages=PAGES):
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for block in FENCED.finditer(text):
            before = text[: block.start()]
            line, sections = before.count("\n") + 1, re.findall(r"^## (.*)", before, re.MULTILINE)
            place = f"{page.relative_to(ROOT)}:{line}"
            yield Block(place, block[1], sections[-1] if sections else "", textwrap.dedent(block[2]))


def call_the_api(section, url, key, folder):
    """Runs a section of "Calling the API" in the folder, as it is written. Returns what it printed."""

    def code(language, *sections):
        found = (
            each for each in blocks([_CALLING]) if each.language == language and each.section in sections
        )
        return "".join(each.code for each in found)

    place = {"cwd": folder, "env": os.environ | {"OMNI_URL": url, "OMNI_API_KEY": key}, "timeout": 600}
    from_shell = run("sh", "-ec", code("sh", section), **place)
    from_python = run(sys.executable, "-c", code("python", "Connect", section), **place)
    return from_shell.stdout + from_python.stdout
