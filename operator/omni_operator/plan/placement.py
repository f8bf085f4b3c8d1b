"""Puts all pods of a shared-memory instance on one node, or none of them, with the stock scheduler.

1. A placeholder asks for all that the instance needs, and the scheduler finds it a node.
2. The stage pods are made, bound to that node, where they wait with a slightly higher priority.
3. The placeholder goes once it runs, and they take its room.
4. If something else got there first, the instance is withdrawn and another starts at 1.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Final

from omni_operator.plan.instances import Instance
from omni_operator.plan.model import Node
from omni_operator.plan.objects import condition, is_deleted, is_pending, node_of, seconds_since
from omni_operator.plan.rollout import Health
from omni_operator.render.instance import replicas

# A pod that the scheduler has just turned down is in back-off, and a waiting rival would be tried before it.
SCHEDULER_BACKOFF_SECONDS: Final = 3
# How long a stage may lack a pod on the instance's node before the instance is placed again.
UNPLACED_PATIENCE_SECONDS: Final = 20
# How long a rollout keeps an old instance that has stopped serving, in the hope that it heals.
HEALING_PATIENCE_SECONDS: Final = 900


def ready_for_handover(instance: Instance, floors: Mapping[str, int], now: datetime) -> bool:
    """Whether every stage pod is waiting for the placeholder's room, or cannot exist until it has gone."""
    # A pod that is deleted during its pull keeps its room to the pull's end, but no longer keeps its node
    # from an autoscaler.
    if any(is_pending(pod) for pod in instance.placeholder_pods if node_of(pod) and not is_deleted(pod)):
        return False
    for workload in instance.revision.workloads if instance.revision else ():
        if not (wanted := replicas(workload, floors)):
            continue
        deployment = instance.deployment_of(workload)
        if deployment is None:
            return False
        # Do not wait for refused pods: a quota may have no room for both the placeholder and the stages.
        if condition(deployment, "ReplicaFailure", "True"):
            continue
        waiting = 0
        for pod in instance.pods_of(workload):
            refused = condition(pod, "PodScheduled", "False")
            since = refused and refused.get("lastTransitionTime")
            waiting += bool(
                node_of(pod) or (since and seconds_since(since, now) >= SCHEDULER_BACKOFF_SECONDS)
            )
        if waiting < wanted:
            return False
    return True


def health(instance: Instance, nodes: Mapping[str, Node], now: datetime) -> Health:
    if instance.serving:
        return Health.SERVING
    if _displaced(instance, nodes, now):
        return Health.DISPLACED
    if instance.unready_since and seconds_since(instance.unready_since, now) < HEALING_PATIENCE_SECONDS:
        return Health.HEALING
    return Health.STARTING if instance.placed else Health.UNPLACED


def _displaced(instance: Instance, nodes: Mapping[str, Node], now: datetime) -> bool:
    # Pods on a lost node stay for minutes, and nothing replaces them until they go.
    staying = [node_of(pod) for pod in instance.pods if not is_deleted(pod)]
    if any(not nodes[name].ready for name in (*staying, instance.node) if name in nodes and name):
        return True
    if instance.node and nodes.get(instance.node, Node()).cordoned:
        evicted = (
            all(is_deleted(pod) or not node_of(pod) for pod in instance.pods_of(w))
            for w in instance.essentials
        )
        if any(evicted):
            return True
    return is_misfit(instance, now)


def is_misfit(instance: Instance, now: datetime) -> bool:
    """Whether a stage has lacked a pod on the instance's node for too long."""
    since = instance.unplaced_since
    return since is not None and seconds_since(since, now) >= UNPLACED_PATIENCE_SECONDS
