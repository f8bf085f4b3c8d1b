"""From a spec and the catalog to a pipeline with nothing left to look up."""

from collections.abc import Sequence
from dataclasses import replace

from omni_operator.api.problems import InvalidSpecError, Problem
from omni_operator.api.spec import CatalogChecks, EnvVar, PipelineSpec
from omni_operator.catalog.load import load_catalog, using_engine
from omni_operator.catalog.model import PipelineKind, Topology
from omni_operator.catalog.profile import Seat
from omni_operator.resolve import transport
from omni_operator.resolve.baseline import StageInput, choose_profile, pair_stages
from omni_operator.resolve.capacity import with_needs
from omni_operator.resolve.copied import check_copied_settings
from omni_operator.resolve.crowding import check_copies, check_mps
from omni_operator.resolve.engine_keys import check_conditions, pipeline_settings, stage_settings
from omni_operator.resolve.groups import is_one_pod, make_groups
from omni_operator.resolve.hardware import check_hardware
from omni_operator.resolve.memory import fit_memory
from omni_operator.resolve.parallelism import fit_parallelism, in_one_form
from omni_operator.resolve.pipeline import ResolvedPipeline, ResolvedStage
from omni_operator.resolve.pods import check_pods
from omni_operator.resolve.review import Review
from omni_operator.resolve.server_args import api_arguments, check_server_args, with_stage_flags
from omni_operator.resolve.serving import check_serving
from omni_operator.resolve.sharing import seat_stages
from omni_operator.resolve.sources import check_source, worker_fetches
from omni_operator.resolve.versions import with_other_version
from omni_operator.resolve.video import check_video_jobs
from omni_operator.resolve.weights import check_further_weights, check_weights
from omni_worker.contract import plan
from omni_worker.contract.engines import EngineVersion


def resolve(spec: PipelineSpec) -> ResolvedPipeline:
    """Raises InvalidSpecError with every problem that can be told apart from the others."""
    try:
        return _resolve_for(spec, spec.engine_version)
    except InvalidSpecError as error:
        problems = list(error.problems)
    for other in reversed(EngineVersion):
        if other is not spec.engine_version:
            problems = with_other_version(problems, other, _problems_under(spec, other))
    raise InvalidSpecError(problems)


def _problems_under(spec: PipelineSpec, version: EngineVersion) -> Sequence[Problem]:
    try:
        _resolve_for(spec, version)
    except InvalidSpecError as error:
        return error.problems
    return ()


def _resolve_for(spec: PipelineSpec, version: EngineVersion) -> ResolvedPipeline:
    with using_engine(version):
        return _resolve(spec)


def _resolve(spec: PipelineSpec) -> ResolvedPipeline:
    review = Review(
        trusts_catalog=spec.catalog_checks is CatalogChecks.ENFORCE, may_have_plugins=bool(spec.image)
    )
    check_source(spec, review)
    # Skip the profile search if the source was refused: its errors could quote a secret in the URI.
    profile = None if review.problems else choose_profile(spec, review)
    check_weights(spec, review)
    check_pods(spec, review)
    check_serving(spec, review)
    topology = _as_launched(profile.topology, spec) if profile else None
    several_stages = bool(profile and len(profile.stages) > 1)
    check_server_args(spec.server.args, several_stages=several_stages, review=review, topology=topology)
    if profile is None or topology is None:
        raise InvalidSpecError(review.problems)

    check_further_weights(spec, profile.topology.pipeline, review)
    stages = pair_stages(spec, profile, review)
    engine = pipeline_settings(spec, profile, stages, review)
    settings = {stage.name: stage_settings(stage, review, topology) for stage in stages}
    streaming = transport.resolve_streaming(spec, profile, review)
    edges = transport.resolve_edges(spec, profile, stages, settings, streaming, review)
    seats = seat_stages(stages, review)
    if seats is None:
        raise InvalidSpecError(review.problems)

    settings = {
        stage.name: fit_parallelism(
            stage, settings[stage.name], engine, len(seats[stage.name].devices), review
        )
        for stage in stages
    }
    settings = fit_memory(stages, settings, seats, review)
    settings = with_stage_flags(spec.server.args, topology, stages, settings, review)
    if topology.kind is PipelineKind.PLAIN:
        settings = {name: in_one_form(each, engine) for name, each in settings.items()}
    for stage in stages:
        check_conditions(stage, engine | settings[stage.name], review)
    resolved = {stage.name: _resolved(stage, settings[stage.name], seats[stage.name]) for stage in stages}
    groups = with_needs(make_groups(spec, stages, resolved, seats, review), spec, engine, review)
    check_hardware(spec, groups, profile.topology.pipeline, review)
    fetches = worker_fetches(spec, profile.topology, settings.values(), review)
    one_pod = is_one_pod(spec, seats)
    connector = transport.resolve_connector(spec.connector, one_pod=one_pod, review=review)
    check_copied_settings(spec, stages, groups, one_pod=one_pod, review=review)
    check_copies(spec, profile, stages, groups, review)
    check_mps(profile, groups, review)
    check_video_jobs(spec, topology, review)
    transport.check_kv_transfer(stages, settings, streaming, review)
    if not one_pod:
        transport.warn_of_own_kv_transfer(stages, settings, review)
    if review.problems:
        raise InvalidSpecError(review.problems)
    return ResolvedPipeline(
        spec=spec,
        profile=profile.name,
        engine={**engine, "async_chunk": streaming},
        groups=groups,
        edges=edges,
        connector=connector,
        one_pod=one_pod,
        fetches=fetches,
        warnings=tuple(review.warnings),
        api_args=tuple(api_arguments(topology, stages)),
    )


def _as_launched(topology: Topology, spec: PipelineSpec) -> Topology:
    """A pipeline that the catalog does not know has its name only in the spec."""
    name = spec.engine.get("pipeline")
    return (
        replace(topology, pipeline=name) if topology.pipeline is None and isinstance(name, str) else topology
    )


def _resolved(stage: StageInput, settings: plan.Settings, seat: Seat) -> ResolvedStage:
    stated = {variable.name for variable in stage.entry.env}
    inherited = [
        EnvVar(name=name, value=value) for name, value in stage.base.env.items() if name not in stated
    ]
    capacity = _capacity(settings, stage.kind)
    return ResolvedStage(
        launch=plan.Stage(
            id=stage.base.topology.id,
            name=stage.name,
            kind=stage.kind,
            devices=seat.devices,
            engine=settings,
            capacity=capacity,
            copies=stage.copies,
        ),
        spec=stage.entry.model_copy(update={"env": [*inherited, *stage.entry.env]}),
        capacity=capacity,
    )


def _capacity(settings: plan.Settings, kind: plan.StageKind) -> int:
    stated = settings.get("max_num_seqs")
    if isinstance(stated, int):
        return stated
    catalog = load_catalog()
    is_diffusion = kind is plan.StageKind.DIFFUSION
    return catalog.default_diffusion_capacity if is_diffusion else catalog.default_llm_capacity
