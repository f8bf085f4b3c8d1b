"""Finds which pipeline a deploy file is for."""

from pathlib import Path

from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.catalog.deploy import Deployment, StageValues
from omni_operator.catalog.known_models import likely_profile, profile_for
from omni_operator.catalog.load import load_catalog
from omni_operator.catalog.model import DIFFUSION_PROFILE, DIFFUSION_TOPOLOGY, StageTopology, Topology
from omni_operator.importer.source import Source, refuse
from omni_operator.importer.versions import version_hint
from omni_operator.resolve.review import brief, suggestion
from omni_worker.contract.plan import StageKind


def check_profile(profile: str) -> None:
    choices = [*load_catalog().files, DIFFUSION_PROFILE]
    if profile not in choices:
        cure = suggestion(profile, choices, "Use one from docs/catalog.md")
        refuse("--profile", f"the engine has no deploy file `{brief(profile)}`", cure)


def find_topology(
    source: Source, deployment: Deployment, path: Path, *, model: str, profile: str | None, notes: list[str]
) -> Topology:
    catalog = load_catalog()
    key = source.file.pipeline
    if profile is not None:
        check_profile(profile)
        topology = catalog.topology_of(profile)
        if key and key != topology.pipeline:
            refuse("--profile", f"is not for `{brief(key)}`, the file's pipeline", "Leave it out")
        return topology
    if key:
        return catalog.pipelines.get(key) or _outside_the_catalog(key, deployment, notes)
    if source.bundled_base == DIFFUSION_PROFILE:
        return DIFFUSION_TOPOLOGY
    named = _named_like(path.stem)
    of_model = profile_for(model)
    if fitting := _with_stages(source.stage_names, of_model or likely_profile(model) or named):
        notes.append(f"The pipeline is {fitting.pipeline}, going by the stages' names.")
        return fitting
    # The engine has a pipeline for a few of the models that otherwise run as plain diffusion.
    if of_model == DIFFUSION_PROFILE and named and len(catalog.topology_of(named).stages) == 1:
        of_model = named if catalog.topology_of(named).stages[0].kind is StageKind.DIFFUSION else of_model
    clues = {"the model": of_model, "its base_config": source.bundled_base, "the file's name": named}
    for clue, name in (clues | {"the model's name": likely_profile(model)}).items():
        ids = {stage.id for stage in catalog.topology_of(name).stages} if name else set()
        # The older format lists every stage.
        if name and (
            deployment.stages.keys() == ids if source.stage_names else deployment.stages.keys() <= ids
        ):
            topology = catalog.topology_of(name)
            notes.append(f"The pipeline is {topology.pipeline or name}, going by {clue}.")
            if name == DIFFUSION_PROFILE:
                notes.append(
                    "The engine ignores a deploy file for most such models; here its settings apply."
                )
            return topology
    cause = "is not set, and neither the model nor the file's name gives a pipeline with these stages"
    cure = "Pass --profile, such as qwen3_tts, or diffusion for a single-stage model"
    raise InvalidSpecError([Problem("pipeline", cause, cure)])


def _with_stages(names: tuple[str, ...], profile: str | None) -> Topology | None:
    """The one pipeline with these stages, among those of the profile's family if there is a profile."""
    catalog = load_catalog()
    own = catalog.topology_of(profile) if profile else None
    fitting = [
        topology
        for topology in catalog.pipelines.values()
        if tuple(stage.name for stage in topology.stages) == names
        and (not own or own.family == topology.family)
    ]
    return own if own in fitting else fitting[0] if len(fitting) == 1 else None


def _named_like(stem: str) -> str | None:
    """The bundled file whose name is the longest one in `stem`."""
    folded = stem.casefold().replace("-", "_")
    matches = [name for name in load_catalog().files if name.casefold().replace("-", "_") in folded]
    return max(matches, key=len, default=None)


def _outside_the_catalog(key: str, deployment: Deployment, notes: list[str]) -> Topology:
    ids = sorted(deployment.stages)
    misspelt = version_hint(lambda other: key in other.pipelines) or suggestion(
        key, load_catalog().pipelines, ""
    )
    if misspelt or not ids or ids != list(range(len(ids))):
        refuse("pipeline", f"`{brief(key)}` is not in the catalog", misspelt or "List every stage, from id 0")
    notes.append(f"The pipeline {key} is not in the catalog, so check each stage's name and kind.")
    stages = (
        StageTopology(id=n, name=f"stage-{n}", kind=_kind(deployment.stages[n]), inputs=(n - 1,) if n else ())
        for n in ids
    )
    return Topology(pipeline=key, stages=tuple(stages))


def _kind(stage: StageValues) -> StageKind:
    catalog = load_catalog()
    telling = catalog.diffusion_keys.types.keys() - catalog.llm_keys.types.keys()
    return StageKind.DIFFUSION if telling & stage.settings.keys() else StageKind.AUTOREGRESSIVE
