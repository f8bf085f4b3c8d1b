"""In the head: follows each piece of work into the engine and out of it, for the request that it serves.

Every route ends in the same few calls of the engine, so checks and counts made here hold for all of them.
"""

import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from types import ModuleType
from typing import Final

from omni_worker.api.call import Call, current_call
from omni_worker.api.records import Usage
from omni_worker.api.refusal import Refusal, invalid
from omni_worker.engine import api_rules, lost_input, work_checks
from omni_worker.engine.mistakes import Mistakes, refuse
from omni_worker.engine.patching import Foreign, around, patch_on_import
from omni_worker.engine.served import Served

_NO_INPUT_FOR_DIFFUSION: Final = "produced no valid inputs for diffusion"


@dataclass
class _Running:
    call: Call
    # The fields of `Usage`. The router's thread adds to them, and the API's takes them.
    counts: Counter[str] = field(default_factory=Counter)
    # The first stage stopped before the model had finished.
    cut_short: bool = False


def _is_cut_short(output: Foreign, defaults: Foreign) -> bool:
    own_stops = (None, *(getattr(defaults, "stop_token_ids", None) or ()))
    return str(output.finish_reason) == "length" or output.stop_reason not in own_stops


def _failure(error: Exception, running: _Running) -> Refusal:
    if running.cut_short and _NO_INPUT_FOR_DIFFUSION in str(error):
        return invalid(
            "size", "needs more tokens than the first stage may make. Reduce it, or raise `max_tokens`."
        )
    if lost_input.MESSAGE in str(error):
        return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, lost_input.MESSAGE, retry_after_seconds=1)
    status = getattr(error, "status_code", None) or HTTPStatus.INTERNAL_SERVER_ERROR
    return Refusal(HTTPStatus(status), str(error) or type(error).__name__)


class Work:
    def __init__(self) -> None:
        self._mistakes = Mistakes()
        self._most_pixels: int | None = None
        # By the engine's id.
        self._running: dict[str, _Running] = {}

    def limit_to(self, served: Served) -> None:
        self._mistakes.text_limit, self._most_pixels = served.text_limit, served.most_pixels

    def install(self) -> None:
        patch_on_import(self._mistakes.patches)
        patch_on_import(
            {
                "vllm_omni.engine.async_omni_engine": self._patch_entry,
                "vllm_omni.engine.stage_pool": self._patch_outputs,
                "vllm_omni.entrypoints.async_omni": self._patch_exit,
            }
        )

    def _patch_entry(self, module: ModuleType) -> None:
        @around(module.AsyncOmniEngine, "add_request_async")
        async def _(original: Callable[..., Foreign], engine: Foreign, **arguments: Foreign) -> None:
            # The engine warms itself up with requests of its own.
            if (call := current_call.get()) is None:
                await original(engine, **arguments)
                return
            prompt, work = arguments["prompt"], arguments["request_id"]
            if isinstance(prompt, dict) and "prompt_token_ids" not in prompt:
                self._mistakes.check_length(prompt.get("prompt"))
            named = api_rules.prompt_field(call.route)
            refusals = work_checks.refusals(engine, arguments, field=named, most_pixels=self._most_pixels)
            if refusal := call.refuse_work() or next(filter(None, refusals), None):
                refuse(call, refusal)
            self._running[work] = _Running(call)
            await original(engine, **arguments)
            call.begin_work(work)
            await call.on_accepted()

        @around(module.AsyncOmniEngine, "_build_add_request_message")
        def _(original: Callable[..., Foreign], engine: Foreign, **arguments: Foreign) -> Foreign:
            message = original(engine, **arguments)
            tokens = getattr(message.prompt, "prompt_token_ids", None) or ()
            self._count(message.request_id, "input_tokens", len(tokens))
            return message

    def _patch_exit(self, module: ModuleType) -> None:
        @around(module.AsyncOmni, "_log_summary_and_cleanup")
        def _(original: Callable[..., None], client: Foreign, work: str, *args: str, **kwargs: str) -> None:
            if running := self._running.pop(work, None):
                running.call.end_work(work, Usage.model_validate(dict(running.counts)))
            original(client, work, *args, **kwargs)

        @around(module.AsyncOmni, "_process_orchestrator_results")
        async def _(
            original: Callable[..., Foreign], client: Foreign, work: str, *args: Foreign
        ) -> AsyncIterator[Foreign]:
            try:
                async for output in original(client, work, *args):
                    yield output
            except Exception as error:
                if running := self._running.get(work):
                    running.call.failure, running.call.failed_work = _failure(error, running), work
                raise

        @around(module.AsyncOmni, "_final_output_handler")
        def _(original: Callable[..., None], client: Foreign) -> None:
            """Starts the task that serves all requests in an empty context, so the first does not own it."""
            contextvars.Context().run(original, client)

    def _patch_outputs(self, module: ModuleType) -> None:
        """Counts outputs as they are made, so that a stream that its client leaves is counted too."""

        @around(module.StagePool, "process_llm_raw_outputs")
        def _(
            original: Callable[..., Foreign], pool: Foreign, replica: int, batch: Foreign, **kwargs: Foreign
        ) -> Foreign:
            for output in batch.outputs if pool.stage_id == 0 else ():
                if running := self._running.get(output.request_id):
                    # Under model runner v2 a stage may keep its tokens to itself, and tell only their count.
                    counted = running.counts["output_tokens"] + len(output.new_token_ids)
                    running.counts["output_tokens"] = max(counted, output.num_generation_tokens or 0)
                    running.cut_short = _is_cut_short(output, pool.stage_client.default_sampling_params)
            return original(pool, replica, batch, **kwargs)

        @around(module.StagePool, "record_output_timestamps")
        def _(original: Callable[..., None], pool: Foreign, outputs: Foreign, **kwargs: Foreign) -> None:
            original(pool, outputs, **kwargs)
            for output in outputs if pool.final_output else ():
                kind = pool._infer_output_unit_type([output], token_count=0)
                if kind == "image":
                    self._count(output.request_id, "images", pool._count_images(output))
                elif kind == "audio":
                    *_, seconds = pool._collect_audio_metrics([output], use_default_sample_rate=True)
                    self._count(output.request_id, "audio_seconds", seconds)

    def _count(self, work: str, kind: str, amount: Foreign) -> None:
        if running := self._running.get(work):
            running.counts[kind] += amount
