"""The engine's transports around the connector. Runner v2 needs Triton, so its classes are driven alone."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.request import RequestStatus
from vllm_omni.core.sched.omni_scheduling_coordinator import OmniSchedulingCoordinator
from vllm_omni.diffusion.worker.stage_payload import DiffusionStagePayloadMixin
from vllm_omni.distributed.omni_connectors import factory
from vllm_omni.distributed.omni_connectors.connectors.mooncake_transfer_engine_connector import (
    MooncakeTransferEngineConnector,
)
from vllm_omni.distributed.omni_connectors.transfer_adapter.chunk_transfer_adapter import (
    OmniChunkTransferAdapter,
)
from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClientBase
from vllm_omni.worker_v2.omni_data_plane import OmniRunnerDataPlane

from e2e.waiting import eventually
from omni_worker.connector.settings import Settings
from omni_worker.contract.plan import Connector, Implementation
from omni_worker.engine.connector import OperatorConnector
from omni_worker.engine.connector_hooks import PATCHES
from omni_worker.engine.wiring import connector_environment
from tests.support import connector_engine as engine
from tests.support.connector_ends import PATIENCE, SENDER


def model_config(stage, **more):
    extra = engine.ENTRY["extra"] | {"role": "receiver" if stage else "sender"}
    return SimpleNamespace(stage_id=stage, stage_connector_config=engine.ENTRY | {"extra": extra}, **more)


def advertised(stage, replica_id=0):
    """What the head tells the readers of a stage."""
    client = object.__new__(StageEngineCoreClientBase)
    client.stage_id, client.replica_id = stage, replica_id
    client.client_addresses = {"replica_host": SENDER.host}
    client.vllm_config = SimpleNamespace(model_config=model_config(stage))
    return client._build_payload_sender_info()


@pytest.mark.parametrize("stage", [0, 1], ids=["first stage", "middle stage"])
def test_runner_v2_streams_from_any_replica(ends, stage):
    def data_plane(stage, host, **more):
        with mock.patch.dict(os.environ, ends.changed(host=host).environment()):
            return ends.closing(OmniRunnerDataPlane(None, model_config(stage, async_chunk=True, **more)))

    builder = f"{engine.__name__}.{engine.to_chunk.__name__}"
    talker = data_plane(stage, SENDER.host, worker_type="ar", custom_process_next_stage_input_func=builder)
    vocoder = data_plane(stage + 1, "127.0.0.3", worker_type="generation")
    assert vocoder._omni_connector.on_arrival == vocoder._work_available.set

    scheduler = OmniSchedulingCoordinator(8, stage + 1, async_chunk=True)
    request = SimpleNamespace(
        request_id="inner",
        external_req_id="outer",
        status=RequestStatus.WAITING,
        payload_sender_info=advertised(stage, replica_id=103),
    )
    scheduler.process_pending_chunks([request], [], set(), set())
    assert [handle.payload_sender_info for handle in scheduler.pending_chunk_registrations] == [
        advertised(stage)
    ]
    vocoder.register_receivers(scheduler.pending_chunk_registrations)
    talker.register_request(SimpleNamespace(req_id="other", external_req_id="outer"))
    for codes in (torch.arange(1, 9), torch.arange(50_000)):
        talker.complete_outputs(
            req_ids=["other"], inter_stage_outputs=[{"audio": codes}], sampled_token_ids=None
        )
        eventually(lambda: "inner" in vocoder.get_omni_connector_output().chunk_ready_req_ids, PATIENCE)
        assert torch.equal(vocoder.pop_local_stage_payload("inner")["codes"]["audio"], codes)


def test_a_full_payload_reaches_the_next_runner(ends):
    with mock.patch.dict(os.environ, ends.changed(host="127.0.0.3").environment()):
        vocoder = ends.closing(
            OmniRunnerDataPlane(None, model_config(1, async_chunk=False, worker_type="generation"))
        )
    handle = SimpleNamespace(request_id="inner", external_req_id="outer", payload_sender_info=advertised(0))
    vocoder.register_receivers([handle])
    talker, codes = ends.closing(OperatorConnector({"stage_id": 0}, ends.settings)), torch.arange(50_000)
    assert talker.put("0", "1", "outer_0_0", {"codes": {"audio": codes}})[0]
    assert torch.equal(eventually(lambda: vocoder.pop_local_stage_payload("inner"))["codes"]["audio"], codes)


@pytest.mark.parametrize("implementation", Implementation)
def test_an_edge_that_is_not_wired_follows_the_implementation(implementation, tmp_path):
    chosen = Connector(implementation=implementation, buffer_bytes=1, buffer_ttl_seconds=1)
    with (
        mock.patch.dict(os.environ, connector_environment(chosen, pod_ip=SENDER.host, runtime_dir=tmp_path)),
        mock.patch.dict(factory.OmniConnectorFactory._registry),
    ):
        PATCHES[factory.__name__](factory)
        created = OmniChunkTransferAdapter.create_connector(SimpleNamespace(stage_id=1))
    assert isinstance(created, OperatorConnector) == (implementation is Implementation.OPERATOR)


def test_a_diffusion_stage_hands_its_output_to_the_next(ends):
    def runner(stage):
        created = DiffusionStagePayloadMixin()
        created.od_config = SimpleNamespace(
            stage_id=stage,
            stage_output_payload_keys=["latents"],
            stage_input_payload_keys=["latents"],
            stage_input_optional_payload_keys=[],
        )
        created._target_device = torch.device("cpu")
        manager = engine.kv_manager(ends.changed(host=f"127.0.0.{2 + stage}"), stage=stage)
        created.init_omni_connectors(created.od_config, ends.closing(manager), synchronous=True)
        return created

    latents = torch.arange(200_000).bfloat16().reshape(400, 500).T
    output = SimpleNamespace(custom_output={"latents": latents})
    runner(0)._maybe_send_stage_payload([SimpleNamespace(request_id="r")], [output])
    assert "latents" not in output.custom_output
    request = SimpleNamespace(request_id="r", prompt=output.custom_output)
    runner(1)._maybe_recv_stage_payload(request)
    assert torch.equal(request.prompt["additional_information"]["latents"], latents)


def test_the_engine_takes_its_address_from_the_pod():
    settings = Settings(host="127.0.0.9", buffer_bytes=1, ttl_seconds=1)
    with mock.patch.dict(os.environ, settings.environment(), POD_IP=settings.host):
        assert StageEngineCoreClientBase._detect_local_ip() == settings.host
        assert MooncakeTransferEngineConnector._get_local_ip(None) == settings.host
