"""What the operator knows of the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final, Literal

from omni_operator.api.base import Manifest
from omni_worker.contract.plan import StageKind

# Two profiles with no file: any single-stage diffusion model, and the engine's bare defaults.
DIFFUSION_PROFILE: Final = "diffusion"
NO_PROFILE: Final = "none"

ValueType = Literal["bool", "int", "float", "str", "dict", "any"]


class PipelineKind(StrEnum):
    """The engine takes other flags for each of these."""

    LLM = "llm"
    MIXED = "mixed"
    DIFFUSION = "diffusion"
    # A diffusion model with no pipeline of its own, whose one stage the engine builds from flags.
    PLAIN = "plain"


class Form(StrEnum):
    """What the engine's parser makes of a flag's value."""

    SWITCH = "switch"
    TEXT = "text"
    INT = "int"
    FLOAT = "float"
    # A whole number, perhaps with a suffix as in `32k`.
    SIZE = "size"
    SIZE_OR_AUTO = "size or auto"
    JSON = "json"
    OBJECT = "object"
    OBJECT_OR_TEXT = "object or text"
    # `NAME=PATH`, or the same as a JSON object.
    NAMED_PATH = "named path"


@dataclass(frozen=True, kw_only=True)
class StageTopology:
    id: int
    name: str
    kind: StageKind
    inputs: tuple[int, ...] = ()
    # While streaming, it passes chunks to the next stage through a connector.
    sends_chunks: bool = False
    # While not streaming, it waits for one whole payload from a connector.
    takes_payload: bool = False


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The stages and edges of a pipeline, which the engine fixes in code."""

    # The engine's key for it. None leaves the engine to find it from the model.
    pipeline: str | None
    # A stage's id is its index.
    stages: tuple[StageTopology, ...]
    # Pipelines of one family run the same models.
    family: str | None = None
    default_profile: str | None = None
    # Whether the bare engine loads that profile when it is given no deploy file.
    loads_default: bool = False
    makes_video: bool = False
    # Its one stage streams its own output, and does not start otherwise.
    streams_alone: bool = False
    # Flags that mean another key of one stage here: the flag's name, the stage's id, and the key.
    aliases: tuple[tuple[str, int, str], ...] = ()

    @property
    def kind(self) -> PipelineKind:
        diffuses = [stage.kind is StageKind.DIFFUSION for stage in self.stages]
        if not all(diffuses):
            return PipelineKind.MIXED if any(diffuses) else PipelineKind.LLM
        return PipelineKind.DIFFUSION if self.pipeline or len(self.stages) > 1 else PipelineKind.PLAIN

    def may_have_copies(self, stage: StageTopology) -> bool:
        """Copies share their pod's address, and a stage that sends payloads has one port there."""
        return stage.id > 0 and not any(stage.id in other.inputs for other in self.stages)

    def needs_connector(self, source: int, target: int, *, streaming: bool) -> bool:
        """Whether payloads cross the edge even if a file names no connector: the engine has a default."""
        return self.stages[source].sends_chunks if streaming else self.stages[target].takes_payload


DIFFUSION_TOPOLOGY: Final = Topology(
    pipeline=None, stages=(StageTopology(id=0, name="diffusion", kind=StageKind.DIFFUSION),)
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The values that the engine takes for a flag or a key. A field that is empty limits nothing."""

    # Of `dict`, `list`, `str` and `number`.
    types: frozenset[str] = frozenset()
    choices: tuple[str, ...] = ()
    # The choices are compared in lower case, with `_` for `-`.
    folds: bool = False
    # A plugin of the engine can add choices.
    is_open: bool = False
    # By the comparison that must hold: `ge`, `gt`, `le` or `lt`.
    bounds: Mapping[str, float] = field(default_factory=dict)
    # The keys of a mapping.
    keys: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Condition:
    """A key or a flag that the engine refuses when it is set alone."""

    # The values that the condition applies to. Empty: any value that turns the setting on.
    values: tuple[str, ...] = ()
    # One of these keys must be set too. Empty if no single key is enough.
    needs: tuple[str, ...] = ()
    # In the engine's words.
    reason: str


@dataclass(frozen=True, kw_only=True)
class Flag:
    """A setting of `vllm-omni serve`."""

    form: Form
    # As argparse's `nargs`: `?` for a value that may be left out, `+` for several.
    arity: Literal["1", "?", "+"] = "1"
    # The spellings that turn a switch off.
    off: frozenset[str] = frozenset()
    # `None` and empty text unset it.
    nullable: bool = False
    limits: Limits = Limits()
    # Its `needs` are other flags.
    condition: Condition | None = None
    read_by_api: bool = False
    # The stage key that means the same.
    key: str | None = None
    # The kinds of pipeline for which the engine stops on it.
    refused: frozenset[PipelineKind] = frozenset()
    # The kinds of pipeline in which every diffusion stage gets it, and those in which every other stage does.
    to_diffusion: frozenset[PipelineKind] = frozenset()
    to_llm: frozenset[PipelineKind] = frozenset()

    def readers(self, topology: Topology) -> list[StageTopology]:
        return [
            stage
            for stage in topology.stages
            if topology.kind in (self.to_diffusion if stage.kind is StageKind.DIFFUSION else self.to_llm)
        ]


@dataclass(frozen=True, kw_only=True)
class KeySet:
    """The keys that the engine accepts in one place of a deploy file."""

    types: Mapping[str, ValueType]
    # For maps whose keys the engine checks too.
    nested: Mapping[str, frozenset[str]]
    limits: Mapping[str, Limits] = field(default_factory=dict)
    conditions: Mapping[str, Condition] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BundledFile:
    pipeline: str
    # With `base_config` merged in and `platforms` left as they are.
    document: Manifest


@dataclass(frozen=True, kw_only=True)
class Catalog:
    engine_version: str
    pipelines: Mapping[str, Topology]
    files: Mapping[str, BundledFile]
    pipeline_keys: KeySet
    llm_keys: KeySet
    diffusion_keys: KeySet
    # Stage keys that the deploy file's own schema names. The rest it passes through.
    declared_stage_keys: frozenset[str]
    # Stage keys that the engine accepts and never reads.
    unread_stage_keys: frozenset[str]
    # Keys that code with access to a connector's `extra` looks up.
    connector_options: frozenset[str]
    # Each spelling of a flag of `vllm-omni serve` -> the setting's name.
    server_flags: Mapping[str, str]
    default_memory_share: float
    default_llm_capacity: int
    default_diffusion_capacity: int
    # By the setting's name.
    flags: Mapping[str, Flag] = field(default_factory=dict)
    # Diffusion keys that a model with no pipeline of its own does not take, and what the engine does then.
    unfit_plain_keys: Mapping[str, Literal["dropped", "refused"]] = field(default_factory=dict)
    # Keys that the engine ignores in `--stage-overrides`, for a stage that is not a diffusion one.
    unread_overrides: frozenset[str] = frozenset()
    # Where a file cannot stream, the engine turns streaming off. Otherwise it refuses the file.
    settles_streaming: bool = False
    # `allgather_degree` may go with `ulysses_degree`.
    gathers_beside_ulysses: bool = False

    @property
    def profiles(self) -> list[str]:
        return [*self.files, DIFFUSION_PROFILE, NO_PROFILE]

    def stage_keys(self, kind: StageKind) -> KeySet:
        return self.diffusion_keys if kind is StageKind.DIFFUSION else self.llm_keys

    def topology_of(self, profile: str) -> Topology:
        if profile == DIFFUSION_PROFILE:
            return DIFFUSION_TOPOLOGY
        return self.pipelines[self.files[profile].pipeline]
