"""Finds what keeps the pods of an instance from ever sharing the node that they must share."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Final

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.api.names import stage_name
from omni_operator.api.problems import Problem
from omni_operator.api.spec import PipelineSpec
from omni_operator.render.affinity import HOSTNAME, REQUIRED, affinity_terms, selects
from omni_operator.render.placeholder import host_ports

_OR_APART: Final = "or set spec.connector.type: Auto, which lets stages use different nodes"


def conflicts(spec: PipelineSpec, templates: Mapping[str, Manifest]) -> Iterator[Problem]:
    """`templates` has the pod of each stage. One problem is given for each field."""
    found = {}
    for (first, one), (second, other) in permutations(templates.items(), 2):
        for field, cause, cure in _between(one, other):
            path = f"{_template_path(spec, first, field)}.spec.{field}"
            found[field] = Problem(
                path, f"{first} and {second} must share a node, but {cause}", f"{cure}, {_OR_APART}"
            )
    yield from found.values()


def _between(one: Manifest, other: Manifest) -> Iterator[tuple[str, str, str]]:
    theirs = other["spec"].get("nodeSelector", {})
    for key, value in one["spec"].get("nodeSelector", {}).items():
        if theirs.get(key, value) != value:
            yield "nodeSelector", f"want different values of {key}", "Give them the same"
    for port in host_ports(one["spec"]):
        if port in host_ports(other["spec"]):
            field = "hostNetwork" if one["spec"].get("hostNetwork") else "containers"
            yield field, f"both take its port {port['hostPort']}", "Leave the hostPort to one stage"
    for term in affinity_terms(one["spec"], "podAntiAffinity", REQUIRED):
        if _repels(term, other["metadata"]["labels"]):
            yield (
                "affinity.podAntiAffinity",
                "a required term keeps them apart",
                "Select only heads, on the head",
            )


def _repels(term: Manifest, pod_labels: Mapping[str, str]) -> bool:
    """Whether the anti-affinity term surely repels the pod. Templates lack the instance label, so skip it."""
    selector = term.get("labelSelector")
    plain = all(value is None for key, value in term.items() if key not in ("labelSelector", "topologyKey"))
    if selector is None or not plain or term.get("topologyKey") != HOSTNAME:
        return False
    keys = [requirement["key"] for requirement in selector.get("matchExpressions") or ()]
    return labels.INSTANCE not in keys and selects(selector, pod_labels)


def _template_path(spec: PipelineSpec, stage: str, field: str) -> str:
    for index, entry in enumerate(spec.stages):
        stated = (entry.pod_template or {}).get("spec") or {}
        if stage_name(entry.name) == stage and field.partition(".")[0] in stated:
            return f"spec.stages[{index}].podTemplate"
    return "spec.podTemplate"
