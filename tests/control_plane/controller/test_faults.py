"""Whatever happens to the operator or its connection, it ends where an undisturbed run does."""

import itertools
import random

import pytest

from e2e.waiting import eventually
from tests.support.api_proxy import FAILURES
from tests.support.convergence import History, end_state
from tests.support.pipelines import STAGES, three_stages

pytestmark = pytest.mark.usefixtures("operator")

# A step of a pipeline's life: the change, the most instances, and the fewest that serve.
LIFE = [
    (lambda pipeline: pipeline.create(), 1, 0),
    (lambda pipeline: pipeline.edit(image="worker:2"), 2, 1),
    (lambda pipeline: pipeline.edit(replicas=2, stages=three_stages(talker={"replicas": 2})), 2, 1),
    (lambda pipeline: pipeline.edit(replicas=1), 2, 1),
]
# More than any step takes.
MOST_WRITES = 32


@pytest.fixture
def history(api):
    with History(api) as recording:
        yield recording


def assert_alike(pipelines, reference):
    reference.settle()
    for pipeline in pipelines:
        pipeline.settle()
        try:
            eventually(lambda each=pipeline: end_state(each) == end_state(reference))
        except AssertionError:
            assert end_state(pipeline) == end_state(reference)


def is_gone(pipeline):
    return not pipeline.children() and not pipeline.items("Pod")


def live_through_stops(allowances, new_pipeline, operator, proxy, history):
    """In each step of their lives, the operator dies after a different number of writes to each pipeline."""
    reference, pipelines = new_pipeline(), [new_pipeline() for _ in allowances]
    for change, most, least_serving in LIFE:
        since = history.mark(reference)
        proxy.allowances = {each.namespace: count for each, count in zip(pipelines, allowances, strict=True)}
        for pipeline in (reference, *pipelines):
            change(pipeline)
        for pipeline in pipelines:
            pipeline.eventually(
                lambda each=pipeline: not proxy.allowances[each.namespace] or each.is_settled()
            )
        left = [proxy.allowances[each.namespace] for each in pipelines]
        assert left[0] == 0, "no run was cut short"
        assert left[-1] > 0, "some writes were never the last"
        operator.kill()
        proxy.heal()
        operator.start()
        assert_alike(pipelines, reference)
        for pipeline in pipelines:
            history.assert_within(pipeline, since=since, most=most, least_serving=least_serving)
    assert [history.heads_created(pipeline) for pipeline in pipelines] == [3] * len(pipelines)

    operator.kill()
    for pipeline in pipelines:
        pipeline.delete()
    for pipeline in pipelines:
        eventually(lambda each=pipeline: is_gone(each), 180)


def test_stopping_after_some_writes(new_pipeline, operator, proxy, history):
    live_through_stops([1, 4, 7, 11, MOST_WRITES], new_pipeline, operator, proxy, history)


@pytest.mark.soak
def test_stopping_after_each_single_write(new_pipeline, operator, proxy, history):
    live_through_stops(range(1, MOST_WRITES + 1), new_pipeline, operator, proxy, history)


def live_through(disturb, new_pipeline, proxy, history, count):
    pipelines = [new_pipeline() for _ in range(count)]
    for change, most, least_serving in LIFE:
        since = history.mark(pipelines[0])
        for pipeline in pipelines:
            change(pipeline)
        for pipeline in pipelines:
            pipeline.eventually(lambda each=pipeline: disturb() or each.is_settled())
            history.assert_within(pipeline, since=since, most=most, least_serving=least_serving)
    assert [history.heads_created(pipeline) for pipeline in pipelines] == [3] * count
    proxy.heal()
    assert_alike(pipelines, new_pipeline().create(**pipelines[0].get()["spec"]))


SIZES = [1, pytest.param(8, marks=pytest.mark.soak)]


@pytest.mark.parametrize("count", SIZES)
def test_throttling_errors_resets_and_lost_answers(new_pipeline, proxy, history, count):
    proxy.failure_rate = 0.12

    live_through(lambda: None, new_pipeline, proxy, history, count)

    assert set(proxy.failures) == set(FAILURES)


def test_an_edit_lands_though_no_two_writes_in_a_row_succeed(pipeline, proxy):
    pipeline.create().settle()
    proxy.failing_applies = itertools.cycle([False, True])

    pipeline.edit(replicas=3, stages=three_stages(talker={"replicas": 2})).settle()

    assert pipeline.get()["status"]["readyReplicas"] == 3


@pytest.mark.parametrize("count", SIZES)
def test_watches_that_drop_and_expire(new_pipeline, proxy, history, count):
    chance = random.Random(0)

    live_through(lambda: proxy.end_watches(gone=chance.random() < 0.3), new_pipeline, proxy, history, count)


