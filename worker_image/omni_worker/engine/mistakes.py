"""In the head: notes a caller's mistake where the engine meets it, so that the guard answers with a 4xx.

The engine's handlers answer many with 500, or within a stream that has said 200.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from types import ModuleType
from typing import Final, NoReturn

from omni_worker.api.bodies import TextLimit
from omni_worker.api.call import Call, current_call
from omni_worker.api.refusal import Refusal
from omni_worker.engine import api_rules, faults, work_checks, work_rules
from omni_worker.engine.patching import Foreign, Patch, around

_TOO_LONG: Final = re.compile("maximum (model|context) length")
_WRONG_TYPE: Final = (
    "`sampling_params_list` must hold settings of the right types, such as a list for `stop`."
)


def refuse(call: Call, refusal: Refusal) -> NoReturn:
    from vllm_omni.errors import OmniClientError

    call.failure = refusal
    raise OmniClientError(refusal.message, status_code=refusal.status)


class Mistakes:
    def __init__(self) -> None:
        self.text_limit = TextLimit()

    @property
    def patches(self) -> dict[str, Patch]:
        return {
            "vllm_omni.entrypoints.async_omni": self._patch_generation,
            "vllm_omni.entrypoints.openai.batch_serving": self._patch_chat_batch,
            "vllm_omni.entrypoints.openai.serving_chat": self._patch_chat,
            "vllm_omni.entrypoints.openai.serving_speech": self._patch_speech,
        }

    def _too_long(self, call: Call) -> Refusal:
        return self.text_limit.refusal(api_rules.prompt_field(call.route))

    def check_length(self, text: object) -> None:
        """The guard has not seen the text of a form, or one that a WebSocket got in parts."""
        if (call := current_call.get()) and isinstance(text, str) and len(text) > self.text_limit.characters:
            refuse(call, self._too_long(call))

    @contextmanager
    def _blaming_input(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # An error with a `status_code` has been classified already, so leave it.
            if (
                (call := current_call.get())
                and faults.is_about_input(error)
                and not hasattr(error, "status_code")
            ):
                too_long = _TOO_LONG.search(str(error))
                call.failure = self._too_long(call) if too_long else work_rules.refusal_for(error)
            raise

    def _patch_speech(self, module: ModuleType) -> None:
        @around(module.OmniOpenAIServingSpeech, "_prepare_speech_generation")
        async def _(
            original: Callable[..., Foreign],
            speech: Foreign,
            request: Foreign,
            *args: Foreign,
            **kwargs: Foreign,
        ) -> Foreign:
            with self._blaming_input():
                self.check_length(request.input)
                return await original(speech, request, *args, **kwargs)

    def _patch_chat(self, module: ModuleType) -> None:
        @around(module.OmniOpenAIServingChat, "create_chat_completion")
        async def _(
            original: Callable[..., Foreign],
            chat: Foreign,
            request: Foreign,
            *args: Foreign,
            **kwargs: Foreign,
        ) -> Foreign:
            with self._blaming_input():
                if (call := current_call.get()) and (refusal := work_checks.refuse_logprobs(chat, request)):
                    refuse(call, refusal)
                return await original(chat, request, *args, **kwargs)

        @around(module.OmniOpenAIServingChat, "_preprocess_chat")
        async def _(original: Callable[..., Foreign], *args: Foreign, **kwargs: Foreign) -> Foreign:
            try:
                return await original(*args, **kwargs)
            except (AssertionError, LookupError) as error:
                raise ValueError("`messages` could not be made into a prompt:") from error

        @around(module.OmniOpenAIServingChat, "_to_sampling_params_list")
        def _(original: Callable[..., Foreign], chat: Foreign, settings: Foreign) -> Foreign:
            try:
                return original(chat, settings)
            except (AssertionError, AttributeError, LookupError) as error:
                raise ValueError(_WRONG_TYPE) from error

        @around(module.OmniOpenAIServingChat, "generate_diffusion_images")
        async def _(original: Callable[..., Foreign], chat: Foreign, **arguments: Foreign) -> Foreign:
            with self._blaming_input():
                return await original(chat, **arguments)

    def _patch_chat_batch(self, module: ModuleType) -> None:
        @around(module.OmniOpenAIServingChatBatch, "create_batch_chat_completion")
        async def _(original: Callable[..., Foreign], *args: Foreign) -> Foreign:
            with self._blaming_input():
                return await original(*args)

    def _patch_generation(self, module: ModuleType) -> None:
        @around(module.AsyncOmni, "generate")
        async def _(
            original: Callable[..., Foreign], *args: Foreign, **kwargs: Foreign
        ) -> AsyncIterator[Foreign]:
            with self._blaming_input():
                async with aclosing(original(*args, **kwargs)) as outputs:
                    async for output in outputs:
                        yield output
