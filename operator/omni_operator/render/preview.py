"""The objects of a pipeline once it is fully started, worked out with no cluster."""

from dataclasses import replace

from omni_operator.api.base import Manifest
from omni_operator.api.parse import parse_pipeline
from omni_operator.api.spec import PipelineSpec, Routing
from omni_operator.render.claims import claim_templates
from omni_operator.render.instance import InstanceRenderer, replicas
from omni_operator.render.intent import Intent, wanted_instances
from omni_operator.render.membership import attachment, membership, own_router, router_name
from omni_operator.render.network import network_policies
from omni_operator.render.owner import Owner
from omni_operator.render.revision import Revision, render_revision, revision_objects
from omni_operator.render.scaling import scaling_objects
from omni_operator.render.services import disruption_budget, routes, services
from omni_operator.render.settings import Installation
from omni_operator.resolve.resolver import resolve


def preview(manifest: Manifest, installation: Installation) -> list[Manifest]:
    spec = parse_pipeline(manifest)
    resolved = resolve(spec)
    owner = replace(Owner.of(manifest), common_labels=spec.common_labels)
    revision = render_revision(owner, resolved, installation)
    counts = {group.name: group.replicas for group in resolved.groups}
    instances = wanted_instances(spec)
    objects = [
        *services(owner, spec),
        *routes(owner, spec),
        *scaling_objects(owner, resolved, counts),
        disruption_budget(owner, instances * sum(replicas(w, counts) for w in revision.workloads)),
        *claim_templates(owner, revision.name, revision.claim_templates),
        *revision_objects(owner, revision, stored=None, number=1),
    ]
    if spec.router:
        objects += _routing(owner, spec, spec.router, revision)
    for number in range(instances):
        instance = InstanceRenderer(owner, revision, f"{revision.name}-{number}")
        objects += network_policies(
            instance, spec.network_policy, isolated=False, operator_namespace=installation.namespace
        )
        objects += [instance.head_service(), *instance.deployments(counts)]
    return objects


def _routing(owner: Owner, spec: PipelineSpec, routing: Routing, revision: Revision) -> list[Manifest]:
    """The Service is shown as it is before the router takes over, as the router chooses the port."""
    intent = Intent(
        instances=spec.replicas,
        autoscaling=spec.autoscaling,
        stages={},
        network_policy=spec.network_policy,
        router=routing,
    )
    router = router_name(owner, routing)
    objects = attachment(owner, router, intent, membership(owner, router, intent, [revision]))
    return objects if routing.name else [*objects, own_router(owner, intent, revision)]
