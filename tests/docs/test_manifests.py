"""Every pipeline that the manual shows can be copied and applied."""

import re

import pytest

from omni_operator.api.documents import load_documents
from omni_operator.render.preview import preview
from omni_operator.render.settings import Installation
from tests.support.manual import blocks

HERE_DOCUMENT = re.compile(r"<<-? ?'?EOF'?\n(.*?)^ *EOF$", re.MULTILINE | re.DOTALL)


def yaml_blocks():
    for block in blocks():
        for text in [block.code] if block.language in ("yaml", "yml") else HERE_DOCUMENT.findall(block.code):
            yield block.place, text


# A `spec` with no kind is a piece of a pipeline, which fails for not being whole.
BLOCKS = {place: text for place, text in yaml_blocks() if re.search("^spec:|^kind: OmniPipeline", text, re.M)}


def test_the_readme_shows_a_pipeline():
    assert any(place.startswith("README.md") and "OmniPipeline" in text for place, text in BLOCKS.items())


@pytest.mark.parametrize("place", BLOCKS)
def test_a_pipeline_in_the_manual_validates_and_renders(place):
    for manifest in load_documents(BLOCKS[place].encode()):
        if manifest.get("kind", "OmniPipeline") == "OmniPipeline":
            assert "Service" in {child["kind"] for child in preview(manifest, Installation())}
