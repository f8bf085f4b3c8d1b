"""Where a pipeline's Service sends requests, and when the pipeline sleeps.

The Service moves to a router only once that can serve it, and back to the heads only once one of them
does. So no request fails when the router is turned on or off.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from omni_operator.api import labels
from omni_operator.api.base import Manifest
from omni_operator.plan.admission import Goal
from omni_operator.plan.instances import Instance
from omni_operator.plan.lineage import owner_of
from omni_operator.plan.model import Observed, RouterView
from omni_operator.plan.objects import identity, is_finished, is_ready, name_of
from omni_operator.render.membership import router_name
from omni_operator.render.services import Entrance
from omni_router.contract import Demand, Demands


@dataclass(frozen=True, kw_only=True)
class Traffic:
    # The router that the spec asks for.
    wanted: str | None = None
    # None: the Service selects the heads.
    entrance: Entrance | None = None
    # The routers that the pipeline has left, and that may still hold its requests.
    draining: frozenset[str] = frozenset()

    @property
    def joined(self) -> frozenset[str]:
        return frozenset(filter(None, (self.wanted, self.entrance and self.entrance.router)))

    @property
    def is_routed(self) -> bool:
        return self.entrance is not None and self.entrance.router == self.wanted


def plan_traffic(goal: Goal, instances: Sequence[Instance], observed: Observed) -> Traffic:
    routing = goal.target.intent.router if goal.target else None
    if routing is None and not observed.routers:
        return Traffic()
    wanted = router_name(owner_of(observed), routing) if routing else None
    entrance = _next_entrance(
        wanted, observed, serves=any(instance.serving for instance in instances), goal=goal
    )
    name = name_of(observed.pipeline)
    holding = frozenset(router for router, view in observed.routers.items() if _may_hold(view, name))
    joined = Traffic(wanted=wanted, entrance=entrance).joined
    return Traffic(wanted=wanted, entrance=entrance, draining=holding - joined)


def present_entrance(observed: Observed) -> Entrance | None:
    front = ("Service", owner_of(observed).child_name())
    spec: Manifest = next((child["spec"] for child in observed.children if identity(child) == front), {})
    router = (spec.get("selector") or {}).get(labels.ROUTER)
    port = spec["ports"][0].get("targetPort") if router and spec.get("ports") else None
    return Entrance(router, port) if router and isinstance(port, int) else None


def ready_demands(view: RouterView, pipeline: str) -> list[Demand | None]:
    """One for each pod that takes requests. None if that pod does not serve the pipeline, or has not said."""
    told = (view.demands.get(name_of(pod)) for pod in view.pods if is_ready(pod))
    demands = (each.members.get(pipeline) if each else None for each in told)
    return [None if demand and demand.leaving else demand for demand in demands]


def is_asleep(goal: Goal, observed: Observed) -> bool:
    """Only the stored status starts a sleep, so an operator that restarts knows of it too."""
    status, target = observed.pipeline.get("status") or {}, goal.target
    if not status.get("asleepSince") or target is None or not _may_sleep(goal):
        return False
    # Wake if an edit made during the sleep has now served. It may have requests, so it must go idle again.
    if target.has_served and status.get("lastGoodRevision") != target.name:
        return False
    return not any(demand.wanted for demand in _all_demands(observed))


def is_idle(goal: Goal, traffic: Traffic, observed: Observed) -> bool:
    """Whether a pipeline that is ready may go to sleep. A router pod that is silent is not idle."""
    if not (traffic.entrance and traffic.is_routed and _may_sleep(goal)):
        return False
    view = observed.routers.get(traffic.entrance.router, RouterView())
    demands = ready_demands(view, name_of(observed.pipeline))
    return bool(demands) and all(demand and demand.idle and not demand.wanted for demand in demands)


def _may_sleep(goal: Goal) -> bool:
    intent = goal.target.intent if goal.target else None
    return intent is not None and intent.sleep_after_seconds is not None and intent.instances == 1


def _all_demands(observed: Observed) -> list[Demand]:
    told = (each for view in observed.routers.values() for each in view.demands.values() if each)
    return list(filter(None, (each.members.get(name_of(observed.pipeline)) for each in told)))


def _next_entrance(wanted: str | None, observed: Observed, *, serves: bool, goal: Goal) -> Entrance | None:
    present, view = present_entrance(observed), observed.routers.get(wanted or "", RouterView())
    demands = ready_demands(view, name_of(observed.pipeline))
    ports = {demand.port if demand and (demand.reaches or not serves) else None for demand in demands}
    if wanted and len(ports) == 1 and (port := ports.pop()):
        return Entrance(wanted, port)
    if present and present.router == wanted:
        # With no router pod left, callers are better off with the heads.
        return present if demands or not serves else None
    is_starting = not serves and goal.target is not None and goal.target.intent.instances > 0
    return present if is_starting else None


def _may_hold(view: RouterView, pipeline: str) -> bool:
    """Whether the router may hold the pipeline's requests. A running pod not yet asked counts as a yes."""
    running = (pod for pod in view.pods if pod.get("status", {}).get("podIP") and not is_finished(pod))
    return any(
        name_of(pod) not in view.demands or pipeline in (view.demands[name_of(pod)] or Demands()).members
        for pod in running
        if view.router
    )
