"""What `make review-engine` finds between the two supported versions."""

import pytest

from e2e.engine.install import Engine
from e2e.review import ours
from e2e.review.findings import findings
from e2e.review.source import Source
from omni_worker.contract.engines import EngineVersion


@pytest.fixture(scope="module")
def before():
    return Source(Engine(EngineVersion.V0_30).site_packages)


@pytest.fixture(scope="module")
def after():
    return Source(Engine(EngineVersion.V0_32).site_packages)


def test_the_review_follows_every_hook_into_the_engine(before, after):
    followed = {name.rpartition(".")[2] for side in (before, after) for name in ours.hooked(side)}
    of_other_libraries = {"build_middleware_stack", "get_device_capability", "get_device_name"}
    assert ours.wrapped_names() - followed == of_other_libraries


def test_it_points_at_what_a_worker_for_the_version_before_lacked(before, after, monkeypatch):
    old_routes, old_methods = before.routes(), set(before.methods(ours.CONNECTOR_BASE))
    monkeypatch.setattr(ours, "route_class", lambda path: "open" if path in old_routes else None)
    monkeypatch.setattr(ours, "connector_methods", lambda: old_methods)

    text = "\n".join(line for lines in findings(before, after).values() for line in lines)

    for expected in (
        "StageDiffusionClient.add_request_async: changed",
        "get_wakeup_generation: our connector lacks it",
        "cleanup_prefix: our connector lacks it",
        "/release_kv_cache_memory: has no class",
        "/shutdown_weight_transfer_engine: has no class",
        "/weight_checker: has no class",
        "/kv_event_sources: has no class",
        "/v1/seedvr2/restore-long: has no class",
        "--collect-stage-metrics: new",
        "DeployConfig.cuda_mps: new",
        "pi05: gone",
    ):
        assert expected in text
    assert "/v1/audio/speech:" not in text
