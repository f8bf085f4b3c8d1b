"""What the worker assumes of the installed engine."""

import pytest

from e2e.engine.install import CHOSEN
from e2e.review import ours
from e2e.review.source import Source


@pytest.fixture(scope="module")
def installed():
    return Source(CHOSEN.site_packages)


def test_every_route_of_the_engine_has_a_class(installed):
    routes = installed.routes()
    assert {"/v1/audio/speech", "/v1/realtime", "/collective_rpc"} <= routes.keys()
    assert [path for path in routes if ours.route_class(path) is None] == []


def test_the_connector_overrides_every_method_of_its_base_that_needs_state(installed):
    """It does not call the base's `__init__`, so an inherited method would raise in the engine's thread."""
    public = {name for name in installed.methods(ours.CONNECTOR_BASE) if not name.startswith("_")}
    assert {"put", "get", "cleanup"} <= public
    assert public - ours.HARMLESS_METHODS <= ours.connector_methods()
