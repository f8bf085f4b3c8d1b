"""Two copies of the real vocoder in one container."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.waiting import eventually
from tests.support.engine_pods import START_SECONDS, TTS, is_whole, pods, speak


@pytest.mark.soak
def test_both_copies_serve_and_one_that_crashes_is_replaced_alone():
    talker, vocoder = TTS.stages
    plan = TTS.model_copy(update={"stages": (talker, vocoder.model_copy(update={"copies": 2}))})
    with pods(plan) as start:
        head, worker = start("talker"), start("code2wav")

        def both_serve():
            head.wait_ready(START_SECONDS)
            eventually(lambda: head.report().stages[1].replicas == 2, START_SECONDS)
            # The head takes the replicas in turn.
            with ThreadPoolExecutor(4) as pool:
                return all(map(is_whole, pool.map(lambda _: speak(), range(4))))

        assert both_serve()
        worker.model_process(1).kill()
        eventually(lambda: worker.metric("omni_stage_restarts_total", cause="crashed") == 1)
        worker.wait_ready(START_SECONDS)
        assert both_serve()
        assert worker.metric("omni_stage_restarts_total") == 1
