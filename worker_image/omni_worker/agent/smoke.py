"""The head's first request, through all its stages. Until that is settled the instance takes no traffic."""

import asyncio
import json
import logging
import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Final

import aiohttp
from yarl import URL

from omni_worker.agent.messages import TICK_SECONDS
from omni_worker.agent.settings import Settings
from omni_worker.agent.smoke_answer import fault_in
from omni_worker.api.keys import Keys
from omni_worker.contract.plan import API_KEY_VARIABLE, API_PORT, SmokeRequest
from omni_worker.contract.report import Obstacle, Reason, Report, SmokeOutcome

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS: Final = 5
_LONGEST_RETRY_SECONDS: Final = 300
# More than this is output, whatever else it holds.
_MOST_READ_BYTES: Final = 64 << 20
# These take a form, not JSON.
_FORM_PATHS: Final = ("/v1/videos", "/v1/images/edits")
# A NetworkPolicy may drop the packets to a peer.
_CONNECT_SECONDS: Final = 10
_TESTING: Final = Obstacle(reason=Reason.SMOKE_TESTING, message="the instance is answering its first request")


class SmokeTest:
    def __init__(self, settings: Settings, request: SmokeRequest, redact: Callable[[str], str]) -> None:
        self._settings = settings
        self._request = request
        self._redact = redact
        self._keys = Keys(settings.plan.server.key_dirs, settings.environment.get(API_KEY_VARIABLE))
        # These two files are beside the work directory, so they survive a restart of the container.
        self._attempt = settings.work_dir.with_name("omni-smoke-attempt")
        self._proof = settings.work_dir.with_name("omni-smoke-required")
        self._outcome: SmokeOutcome | None = None
        self._settled = False

    def applied_to(self, report: Report) -> Report:
        changes: dict[str, object] = {"smoke": self._outcome}
        if not self._settled and report.ready:
            changes |= {"ready": False, "obstacle": self._failure() or _TESTING}
        elif (
            not self._settled
            and self._outcome
            and report.obstacle
            and report.obstacle.reason != Reason.DRAINING
        ):
            # Report the smoke failure instead: the request may have crashed the stage that is now restarting.
            changes["obstacle"] = self._failure()
        return report.model_copy(update=changes)

    def _failure(self) -> Obstacle | None:
        if self._outcome is None:
            return None
        return Obstacle(reason=Reason.SMOKE_TEST_FAILED, message=self._outcome.error)

    async def run(self, can_serve: Callable[[], bool]) -> None:
        """Returns once the instance may take traffic. It is not tested again after a stage's restart."""
        wait = _FIRST_RETRY_SECONDS
        while True:
            while not can_serve():
                await asyncio.sleep(TICK_SECONDS)
            error = await self._try()
            self._settled = error is None or not await self._is_required()
            self._outcome = SmokeOutcome(answered=error is None, error=self._redact(error or ""))
            if error:
                log.warning("the smoke request failed: %s", error)
            if self._settled:
                return
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_RETRY_SECONDS)

    async def _try(self) -> str | None:
        # Do not repeat an optional request that ended the container, or it would do so at every start.
        if self._attempt.exists() and not (self._request.required or self._proof.exists()):
            return f"POST {self._request.path} was under way when the container ended"
        self._attempt.touch()
        error = await self._ask(self._settings.pod_ip)
        if error is None:
            self._attempt.unlink()
        return error

    async def _is_required(self) -> bool:
        peers = self._settings.plan.server.peers_host
        if self._request.required or self._proof.exists():
            return True
        if self._request.ask_peers and peers and await self._ask(peers) is None:
            log.info("an instance that serves has answered the smoke request, so it suits the model")
            self._proof.touch()
        return self._proof.exists()

    async def _ask(self, host: str) -> str | None:
        request, api = self._request, URL.build(scheme="http", host=host, port=API_PORT)
        headers = {"X-Request-Id": f"smoke-{uuid.uuid4().hex}"}
        if key := self._keys.any_key():
            headers["Authorization"] = f"Bearer {key.decode(errors='replace')}"
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS)
        try:
            async with (
                asyncio.timeout(request.timeout_seconds),
                aiohttp.ClientSession(api, headers=headers, timeout=timeout) as session,
            ):
                fault = await self._post(session)
        except TimeoutError:
            fault = f"got no whole answer in {request.timeout_seconds} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            fault = f"broke off: {type(error).__name__}"
        return fault and f"POST {request.path} {fault}"

    async def _post(self, session: aiohttp.ClientSession) -> str | None:
        path, body = self._request.path, self._request.body
        if path.startswith(_FORM_PATHS):
            form = {name: v if isinstance(v, str) else json.dumps(v) for name, v in body.items()}
            sending = session.post(path, data=form, allow_redirects=False)
        else:
            sending = session.post(path, json=body, allow_redirects=False)
        async with sending as response:
            answer = bytearray()
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > _MOST_READ_BYTES and response.status == HTTPStatus.OK:
                    return None
            return fault_in(response.status, response.content_type, bytes(answer))
