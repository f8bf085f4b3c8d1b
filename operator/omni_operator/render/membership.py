"""What attaches a pipeline to a router. The pipeline owns it, so the router reads no pipeline's spec."""

import json
from collections.abc import Iterator, Sequence
from typing import Final

from omni_operator.api import labels, names
from omni_operator.api.base import API_VERSION, Manifest
from omni_operator.api.parse import ROUTER_KIND
from omni_operator.api.spec import Routing
from omni_operator.render.intent import Intent
from omni_operator.render.merge import distinct
from omni_operator.render.network import ingress_policy, opening
from omni_operator.render.owner import Owner
from omni_operator.render.revision import Revision
from omni_operator.render.services import head_selector, heads_service_name, http_port
from omni_operator.render.volumes import KEY_VOLUME_PREFIX, single_key
from omni_router.contract import Member
from omni_worker.contract.plan import API_KEY_VARIABLE, API_PORT, PROBE_PORT, LaunchPlan, Record

_KEYS_DIR: Final = "/run/omni-keys"


class Membership(Record):
    """A stored format, in an annotation. The router's own reconcile gives the member its port."""

    member: Member
    # By the folder that each is to be mounted at: the `secret` of a volume.
    key_secrets: dict[str, Manifest] = {}
    # The peers that may call the pipeline's own address. None: everyone.
    api_from: list[Manifest] | None = None


def own_router_name(owner: Owner) -> str:
    return owner.child_name("router")


def router_name(owner: Owner, routing: Routing) -> str:
    return routing.name or own_router_name(owner)


def attachment_name(owner: Owner, router: str) -> str:
    return owner.child_name("via", router)


def membership(
    owner: Owner,
    router: str,
    intent: Intent,
    revisions: Sequence[Revision],
    *,
    isolated: bool = False,
    obstacle: str | None = None,
) -> Membership:
    """`revisions` are those that may serve, newest first. The router lets in what any of them would."""
    routing, policy = intent.router or Routing(), intent.network_policy
    plans = [LaunchPlan.model_validate_json(revision.launch_plan) for revision in revisions]
    keys = [list(_key_secrets(revision)) for revision in revisions]
    secrets = distinct(secret for own in keys for secret in own) if all(keys) else []
    mounted = {f"{_KEYS_DIR}/{names.digest(json.dumps(each, sort_keys=True))}": each for each in secrets}
    served = (name for plan in plans for name in plan.server.served_model_names or [plan.model.source])
    member = Member(
        name=owner.name,
        port=0,
        hosts=(owner.host(attachment_name(owner, router)),),
        identity=owner.host(heads_service_name(owner)),
        models=tuple(dict.fromkeys(served)),
        weight=routing.weight,
        key_dirs=tuple(sorted(mounted)),
        max_body_bytes=max(plan.server.max_body_bytes for plan in plans),
        queue_requests=routing.queue.max_requests,
        queue_seconds=routing.queue.timeout_seconds,
        wake_seconds=routing.wake_timeout_seconds,
        sleep_after_seconds=intent.sleep_after_seconds,
        off=intent.instances == 0,
        obstacle=obstacle,
    )
    # If a user's policy isolates the heads, close the router too, so that it is no way around that policy.
    closed = isolated and policy.api_from is None
    api_from = ([] if closed else policy.api_from) if policy.enabled else None
    return Membership(member=member, key_secrets=mounted, api_from=api_from)


def attachment(owner: Owner, router: str, intent: Intent, joined: Membership | None) -> list[Manifest]:
    """A Service that lists the heads, and a policy that admits the router to them.

    With no membership the pipeline is leaving, and both stay only for the requests that are under way.
    """
    name, own = attachment_name(owner, router), {labels.ROUTER: router}
    # A head is listed while it loads, so DNS caches have it by the time that it is ready.
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": head_selector(owner),
        "ports": [http_port(API_PORT)],
    }
    note = {labels.MEMBERSHIP_ANNOTATION: joined.model_dump_json(exclude_defaults=True)} if joined else None
    service = owner.child("v1", "Service", name, {"spec": spec}, labels=own, annotations=note)
    if not intent.network_policy.enabled:
        return [service]
    ingress = opening([API_PORT, PROBE_PORT], [{"podSelector": {"matchLabels": own}}])
    return [service, ingress_policy(owner, name, head_selector(owner), ingress, own)]


def own_router(owner: Owner, intent: Intent, revision: Revision) -> Manifest:
    """The OmniRouter for `router: {}`. It copies the pipeline's settings that a router also has."""
    plan = LaunchPlan.model_validate_json(revision.launch_plan)
    spec: Manifest = {
        "networkPolicy": intent.network_policy.to_manifest(),
        "drainSeconds": plan.drain_seconds,
    }
    if plan.server.tracing_endpoint:
        spec["tracing"] = {"endpoint": plan.server.tracing_endpoint}
    if owner.common_labels:
        spec["podTemplate"] = {"metadata": {"labels": dict(owner.common_labels)}}
    return owner.child(API_VERSION, ROUTER_KIND, own_router_name(owner), {"spec": spec})


def _key_secrets(revision: Revision) -> Iterator[Manifest]:
    head = revision.workloads[0].template["spec"]
    mounted = [v["secret"] for v in head.get("volumes", ()) if v["name"].startswith(KEY_VOLUME_PREFIX)]
    yield from mounted
    # The first release gave the head its key in a variable.
    for variable in () if mounted else head["containers"][0].get("env", ()):
        source = (variable.get("valueFrom") or {}).get("secretKeyRef")
        if variable["name"] == API_KEY_VARIABLE and source:
            yield single_key(source["name"], source["key"]) | {"optional": True}
