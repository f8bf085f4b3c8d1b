"""What the operator knows of the cluster.

Watches, lists and the answers to the operator's own writes all feed it, in any order. It never goes back
to an older version or revives a deleted object, so a watch that lags cannot make the operator act twice.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from omni_operator.api.base import Manifest
from omni_operator.api.names import label_value
from omni_operator.controller import kinds, telemetry
from omni_operator.controller.entry import Entry, Key, entry_of, version_of
from omni_operator.controller.kinds import Kind, Ref, Scope
from omni_operator.plan.model import Node, Observed, ObservedRouter, RouterView
from omni_router.contract import Demands

_K = TypeVar("_K")


class HistoryRewoundError(Exception):
    """The cluster was restored from a backup, so its versions say nothing about the cached ones."""


class _Index(Generic[_K]):
    def __init__(self) -> None:
        self._refs: dict[_K, set[Ref]] = {}

    def __getitem__(self, key: _K) -> Iterable[Ref]:
        return self._refs.get(key, ())

    def add(self, key: _K | None, ref: Ref) -> None:
        if key is not None:
            self._refs.setdefault(key, set()).add(ref)

    def remove(self, key: _K | None, ref: Ref) -> None:
        if key is not None and key in self._refs:
            self._refs[key].discard(ref)
            if not self._refs[key]:
                del self._refs[key]

    def pop(self, key: _K) -> set[Ref]:
        return self._refs.pop(key, set())


@dataclass(frozen=True)
class Listing:
    """A list in progress."""

    scope: Scope
    # UIDs deleted before the list began. The finished list's version makes their tombstones needless.
    tombstones: list[str]
    seen: set[Ref]


class Cache:
    def __init__(self, wake: Callable[[Key], None]) -> None:
        self._wake = wake
        self.pipelines: dict[Key, Ref] = {}
        self.routers: dict[Key, Ref] = {}
        self._entries: dict[Ref, Entry] = {}
        self._nodes: dict[str, Node] = {}
        self._by_owner = _Index[Key]()
        self._by_node = _Index[str]()
        # Children, by namespace and pipeline label.
        self._by_label = _Index[tuple[str | None, str | None]]()
        # Earlier pipeline -> the pipeline that adopted its children, and with them its pods.
        self._heirs: dict[Key, Key] = {}
        # By namespace and the router's name: the router, and all that is labelled with that name.
        self._by_router = _Index[tuple[str | None, str | None]]()
        # What each router pod last said.
        self._demands: dict[Ref, Demands | None] = {}
        self._other_policies = _Index[str | None]()
        self._doubts = _Index[Key]()
        # By UID: the object, and the version below which news of it is stale.
        self._tombstones: dict[str, tuple[Ref, float]] = {}
        # The version of the last complete list. What it did not hold was gone by then.
        self._listed: dict[Scope, int] = {}

    def get(self, ref: Ref) -> Entry | None:
        return self._entries.get(ref)

    def observe(self, key: Key, now: datetime) -> Observed | None:
        if key not in self.pipelines:
            return None
        refs = sorted(self._by_owner[key], key=_order)
        inherited = {Key(key.namespace, uid) for ref in refs if (uid := self._entries[ref].inherited_uid)}
        for earlier in sorted(inherited - self.pipelines.keys()):
            refs += sorted((ref for ref in self._by_owner[earlier] if ref.kind is kinds.POD), key=_order)
        attached = {self._entries[ref].router for ref in refs if ref.kind in kinds.CHILDREN}
        namesakes = (self._entries[ref] for ref in self.namesakes(key))
        return Observed(
            now=now,
            pipeline=self._entries[self.pipelines[key]].manifest(),
            children=[self._entries[ref].manifest() for ref in refs if ref.kind in kinds.CHILDREN],
            pods=[self._entries[ref].manifest() for ref in refs if ref.kind is kinds.POD],
            nodes=self._nodes,
            other_policies=self._manifests(self._other_policies[key.namespace]),
            orphans=[entry.manifest() for entry in namesakes if entry.owner is None],
            routers={name: self._view(key.namespace, name) for name in filter(None, attached)},
        )

    def observe_router(self, key: Key, now: datetime) -> ObservedRouter | None:
        if key not in self.routers:
            return None
        router = self._entries[self.routers[key]]
        refs = self._by_router[key.namespace, router.router]
        return ObservedRouter(
            now=now,
            router=router.manifest(),
            labelled=self._manifests(
                r for r in refs if r.kind in kinds.CHILDREN and r.kind is not kinds.ROUTER
            ),
            pods=self._manifests(ref for ref in refs if ref.kind is kinds.ROUTER_POD),
            other_policies=self._manifests(self._other_policies[key.namespace]),
        )

    def holds(self, key: Key) -> bool:
        return key in self.pipelines or key in self.routers

    def heard(self, pod: Ref, demands: Demands | None) -> None:
        """What a router pod says, or None if it is silent. It wakes the pipelines that it has news for."""
        if not (entry := self._entries.get(pod)):
            return
        is_first, before = pod not in self._demands, self._demands.get(pod)
        self._demands[pod] = demands
        for key in self._members(pod.namespace, entry.router) & self.pipelines.keys():
            name = self.pipelines[key].name
            if is_first or (before and before.lasting(name)) != (demands and demands.lasting(name)):
                self._wake(key)

    def _view(self, namespace: str, router: str) -> RouterView:
        refs = self._by_router[namespace, router]
        return RouterView(
            router=next(iter(self._manifests(ref for ref in refs if ref.kind is kinds.ROUTER)), None),
            pods=self._manifests(ref for ref in refs if ref.kind is kinds.ROUTER_POD),
            demands={ref.name: self._demands[ref] for ref in refs if ref in self._demands},
        )

    def _members(self, namespace: str | None, router: str | None) -> set[Key]:
        """Who owns anything that is labelled with the router's name."""
        return {owner for ref in self._by_router[namespace, router] if (owner := self._entries[ref].owner)}

    def _manifests(self, refs: Iterable[Ref]) -> list[Manifest]:
        return [self._entries[ref].manifest() for ref in sorted(refs, key=_order)]

    def namesakes(self, key: Key) -> list[Ref]:
        """Objects that are labelled with the pipeline's name, and are not its children."""
        pipeline = self.pipelines.get(key)
        labelled = self._by_label[key.namespace, label_value(pipeline.name)] if pipeline else ()
        return sorted((ref for ref in labelled if self._entries[ref].owner != key), key=_order)

    def saw(self, kind: Kind, live: Manifest) -> None:
        """News from a watch or a list, which may be stale."""
        ref = _ref(kind, live)
        listed = self._listed.get(Scope(kind, ref.namespace)) or self._listed.get(Scope(kind, None), 0)
        if ref in self._entries or version_of(live) > listed:
            for key in self._put(ref, live):
                self._wake(key)

    def saw_deleted(self, kind: Kind, live: Manifest) -> None:
        ref, uid, version = _ref(kind, live), live["metadata"]["uid"], version_of(live)
        self._bury(ref, uid, version)
        if (entry := self._entries.get(ref)) and entry.version <= version:
            self._vanish(ref)

    def learn(self, kind: Kind, live: Manifest) -> None:
        """Stores the API server's answer to a reconcile, which is already awake to act on it.

        Wakes the routers and pipelines that route with the object, as the watch's copy will not be news.
        """
        ref, old = _ref(kind, live), self._entries.get(_ref(kind, live))
        if self._put(ref, live):
            self._wake_routing(ref, old, self._entries[ref])

    def learn_deleted(self, ref: Ref, uid: str) -> None:
        self._bury(ref, uid, math.inf)
        if (entry := self._entries.get(ref)) and entry.uid == uid:
            self._remove(ref)
            self._wake_routing(ref, entry)

    def doubt(self, key: Key, ref: Ref) -> None:
        """Marks the object to be read again before the pipeline's next plan."""
        if self.holds(key):
            self._doubts.add(key, ref)

    def take_doubts(self, key: Key) -> set[Ref]:
        return self._doubts.pop(key)

    def begin_list(self, scope: Scope) -> Listing:
        return Listing(scope, [uid for uid, (ref, _) in self._tombstones.items() if scope.holds(ref)], set())

    def saw_listed(self, listing: Listing, live: Manifest) -> None:
        ref = _ref(listing.scope.kind, live)
        listing.seen.add(ref)
        for key in self._put(ref, live):
            self._wake(key)

    def end_list(self, listing: Listing, version: int) -> None:
        """Finds the deletions that no watch reported."""
        if version < self._listed.get(listing.scope, 0):
            raise HistoryRewoundError(f"{listing.scope.path} is at version {version}, older than before")
        self._listed[listing.scope] = version
        for ref, entry in list(self._entries.items()):
            if listing.scope.holds(ref) and ref not in listing.seen and entry.version <= version:
                self._vanish(ref)
        for uid in listing.tombstones:
            self._tombstones.pop(uid, None)

    def forget(self, kind: Kind) -> None:
        """For a kind that the cluster no longer serves."""
        for ref in [ref for ref in self._entries if ref.kind is kind]:
            self._vanish(ref)

    def wake_all(self) -> None:
        for key in (*self.pipelines, *self.routers):
            self._wake(key)

    def export_metrics(self) -> None:
        counts = Counter(
            (condition["type"], condition["status"])
            for ref in self.pipelines.values()
            for condition in self._entries[ref].manifest().get("status", {}).get("conditions", ())
        )
        telemetry.MANAGED_PIPELINES.set(len(self.pipelines))
        telemetry.export_conditions(counts)

    def _put(self, ref: Ref, live: Manifest) -> set[Key]:
        """Returns the pipelines that the change concerns."""
        old, version = self._entries.get(ref), version_of(live)
        _, buried = self._tombstones.get(live["metadata"]["uid"], (ref, 0))
        if version < buried or (old and version <= old.version):
            return set()
        new = entry_of(ref.kind, live)
        if old and (old.uid, old.applied) == (new.uid, new.applied):
            new.matched = old.matched
            if old.body == new.body:
                old.version = version
                return set()
        concerned = self._remove(ref) if old else set()
        self._entries[ref] = new
        self._by_owner.add(new.owner, ref)
        self._by_node.add(new.node, ref)
        self._by_label.add((ref.namespace, new.labelled) if new.labelled else None, ref)
        self._by_router.add((ref.namespace, new.router) if new.router else None, ref)
        if new.owner and new.inherited_uid:
            self._heirs[Key(new.owner.namespace, new.inherited_uid)] = new.owner
        if ref.kind is kinds.PIPELINE and new.owner:
            self.pipelines[new.owner] = ref
        elif ref.kind is kinds.ROUTER and ref.namespace:
            self.routers[Key(ref.namespace, new.uid)] = ref
        elif ref.kind is kinds.NODE:
            node = new.manifest()
            self._nodes[ref.name] = Node(ready=node["ready"], cordoned=node["cordoned"])
        elif ref.kind is kinds.POLICY and not new.owner:
            self._other_policies.add(ref.namespace, ref)
        return concerned | self._concerned(ref, new)

    def _remove(self, ref: Ref) -> set[Key]:
        entry = self._entries.pop(ref)
        self._by_owner.remove(entry.owner, ref)
        self._by_node.remove(entry.node, ref)
        self._by_label.remove((ref.namespace, entry.labelled), ref)
        self._by_router.remove((ref.namespace, entry.router), ref)
        self._other_policies.remove(ref.namespace, ref)
        if ref.kind is kinds.PIPELINE and entry.owner:
            del self.pipelines[entry.owner]
            self._heirs = {earlier: heir for earlier, heir in self._heirs.items() if heir != entry.owner}
        elif ref.kind is kinds.ROUTER and ref.namespace:
            del self.routers[Key(ref.namespace, entry.uid)]
        elif ref.kind is kinds.NODE:
            del self._nodes[ref.name]
        return self._concerned(ref, entry)

    def _vanish(self, ref: Ref) -> None:
        owner = self._entries[ref].owner
        if owner and ref.kind in kinds.CHILDREN:
            # Re-read the child: it may still exist, and only have lost the label that the watch selects by.
            self.doubt(owner, ref)
        self._demands.pop(ref, None)
        for key in self._remove(ref):
            self._wake(key)

    def _bury(self, ref: Ref, uid: str, version: float) -> None:
        _, buried = self._tombstones.get(uid, (ref, 0))
        self._tombstones[uid] = (ref, max(version, buried))

    def _concerned(self, ref: Ref, entry: Entry) -> set[Key]:
        return self._owners_concerned(ref, entry) | self._routing_concerned(ref, entry)

    def _wake_routing(self, ref: Ref, *entries: Entry | None) -> None:
        for entry in entries:
            for key in self._routing_concerned(ref, entry) if entry and entry.router else ():
                self._wake(key)

    def _routing_concerned(self, ref: Ref, entry: Entry) -> set[Key]:
        if entry.router is None:
            is_others = ref.kind is kinds.POLICY and not entry.owner
            return {key for key in self.routers if key.namespace == ref.namespace} if is_others else set()
        routers = [
            self._entries[r] for r in self._by_router[ref.namespace, entry.router] if r.kind is kinds.ROUTER
        ]
        keys = {
            Key(str(ref.namespace), each.uid) for each in ([entry] if ref.kind is kinds.ROUTER else routers)
        }
        is_seen_by_members = ref.kind in (kinds.ROUTER, kinds.ROUTER_POD)
        return keys | self._members(ref.namespace, entry.router) if is_seen_by_members else keys

    def _owners_concerned(self, ref: Ref, entry: Entry) -> set[Key]:
        if entry.owner:
            return self._with_heirs({entry.owner})
        if ref.kind is kinds.NODE:
            return self._with_heirs(
                {owner for r in self._by_node[ref.name] if (owner := self._entries[r].owner)}
            )
        if ref.kind is kinds.POLICY or entry.labelled:
            return {
                key
                for key, pipeline in self.pipelines.items()
                if key.namespace == ref.namespace
                and (ref.kind is kinds.POLICY or label_value(pipeline.name) == entry.labelled)
            }
        return set()

    def _with_heirs(self, keys: set[Key]) -> set[Key]:
        return keys | {self._heirs[key] for key in keys if key in self._heirs}


def _ref(kind: Kind, live: Manifest) -> Ref:
    return Ref(kind, live["metadata"].get("namespace"), live["metadata"]["name"])


def _order(ref: Ref) -> tuple[str, str]:
    return ref.kind.name, ref.name
