"""One reconcile's writes for an OmniRouter."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.parse import parse_router_spec
from omni_operator.api.pod_shape import template_problems
from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.api.spec import OmniRouterSpec
from omni_operator.plan.model import ObservedRouter, Writes
from omni_operator.plan.objects import annotation, identity, is_deleted, label, name_of
from omni_operator.render.membership import Membership
from omni_operator.render.router import TABLE_FILE, RouterOwner, RouterRenderer, table, table_name
from omni_operator.render.settings import Installation
from omni_operator.resolve.serving import is_plain_url
from omni_router.contract import MEMBER_PORTS, Table


@dataclass(frozen=True, kw_only=True)
class RouterPlan:
    # None while it is invalid.
    spec: OmniRouterSpec | None
    problems: tuple[Problem, ...] = ()
    memberships: Sequence[Membership]
    children: Sequence[Manifest]
    writes: Writes


def plan_router(observed: ObservedRouter, installation: Installation) -> RouterPlan:
    owner = RouterOwner.of(observed.router)
    children = [each for each in observed.labelled if _controller(each) == owner.uid]
    memberships = _with_ports(list(_memberships(observed)), _ports_in_use(owner, observed.labelled))
    try:
        spec = checked_spec(observed.router.get("spec") or {})
    except InvalidSpecError as error:
        # With an invalid spec, write only the table, so that running pods still learn of changed members.
        writes = Writes(apply=[table(owner, memberships)])
        return RouterPlan(
            spec=None, problems=error.problems, memberships=memberships, children=children, writes=writes
        )
    wanted = RouterRenderer(owner, spec, memberships, installation).objects(observed.other_policies)
    kept = set(map(identity, wanted))
    orphans = [each for each in observed.labelled if identity(each) in kept and _is_orphan(each)]
    unwanted = [child for child in children if identity(child) not in kept]
    writes = Writes(adopt=orphans) if orphans else Writes(apply=wanted, delete=unwanted)
    return RouterPlan(spec=spec, memberships=memberships, children=children, writes=writes)


def checked_spec(written: Manifest) -> OmniRouterSpec:
    """Raises InvalidSpecError."""
    spec = parse_router_spec(written)
    problems = list(template_problems("spec.podTemplate", spec.pod_template or {}))
    # The URL is never quoted, as it may hold a secret.
    if spec.tracing and not is_plain_url(spec.tracing.endpoint):
        cure = "Write one such as http://collector:4318, and set OTEL_EXPORTER_OTLP_HEADERS in podTemplate"
        problems.append(Problem("spec.tracing.endpoint", "is not a plain http or https URL", cure))
    if problems:
        raise InvalidSpecError(problems)
    return spec


def _controller(manifest: Manifest) -> str | None:
    references = manifest["metadata"].get("ownerReferences") or ()
    return next((each["uid"] for each in references if each.get("controller")), None)


def _is_orphan(manifest: Manifest) -> bool:
    ours = label(manifest, labels.MANAGED_BY) == labels.MANAGER
    return ours and _controller(manifest) is None and not is_deleted(manifest)


def _memberships(observed: ObservedRouter) -> Iterator[Membership]:
    for each in observed.labelled:
        if text := annotation(each, labels.MEMBERSHIP_ANNOTATION):
            # Skip an annotation that a hand edit broke. Its pipeline is about to restore it.
            with suppress(ValueError, RecursionError):
                yield Membership.model_validate(json.loads(text))


def _ports_in_use(owner: RouterOwner, labelled: Sequence[Manifest]) -> dict[str, int]:
    for each in labelled:
        if (each["kind"], name_of(each)) == ("ConfigMap", table_name(owner)):
            with suppress(KeyError, ValueError):
                members = Table.model_validate_json(each["data"][TABLE_FILE.name]).members
                return {member.name: member.port for member in members}
    return {}


def _with_ports(memberships: Sequence[Membership], in_use: Mapping[str, int]) -> list[Membership]:
    """A port follows from the name, so a new member does not get the port that another has just left."""
    by_name = {each.member.name: each for each in sorted(memberships, key=lambda each: each.member.name)}
    ports = {name: port for name, port in in_use.items() if name in by_name and port in MEMBER_PORTS}
    taken = set(in_use.values())
    for name in (name for name in by_name if name not in ports):
        first = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
        candidates = (MEMBER_PORTS[(first + step) % len(MEMBER_PORTS)] for step in range(len(MEMBER_PORTS)))
        ports[name] = next(port for port in candidates if port not in taken)
        taken.add(ports[name])
    return [
        each.model_copy(update={"member": each.member.model_copy(update={"port": ports[name]})})
        for name, each in by_name.items()
    ]
