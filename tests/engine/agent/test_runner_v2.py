"""Model runner v2 needs a GPU, but its scheduler's bookkeeping and the head's API run anywhere."""

from types import SimpleNamespace

import fastapi
import pytest
from fastapi.testclient import TestClient
from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus
from vllm_omni.core.sched.omni_scheduling_coordinator import OmniSchedulingCoordinator

from omni_worker.engine import lost_input
from omni_worker.engine.runner_hooks import requests_with_input


def test_a_chunk_that_still_runs_is_work_although_its_request_waits_for_the_next():
    coordinator = OmniSchedulingCoordinator(scheduler_max_num_seqs=4, stage_id=1, async_chunk=True)
    request = Request("a", [1], SamplingParams(), None)
    request.external_req_id = "a"
    scheduler = SimpleNamespace(
        requests={"a": request}, chunk_transfer_adapter=None, input_coordinator=coordinator
    )
    request.status, request.num_in_flight_tokens = RequestStatus.RUNNING, 25
    coordinator._process_chunk_queue([request], [], RequestStatus.RUNNING, set())
    assert request.status is RequestStatus.WAITING_FOR_CHUNK
    assert requests_with_input(scheduler) == 1

    request.num_in_flight_tokens = 0
    assert requests_with_input(scheduler) == 0
    coordinator.requests_with_ready_chunks.add("a")
    assert requests_with_input(scheduler) == 1


@pytest.mark.parametrize(
    ("detail", "status"), [(f"Speech generation failed: {lost_input.MESSAGE}", 503), ("CUDA error", 500)]
)
def test_only_a_request_whose_input_was_lost_is_told_to_try_again(detail, status):
    module = SimpleNamespace(FastAPI=type("FastAPI", (fastapi.FastAPI,), {}))
    lost_input.restore_status(module)
    app = module.FastAPI()

    @app.get("/")
    def fail():
        raise fastapi.HTTPException(500, detail)

    answer = TestClient(app).get("/")
    assert (answer.status_code, "retry-after" in answer.headers) == (status, status == 503)
    assert detail.endswith(answer.json().get("detail") or answer.json()["error"]["message"])
