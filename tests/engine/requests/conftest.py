"""One real speech pipeline for this folder. The last test of test_speech.py stops it.

test_other_models.py needs the same addresses, so it must sort before every file that uses this pipeline.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e.engine.models import QWEN3_TTS
from e2e.paths import MODELS
from e2e.support.api import Api
from omni_worker.contract.plan import Model
from tests.support.collectors import http_collector
from tests.support.engine_pods import API, AUTHORIZED, brief_plan, serving
from tests.support.generated.cases import MAX_BODY_BYTES
from tests.support.request_faults import sitecustomize as request_faults
from tests.support.secret_volumes import write_secret
from tests.support.speech_callers import KEYS, LIMIT


def model_that_clones_voices(directory):
    """The tiny checkpoint says that it has only built-in voices."""
    for file in (MODELS / QWEN3_TTS).iterdir():
        (directory / file.name).symlink_to(file)
    config = json.loads((directory / "config.json").read_text()) | {"tts_model_type": "any"}
    (directory / "config.json").unlink()
    (directory / "config.json").write_text(json.dumps(config))
    return config["talker_config"]["hidden_size"]


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    keys, one_key, voices, faults, model = map(
        tmp_path_factory.mktemp, ["keys", "key", "voices", "faults", "m"]
    )
    write_secret(keys, KEYS)
    write_secret(one_key, {"default": ""})
    width = model_that_clones_voices(model)
    with http_collector() as (collector, spans):
        plan = brief_plan(
            "speech",
            args=("--root-path=/", '--allowed-origins=["*"]'),
            key_dirs=(str(keys), str(one_key)),
            max_body_bytes=MAX_BODY_BYTES,
            max_concurrent_requests=LIMIT,
            # Another instance is ready.
            peers_host="127.0.0.99",
            tracing_endpoint=collector,
            voices_dir=str(voices),
        ).model_copy(update={"model": Model(source=str(model), offline=True)})
        injecting = {
            "PYTHONPATH": str(Path(request_faults.__file__).parent),
            "OMNI_TEST_FAULT_DIR": str(faults),
        }
        with serving(plan, VLLM_API_KEY="a-stale-key", **injecting) as containers:
            Api(API, AUTHORIZED).speak()
            yield SimpleNamespace(
                plan=plan,
                containers=containers,
                head=containers[0],
                keys=keys,
                one_key=one_key,
                voices=voices,
                spans=spans,
                width=width,
            )
