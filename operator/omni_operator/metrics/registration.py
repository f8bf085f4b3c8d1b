"""Keeps the APIService, unless the cluster has another provider.

The program makes the APIService, not the chart: only it can look first, and only it knows the certificates.
The chart's ClusterRole owns the object, so the garbage collector removes it at uninstall.
"""

import asyncio
import logging
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.names import digest
from omni_operator.controller.client import ApiError, Client
from omni_operator.metrics.certificates import Issuer, Keyring, bundle_with, read_bundle, write_bundle
from omni_operator.metrics.server import METRICS_GROUP, METRICS_VERSION
from omni_operator.metrics.tls import AUTHENTICATION_PATH, Aggregator, Gate, NoAggregatorError

_API_SERVICES: Final = "/apis/apiregistration.k8s.io/v1/apiservices"
_NAME: Final = f"{METRICS_VERSION}.{METRICS_GROUP}"
_PATH: Final = f"{_API_SERVICES}/{_NAME}"
# Autoscalers use only the group's preferred version, so ours would hide a provider of the older one.
_OLDER_PATH: Final = f"{_API_SERVICES}/v1beta1.{METRICS_GROUP}"
_APPLY: Final = "application/apply-patch+yaml"
_MERGE: Final = "application/merge-patch+json"
_PRIORITY: Final = 100
_RETRY_SECONDS: Final = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Registration:
    namespace: str
    service: str
    # Both the Service's and ours.
    port: int
    # The ClusterRole that the APIService must not outlive.
    owner: str
    period_seconds: float = 10.0

    @property
    def host(self) -> str:
        return f"{self.service}.{self.namespace}.svc"

    @property
    def provider(self) -> str:
        return f"{self.namespace}/{self.service}"


class Registrar:
    def __init__(self, client: Client, gate: Gate, registration: Registration, issuer: Issuer) -> None:
        self._client = client
        self._gate = gate
        self._registration = registration
        self._issuer = issuer
        self._keyring = Keyring.start(issuer, datetime.now(UTC))
        # Once true, it stays true: trouble with the API server is no reason to leave the Service.
        self.ready = False
        self.state = "starting"

    async def run(self) -> None:
        while True:
            try:
                await self._reconcile()
            except NoAggregatorError as error:
                self._announce(f"failing: {error}", logging.ERROR)
            except ApiError as error:
                # Another replica wrote first.
                if error.code == HTTPStatus.CONFLICT:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self._announce(f"failing: {error}", logging.ERROR)
            period = self._registration.period_seconds
            await asyncio.sleep(period if self.ready else min(period, _RETRY_SECONDS))

    async def _reconcile(self) -> None:
        current = await self._client.find(_PATH)
        for found in (current, await self._client.find(_OLDER_PATH)):
            if found and _provider(found) != self._registration.provider:
                await self._stand_by(found, current)
                return

        aggregator = Aggregator.from_config_map(await self._client.call("get", AUTHENTICATION_PATH))
        bundle = read_bundle(b64decode(current["spec"].get("caBundle", ""))) if current else []
        now = datetime.now(UTC)
        self._keyring = self._keyring.advance(self._issuer, bundle, now)
        self._gate.configure(self._keyring.serving, aggregator)
        await self._register(current, write_bundle(bundle_with(self._keyring.certificates, bundle, now)))
        if self._keyring.trusted:
            self.ready = True
            self._announce(f"serving {_NAME}", logging.INFO)

    async def _register(self, current: Manifest | None, bundle: bytes) -> None:
        owner = await self._client.call(
            "get", f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{self._registration.owner}"
        )
        wanted = _api_service(self._registration, owner, bundle)
        if current is not None:
            same_owner = current["metadata"].get("ownerReferences") == wanted["metadata"]["ownerReferences"]
            if same_owner and current["spec"] == wanted["spec"]:
                return
            wanted["metadata"] |= {key: current["metadata"][key] for key in ("uid", "resourceVersion")}
        # Neither write can hit a provider that came since the read: an update names the version it read,
        # and a creation is not forced. Unlike a POST, an apply lets RBAC limit creation to this one name.
        manager = f"omni-metrics-api-{digest(self._registration.provider)}"
        query = {"fieldManager": manager, "force": "true" if current else "false"}
        await self._client.call("patch", _PATH, wanted, query=query, content_type=_APPLY)

    async def _stand_by(self, rival: Manifest, current: Manifest | None) -> None:
        if current is not None:
            await self._withdraw(current)
        # Report ready while standing by, so that an install that waits for this pod does not hang.
        self.ready = True
        self._announce(
            f"standing by: {_provider(rival)} already provides {rival['metadata']['name']}. Give it"
            " the rules in examples/prometheus-adapter, and set the chart value metricsApi.enabled=false",
            logging.WARNING,
        )

    async def _withdraw(self, current: Manifest) -> None:
        version = current["metadata"]["resourceVersion"]
        if _provider(current) == self._registration.provider:
            await self._client.call("delete", _PATH, {"preconditions": {"resourceVersion": version}})
            return
        # Another provider took over our APIService. Drop our owner reference, so our uninstall spares it.
        owners = current["metadata"].get("ownerReferences", [])
        kept = [o for o in owners if (o["kind"], o["name"]) != ("ClusterRole", self._registration.owner)]
        if kept != owners:
            patch = {"metadata": {"resourceVersion": version, "ownerReferences": kept}}
            await self._client.call("patch", _PATH, patch, content_type=_MERGE)

    def _announce(self, state: str, level: int) -> None:
        if state != self.state:
            self.state = state
            log.log(level, state)


def _provider(api_service: Manifest) -> str:
    service = api_service["spec"].get("service")
    return f"{service['namespace']}/{service['name']}" if service else "the API server"


def _api_service(registration: Registration, owner: Manifest, bundle: bytes) -> Manifest:
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
    }
    return {
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {
            "name": _NAME,
            "labels": {labels.MANAGED_BY: labels.MANAGER},
            "ownerReferences": [reference],
        },
        "spec": {
            "group": METRICS_GROUP,
            "version": METRICS_VERSION,
            "groupPriorityMinimum": _PRIORITY,
            "versionPriority": _PRIORITY,
            "service": {
                "namespace": registration.namespace,
                "name": registration.service,
                "port": registration.port,
            },
            "caBundle": b64encode(bundle).decode(),
        },
    }
