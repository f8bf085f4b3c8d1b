"""Every link between the manual's pages leads to a file and a heading that exist."""

import re

import pytest

from e2e.paths import ROOT
from tests.support.manual import FENCED, PAGES

LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert [link for link in LINK.findall(prose(page)) if is_broken(*link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in LINK.findall(prose(ROOT / "README.md"))}
    assert set(ROOT.glob("docs/*.md")) - listed == set()
