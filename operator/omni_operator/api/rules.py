"""Rules between fields. Each is stated in CEL, for the API server, and beside it in Python.

The API server fills in no default but `spec.replicas`, so a CEL rule spells out the defaults that it needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from omni_operator.api.base import ApiModel, Manifest
from omni_operator.api.names import stage_name
from omni_operator.api.problems import Problem
from omni_operator.api.schema import FREE_FORM, INT_OR_STRING
from omni_operator.api.spec import Autoscaling, Connector, EnvVar, Gpu, PipelineSpec, Rollout, Scope, Stage
from omni_worker.contract.plan import ConnectorType

Model = TypeVar("Model", bound=ApiModel)


@dataclass(frozen=True)
class Rule(Generic[Model]):
    model: type[Model]
    field: str
    cause: str
    cure: str
    cel: str
    holds: Callable[[Model], bool]
    # CEL sees a key of a free-form field only if the schema gives it a type.
    key_schema: Manifest | None = None


def _cel_stage_name(text: str) -> str:
    return f"{text}.lowerAscii().replace('_', '-')"


def _distinct(values: list[str] | list[int]) -> bool:
    return len(set(values)) == len(values)


def _refused_key(
    model: type[Model], path: str, schema: Manifest, cure: str, cause: str = "is set by the operator"
) -> Rule[Model]:
    field, key = path.split(".")
    cel = f"!has(self.{field}) || !has(self.{path})"
    return Rule(model, path, cause, cure, cel, lambda value: getattr(value, field).get(key) is None, schema)


_WORD: Final = {INT_OR_STRING: True}
_MAPPING: Final = {"type": "object", FREE_FORM: True}

RULES: Final[tuple[Rule[Any], ...]] = (
    Rule(
        Autoscaling,
        "minReplicas",
        "is above maxReplicas",
        "Lower it, or raise maxReplicas",
        "!has(self.minReplicas) || self.minReplicas <= self.maxReplicas",
        lambda scaling: scaling.min_replicas <= scaling.max_replicas,
    ),
    Rule(
        PipelineSpec,
        "autoscaling.minReplicas",
        "is 0, and only a router can hold a request while the pipeline wakes",
        "Add `router: {}`, or raise it to 1",
        "self.?autoscaling.?minReplicas.orValue(1) != 0 || has(self.router)",
        lambda spec: not spec.autoscaling or spec.autoscaling.min_replicas != 0 or spec.router is not None,
    ),
    Rule(
        Stage,
        "autoscaling.minReplicas",
        "is 0, and an instance cannot serve without one of its stages",
        "Raise it to 1. To free all GPUs while idle, set spec.autoscaling.minReplicas: 0",
        "self.?autoscaling.?minReplicas.orValue(1) != 0",
        lambda stage: not stage.autoscaling or stage.autoscaling.min_replicas != 0,
    ),
    Rule(
        Connector,
        "sharedMemory.scope",
        "Pod keeps all stages in one pod, where Mooncake has nothing to carry",
        "Use type SharedMemory, or remove the scope",
        "self.?sharedMemory.?scope.orValue('') != 'Pod'"
        " || self.?type.orValue('SharedMemory') == 'SharedMemory'",
        lambda connector: (
            connector.shared_memory.scope != Scope.POD or connector.type == ConnectorType.SHARED_MEMORY
        ),
    ),
    Rule(
        Gpu,
        "deviceClassName",
        "cannot go with resourceName",
        "Keep one of them",
        "!has(self.deviceClassName) || !has(self.resourceName)",
        lambda gpu: gpu.device_class_name is None or gpu.resource_name is None,
    ),
    Rule(
        EnvVar,
        "valueFrom",
        "cannot go with value",
        "Keep one of them",
        "!has(self.value) || !has(self.valueFrom)",
        lambda variable: variable.value is None or variable.value_from is None,
    ),
    Rule(
        Stage,
        "replicas",
        "cannot go with autoscaling",
        "Remove it, and set autoscaling.minReplicas",
        "!has(self.replicas) || !has(self.autoscaling)",
        lambda stage: stage.replicas is None or stage.autoscaling is None,
    ),
    Rule(
        Stage,
        "shareGpusWith",
        "names the stage itself",
        "Name another stage, or remove it",
        f"!has(self.shareGpusWith)"
        f" || {_cel_stage_name('self.shareGpusWith')} != {_cel_stage_name('self.name')}",
        lambda stage: stage_name(stage.share_gpus_with or "") != stage_name(stage.name),
    ),
    Rule(
        Stage,
        "gpuIndices",
        "names a GPU twice",
        "List each once",
        "!has(self.gpuIndices) || self.gpuIndices.all(a, self.gpuIndices.exists_one(b, a == b))",
        lambda stage: _distinct(stage.gpu_indices or []),
    ),
    Rule(
        Rollout,
        "maxSurge",
        "is 0 and so is maxUnavailable, so no instance could ever be replaced",
        "Raise one of them",
        "!has(self.maxSurge) || !(string(self.maxSurge) in ['0', '0%'])"
        " || (has(self.maxUnavailable) && !(string(self.maxUnavailable) in ['0', '0%']))",
        lambda rollout: not {rollout.max_surge, rollout.max_unavailable} <= {0, "0%"},
    ),
    Rule(
        PipelineSpec,
        "stages",
        "has two entries for one stage (case, and `-` or `_`, make no difference)",
        "Merge them",
        "!has(self.stages) || self.stages.all(a, self.stages.exists_one(b, "
        f"{_cel_stage_name('a.name')} == {_cel_stage_name('b.name')}))",
        lambda spec: _distinct([stage_name(stage.name) for stage in spec.stages]),
    ),
    Rule(
        PipelineSpec,
        "stages",
        "has two entries with one id",
        "Give each stage its own",
        "!has(self.stages)"
        " || self.stages.all(a, !has(a.id) || self.stages.exists_one(b, has(b.id) && a.id == b.id))",
        lambda spec: _distinct([stage.id for stage in spec.stages if stage.id is not None]),
    ),
    # The keys that come along when a deploy file is pasted in. The resolver refuses the rarer ones.
    _refused_key(Stage, "engine.devices", _WORD, "Use the stage's gpus, shareGpusWith and gpuIndices"),
    _refused_key(Stage, "engine.num_replicas", _WORD, "Use the stage's replicas"),
    _refused_key(Stage, "engine.stage_id", _WORD, "Remove it"),
    _refused_key(Stage, "engine.env", _MAPPING, "Use the stage's env"),
    _refused_key(Stage, "engine.input_connectors", _MAPPING, "Use spec.connector"),
    _refused_key(Stage, "engine.output_connectors", _MAPPING, "Use spec.connector"),
    _refused_key(PipelineSpec, "engine.connectors", _MAPPING, "Use spec.connector"),
    _refused_key(PipelineSpec, "engine.async_chunk", {"type": "boolean"}, "Use spec.streaming"),
    _refused_key(
        Connector,
        "options.shm_threshold_bytes",
        _WORD,
        "Remove it",
        cause="is dead: the engine sends every payload the same way",
    ),
)


def rules_of(schema: Manifest) -> list[Rule[Any]]:
    return [rule for rule in RULES if rule.model.__name__ == schema.get("title")]


def broken_rules(value: object, path: str) -> Iterator[Problem]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from broken_rules(item, f"{path}[{index}]")
    elif isinstance(value, ApiModel):
        for rule in RULES:
            if type(value) is rule.model and not rule.holds(value):
                yield Problem(f"{path}.{rule.field}", rule.cause, rule.cure)
        for name, field in type(value).model_fields.items():
            yield from broken_rules(getattr(value, name), f"{path}.{field.alias}")