@pytest.mark.parametrize("count", SIZES)
def test_watches_that_lag_the_operators_own_writes(new_pipeline, proxy, history, count):
    proxy.lag = dict.fromkeys(("deployments", "controllerrevisions", "services", "omnistages"), 4)

    live_through(lambda: None, new_pipeline, proxy, history, count)


def test_deletions_during_a_gap_are_found(api, new_pipeline, operator, proxy):
    pipeline, deleted = new_pipeline().create().settle(), new_pipeline().create().settle()
    before = end_state(pipeline)
    proxy.deaf = True

    deleted.delete()
    api.delete("Service", pipeline.namespace, "demo")
    api.delete("Deployment", pipeline.namespace, pipeline.items("Deployment")[0]["metadata"]["name"])
    eventually(lambda: is_gone(deleted) and len(pipeline.items("Pod")) == len(STAGES) - 1)
    proxy.end_watches(gone=True)
    proxy.heal()

    pipeline.eventually(lambda: pipeline.is_settled() and end_state(pipeline) == before)
    eventually(lambda: operator.metric("omni_operator_managed_pipelines") == 1)
    assert is_gone(deleted)


def test_resets_while_watches_are_reopened(operator, pipeline, proxy):
    pipeline.create().settle()
    proxy.reset_on = "watch=true"
    before = operator.metric("omni_operator_api_requests_total", verb="watch", code="error")

    proxy.end_watches()
    pipeline.edit(replicas=2)
    eventually(
        lambda: operator.metric("omni_operator_api_requests_total", verb="watch", code="error") > before + 20
    )
    proxy.heal()

    pipeline.settle()


@pytest.mark.soak
def test_liveness_fails_while_watches_are_dead(operator, pipeline, proxy):
    proxy.reset_on = "watch=true"
    proxy.end_watches()

    eventually(lambda: operator.get("/livez")[0] == 503, 300)

    assert operator.metric("omni_operator_watches_healthy") == 0
    proxy.heal()
    pipeline.create().settle()
    eventually(lambda: operator.get("/livez")[0] == 200)


def test_a_namespace_goes_while_the_operator_is_down(api, operator, pipeline):
    pipeline.create().settle()
    operator.kill()
    path = f"/api/v1/namespaces/{pipeline.namespace}"

    api.call("delete", path)

    eventually(lambda: api.wait(api.client.find(path)) is None, 180)


def random_edit(chance):
    stage = chance.choice(STAGES)
    return chance.choice(
        [
            {"replicas": chance.randrange(4)},
            {"image": chance.choice(["worker:1", "worker:2", "bad:1"])},
            {
                "stages": three_stages(
                    **{stage: {"env": [{"name": "LEVEL", "value": str(chance.randrange(2))}]}}
                )
            },
            {"stages": three_stages(**{stage: {"replicas": chance.randint(1, 3)}})},
            {"stages": three_stages(**{stage: {"autoscaling": {"maxReplicas": 3}}})},
            {"stages": chance.choice([[], [{"name": "no-such-stage"}]])},
            {
                "service": {
                    "port": chance.choice([80, 8000]),
                    "type": chance.choice(["ClusterIP", "NodePort"]),
                }
            },
            {"rollout": {"maxSurge": chance.randrange(3), "maxUnavailable": chance.randint(1, 2)}},
            {"networkPolicy": {"enabled": chance.random() < 0.5}},
            {"suspend": chance.random() < 0.5},
        ]
    )


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 23), marks=pytest.mark.soak)], ids=str)
def test_random_edits_end_where_a_fresh_create_would(new_pipeline, seeds):
    runs = [(new_pipeline().create(), random.Random(seed)) for seed in seeds]
    for _ in range(10):
        for pipeline, chance in runs:
            generation = pipeline.edit(**random_edit(chance)).get()["metadata"]["generation"]
            if chance.random() < 0.7:
                eventually(lambda p=pipeline, g=generation: p.get()["status"]["observedGeneration"] == g)

    for pipeline, chance in runs:
        # Counts are spelt out, since one that the spec leaves open stays where it was, by design.
        counts = {stage: {"replicas": chance.randint(1, 2)} for stage in STAGES}
        image = pipeline.get()["spec"].get("image", "worker:1").replace("bad", "worker")
        service = {"type": "ClusterIP"}
        pipeline.edit(suspend=False, image=image, stages=three_stages(**counts), service=service)
    for pipeline, _ in runs:
        assert_alike([pipeline], new_pipeline().create(**pipeline.get()["spec"]))
