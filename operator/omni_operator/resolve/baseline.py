"""Finds the profile that a spec overrides, and pairs each of its stages with the user's entry."""

from dataclasses import dataclass, replace
from typing import Final

from omni_operator.api.names import stage_name
from omni_operator.api.spec import Gpu, PipelineSpec, Stage
from omni_operator.catalog.deploy import SHARED_MEMORY_CONNECTOR, Deployment, Link, StageValues
from omni_operator.catalog.known_models import likely_profile, misspelt_model, profile_for, versions_with
from omni_operator.catalog.load import engine_in_use, load_catalog
from omni_operator.catalog.model import NO_PROFILE, StageTopology, Topology
from omni_operator.catalog.profile import Profile, ProfileStage, load_profile, make_profile
from omni_operator.resolve.review import Review, brief, suggestion
from omni_worker.contract.engines import DEFAULT_ENGINE
from omni_worker.contract.plan import StageKind

# The section of a profile's `platforms` that applies, by the vendor in the GPU's resource name.
PLATFORMS: Final = {"amd.com": "rocm", "gpu.intel.com": "xpu", "huawei.com": "npu", "mthreads.com": "musa"}


@dataclass(frozen=True, kw_only=True)
class StageInput:
    base: ProfileStage
    entry: Stage
    # Where the entry is in the spec, or would be.
    path: str

    @property
    def name(self) -> str:
        return self.base.topology.name

    @property
    def copies(self) -> int:
        return self.entry.copies or self.base.copies

    @property
    def kind(self) -> StageKind:
        return self.base.topology.kind


def choose_profile(spec: PipelineSpec, review: Review) -> Profile | None:
    catalog = load_catalog()
    of_model = profile_for(spec.model)
    if spec.profile and not spec.image:
        _check_the_models_version(spec.model, review)
    name = spec.profile.removesuffix(".yaml") if spec.profile else None
    if name is not None and name not in catalog.profiles:
        cure = _default_profile_cure(name) or suggestion(
            name, catalog.profiles, "Use one from docs/catalog.md"
        )
        review.refuse("spec.profile", f"the engine has no deploy file `{brief(name)}`", cure)
        return None
    pipeline = spec.engine.get("pipeline")
    topology = catalog.pipelines.get(pipeline) if isinstance(pipeline, str) else None
    if pipeline is None and of_model:
        topology = catalog.topology_of(of_model)
    if name is None and topology:
        fits_model = of_model and catalog.topology_of(of_model) == topology
        name = of_model if fits_model else topology.default_profile
    if name is None or name == NO_PROFILE:
        return _bare(topology, spec.streaming) if topology else _spelt_out(spec, review)
    profile = load_profile(name, _platform(spec.gpu))
    _check_fit(profile, pipeline, of_model, review)
    return profile


def pair_stages(spec: PipelineSpec, profile: Profile, review: Review) -> list[StageInput]:
    entries: dict[str, tuple[Stage, str]] = {}
    for index, entry in enumerate(spec.stages):
        path = f"spec.stages[{index}]"
        base = profile.stages.get(stage_name(entry.name))
        if base is None:
            known = f"Use one of {', '.join(profile.stages)}"
            cause = f"`{entry.name}` is not a stage of {profile.name or profile.topology.pipeline}"
            review.refuse(f"{path}.name", cause, suggestion(entry.name, profile.stages, known))
            continue
        entries[base.topology.name] = (entry, path)
        for field, stated, real in (
            ("id", entry.id, base.topology.id),
            ("kind", entry.kind, base.topology.kind),
        ):
            if stated is not None and stated != real:
                review.refuse(f"{path}.{field}", f"is {real} for {entry.name} in the engine", "Remove it")
    paired = []
    for name, base in profile.stages.items():
        entry, path = entries.get(name, (Stage(name=name), f"spec.stages[name={name}]"))
        paired.append(StageInput(base=base, entry=entry, path=path))
    return paired


def _platform(gpu: Gpu) -> str:
    named = (gpu.resource_name or gpu.device_class_name or "").partition("/")[0]
    return next((name for vendor, name in PLATFORMS.items() if named in (vendor, f"gpu.{vendor}")), "cuda")


