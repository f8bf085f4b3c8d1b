"""In the head: keeps the engine's uploaded voices equal to a folder that all instances share.

The engine reads that folder only when it starts.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Final

from omni_worker.engine.patching import Foreign, around, patch_on_import

NOT_KEPT: Final = (
    "This voice lives on one instance, and is lost when that instance stops, as in a rollout. "
    "Set `voices.claimName` on the pipeline to keep voices."
)
# A volume that hangs must not hold up the requests that use no uploaded voice.
_PATIENCE_SECONDS: Final = 1

_Header = dict[str, str]


class Voices:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        # By path and inode, so that each file is opened once.
        self._headers: dict[tuple[str, int], _Header] = {}
        self._look: asyncio.Task[None] | None = None
        self._stuck = False

    def install(self) -> None:
        if self._folder:
            os.environ["SPEAKER_SAMPLES_DIR"] = self._folder
        patch_on_import({"vllm_omni.entrypoints.openai.serving_speech": self._patch_uploads})

    def _patch_uploads(self, module: ModuleType) -> None:
        async def upload(
            original: Callable[..., Foreign], speech: Foreign, *args: Foreign, **kwargs: Foreign
        ) -> Foreign:
            before = dict(speech.uploaded_speakers)
            try:
                voice = await original(speech, *args, **kwargs)
            except Exception:
                for name, kept in before.items():
                    speech.uploaded_speakers.setdefault(name, kept)
                raise
            if replaced := before.get(voice["name"].lower()):
                Path(replaced["file_path"]).unlink(missing_ok=True)
            return voice if "SPEAKER_SAMPLES_DIR" in os.environ else voice | {"warning": NOT_KEPT}

        around(module.OmniOpenAIServingSpeech, "upload_voice")(upload)
        around(module.OmniOpenAIServingSpeech, "upload_voice_embedding")(upload)

        @around(module.OmniOpenAIServingSpeech, "_evict_existing_upload")
        def _(_original: Callable[..., None], speech: Foreign, name: str, _as_typed: str) -> None:
            """Only forgets the old voice. The engine would delete it before it has checked the new upload."""
            _forget(speech, name)

    async def follow(self, speech: Foreign) -> None:
        """A voice that another instance has stored by now is known when this returns."""
        if self._folder is None or speech is None or self._stuck:
            return
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                # Wait out a scan that is under way, then scan again: it may have missed the voice.
                if self._look and not self._look.done():
                    await asyncio.shield(self._look)
                if not self._look or self._look.done():
                    self._look = asyncio.create_task(self._update(speech, self._folder))
                await asyncio.shield(self._look)
        except TimeoutError:
            self._stuck = bool(self._look and not self._look.done())

    async def _update(self, speech: Foreign, folder: str) -> None:
        try:
            # The lock keeps this instance's own uploads from falling between the listing and its use.
            async with speech._upload_lock:
                self._headers = await asyncio.to_thread(self._read, folder)
                _adopt(speech, self._headers)
        except OSError:
            # The voices that were last seen stay.
            pass
        finally:
            self._stuck = False

    def _read(self, folder: str) -> dict[tuple[str, int], _Header]:
        from safetensors import SafetensorError, safe_open

        files = [
            (file.path, file.inode()) for file in os.scandir(folder) if file.name.endswith(".safetensors")
        ]
        headers = {file: self._headers[file] for file in files if file in self._headers}
        for file in set(files) - headers.keys():
            # One that is still being written is tried again at the next look.
            with suppress(OSError, SafetensorError), safe_open(file[0], framework="pt") as opened:
                headers[file] = opened.metadata() or {}
        return headers


def _forget(speech: Foreign, name: str) -> None:
    speech.uploaded_speakers.pop(name, None)
    speech._ref_audio_data_url_cache.pop(name, None)
    speech._speaker_cache.clear(name)


def _adopt(speech: Foreign, headers: dict[tuple[str, int], _Header]) -> None:
    voices = [speech._speaker_metadata_from_header(header, path) for (path, _), header in headers.items()]
    usable = [
        voice for voice in voices if "voice_name_lower" in voice and type(voice.get("created_at")) is int
    ]
    # Of two uploads under one name, every instance takes the same.
    usable.sort(key=lambda voice: (voice["created_at"], voice["file_path"]))
    stored = {voice["voice_name_lower"]: voice for voice in usable}
    for name, known in list(speech.uploaded_speakers.items()):
        if name not in stored or stored[name]["file_path"] != known["file_path"]:
            _forget(speech, name)
    for name, voice in stored.items():
        speech.uploaded_speakers.setdefault(name, voice)
        # Stages cache a voice by name and timestamp, so the next upload must get a later timestamp.
        speech._last_upload_ts = max(speech._last_upload_ts, voice["created_at"])
    speech._drop_shadowing_uploads()
