"""The launch plan of a resolved pipeline."""

from omni_operator.api.quantity import parse_quantity
from omni_operator.api.spec import CatalogChecks
from omni_operator.render.environment import container_variables
from omni_operator.render.owner import UNKNOWN_UID, Owner
from omni_operator.render.scaling import scalable_groups, stage_object_name
from omni_operator.render.services import heads_service_name
from omni_operator.render.volumes import VOICES_DIR, key_stores
from omni_operator.render.weights import planned_model, served_names
from omni_operator.resolve.pipeline import ResolvedPipeline
from omni_worker.contract.engines import DEFAULT_ENGINE
from omni_worker.contract.plan import LaunchPlan, Server


def launch_plan(resolved: ResolvedPipeline, *, pipeline: str, namespace: str) -> LaunchPlan:
    owner = Owner(pipeline, namespace, UNKNOWN_UID)
    spec = resolved.spec
    trusts_catalog = spec.catalog_checks is CatalogChecks.ENFORCE
    scalers = {group.name: stage_object_name(owner, group.name) for group in scalable_groups(resolved)}
    stages = [
        stage.launch.model_copy(
            update={
                "env": container_variables(stage, group),
                "mps": group.uses_mps,
                "scaled_by": scalers.get(group.name),
                # Omitted under `catalogChecks: Warn`, so that users can get past a wrong figure.
                "least_gpu_bytes": stage.launch.least_gpu_bytes if trusts_catalog else None,
            }
        )
        for group in resolved.groups
        for stage in group.stages
    ]
    is_new = spec.engine_version is not DEFAULT_ENGINE or any(
        stage.mps or stage.copies > 1 for stage in stages
    )
    return LaunchPlan(
        version=2 if spec.api_keys_secret_ref or is_new else 1,
        pipeline=pipeline,
        engine_version=spec.engine_version.value,
        model=planned_model(resolved),
        server=Server(
            served_model_names=served_names(spec),
            args=(*resolved.api_args, *spec.server.args),
            expose_admin_routes=spec.server.expose_admin_routes,
            max_connection_age_seconds=spec.server.max_connection_age_seconds,
            peers_host=owner.host(heads_service_name(owner)),
            max_body_bytes=int(parse_quantity(spec.server.max_body_size)),
            max_concurrent_requests=spec.server.max_concurrent_requests,
            key_dirs=tuple(mount["mountPath"] for _, mount in key_stores(spec)),
            tracing_endpoint=spec.tracing.endpoint if spec.tracing else None,
            voices_dir=VOICES_DIR if spec.voices else None,
        ),
        engine=resolved.engine,
        stages=tuple(sorted(stages, key=lambda stage: stage.id)),
        edges=resolved.edges,
        connector=resolved.connector,
        drain_seconds=spec.rollout.drain_seconds,
        allow_other_engine=not trusts_catalog,
    )