def _check_the_models_version(model: str, review: Review) -> None:
    """Reports a model that only other engine versions have, when the spec names a profile."""
    if versions := [] if profile_for(model) else versions_with(model):
        # The first release admitted any model that had a profile, and such a spec must stay valid.
        report = review.warn if engine_in_use() is DEFAULT_ENGINE else review.doubt
        report("spec.model", f"is a model of the engine {' and '.join(versions)} only", "Choose another")


def _default_profile_cure(pipeline: str) -> str | None:
    topology = load_catalog().pipelines.get(pipeline)
    if topology is None:
        return None
    if topology.default_profile:
        return f"Write `{topology.default_profile}`"
    return f"Remove it, and set spec.engine.pipeline: {pipeline}"


def _check_fit(profile: Profile, pipeline: object, of_model: str | None, review: Review) -> None:
    catalog = load_catalog()
    if isinstance(pipeline, str) and pipeline != profile.topology.pipeline:
        report = review.refuse if pipeline in catalog.pipelines else review.doubt
        report(
            "spec.engine.pipeline", f"is not the pipeline of the profile {profile.name}", "Remove one of them"
        )
    family = catalog.topology_of(of_model).family if of_model else None
    if family and family != profile.topology.family:
        review.warn("spec.profile", f"{profile.name} is for another family of models", f"Use {of_model}")


def _bare(topology: Topology, streaming: bool | None) -> Profile:
    """The engine's own defaults. Only the wiring, which decides how stages are fed, comes from a file."""
    if streaming is None:
        streaming = any(stage.sends_chunks for stage in topology.stages)
    wired = set(load_profile(topology.default_profile).wiring) if topology.default_profile else set()
    return _a_gpu_each(topology, wired, streaming=streaming)


def _spelt_out(spec: PipelineSpec, review: Review) -> Profile | None:
    by_id = {entry.id: entry for entry in spec.stages if entry.id is not None}
    if not by_id:
        _refuse_unknown(spec, review)
        return None
    if sorted(by_id) != list(range(len(spec.stages))):
        cause = "the pipeline is not in the catalog, and the stages' ids are not 0, 1, 2 and so on"
        review.refuse("spec.stages", cause, "List every stage with its `id`, or set spec.profile")
        return None
    stages = tuple(
        StageTopology(
            id=number,
            name=stage_name(entry.name),
            kind=entry.kind or StageKind.AUTOREGRESSIVE,
            inputs=(number - 1,) if number else (),
            sends_chunks=True,
        )
        for number, entry in sorted(by_id.items())
    )
    # The engine streams unless told otherwise, and no diffusion stage takes chunks.
    streaming = all(stage.kind is not StageKind.DIFFUSION for stage in stages)
    wired = {(stage.id - 1, stage.id) for stage in stages[1:]}
    return _a_gpu_each(Topology(pipeline=None, stages=stages), wired, streaming=streaming)


def _refuse_unknown(spec: PipelineSpec, review: Review) -> None:
    spell_out = "list every stage with its `id`"
    if (pipeline := spec.engine.get("pipeline")) is not None:
        cure = suggestion(str(pipeline), load_catalog().pipelines, f"For a pipeline of your own, {spell_out}")
        review.refuse("spec.engine.pipeline", f"`{brief(str(pipeline))}` is not in the catalog", cure)
        return
    cure = f"Set spec.profile (`diffusion` for any single-stage diffusion model), or {spell_out}"
    if likely := likely_profile(spec.model):
        cure = f"Set spec.profile, probably to `{likely}`"
    elif meant := misspelt_model(spec.model):
        cure = f"Write `{meant}`, or set spec.profile"
    review.refuse("spec.model", f"`{brief(spec.model)}` is not in the catalog", cure)


def _a_gpu_each(topology: Topology, wired: set[tuple[int, int]], *, streaming: bool) -> Profile:
    stage = StageValues(settings={}, env={})
    deployment = Deployment(
        streaming=streaming,
        settings={},
        stages={one.id: replace(stage, devices=(str(one.id),)) for one in topology.stages},
        links=dict.fromkeys(wired, Link(name=SHARED_MEMORY_CONNECTOR)),
    )
    return make_profile(None, topology, deployment)
