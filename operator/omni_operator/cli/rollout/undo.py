"""`kubectl omni rollout undo`. The plugin edits the spec, as the operator never does."""

import json
import tempfile
from pathlib import Path
from typing import Final

import click

from omni_operator.api.base import Manifest
from omni_operator.api.depth import read_json
from omni_operator.api.labels import RESTART_ANNOTATION
from omni_operator.api.parse import parse_spec
from omni_operator.api.problems import InvalidSpecError
from omni_operator.cli.errors import OTHER_VERSION, CommandError
from omni_operator.cli.kubectl import Kubectl
from omni_operator.cli.manifests import refusal
from omni_operator.cli.pipelines import PIPELINES, Pipeline
from omni_operator.cli.rollout.revisions import get_history, inputs_of, numbered, restored_spec, selected
from omni_operator.cli.serialize import show_data
from omni_operator.cli.terminal import warn
from omni_operator.plan.history import History, Release
from omni_operator.render.revision import revision_key

# By tool: the labels and annotations that it marks its objects with, and its field managers.
_GITOPS_MARKS: Final = {
    "Argo CD": {"argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "argocd-controller"},
    "Flux": {
        "kustomize.toolkit.fluxcd.io/name",
        "helm.toolkit.fluxcd.io/name",
        "kustomize-controller",
        "helm-controller",
    },
}


def undo(kubectl: Kubectl, pipeline: Pipeline, number: int, *, dry_run: bool) -> None:
    history = get_history(kubectl, pipeline)
    current = selected(pipeline, history)
    release = numbered(history, number, pipeline.name) if number else _previous(history, current, pipeline)
    title = f"revision {release.number} ({release.name})"
    if release is current:
        click.echo(f"{pipeline.name} skipped rollback: its spec is that of {title} already")
        return
    spec = _spec_of(release, pipeline)
    if dry_run:
        show_data({"spec": spec}, "yaml")
        return
    # Asked first, as the patch takes the spec's fields from their manager.
    tool = gitops_owner(_with_managers(kubectl, pipeline))
    _patch(kubectl, pipeline, undo_patch(pipeline, history, release, spec))
    follow = kubectl.suggestion("omni", "rollout", "status", pipeline.name, namespace=pipeline.namespace)
    click.echo(f"{pipeline.name} rolled back to {title}. To follow the rollout:\n  {follow}")
    if not release.has_served:
        warn(f"{title} has not served. `kubectl omni rollout history` shows which have.")
    if pipeline.spec.get("suspend"):
        warn(f"{pipeline.name} is suspended, so nothing changes until spec.suspend is unset.")
    if tool:
        warn(
            f"{tool} manages {pipeline.name}, and its next sync will undo this. Revert the commit in Git too."
        )


def undo_patch(pipeline: Pipeline, history: History, release: Release, spec: Manifest) -> list[Manifest]:
    patch: list[Manifest] = [
        {"op": "test", "path": "/metadata/generation", "value": pipeline.generation},
        {"op": "replace", "path": "/spec", "value": spec},
    ]
    # Restarts give one spec several revisions. If the annotation would select another, point it at this one.
    if history.find(release.revision.key, pipeline.annotations.get(RESTART_ANNOTATION)) is not release:
        if pipeline.annotations:
            path = f"/metadata/annotations/{RESTART_ANNOTATION.replace('/', '~1')}"
            patch.append({"op": "add", "path": path, "value": release.name})
        else:
            patch.append(
                {"op": "add", "path": "/metadata/annotations", "value": {RESTART_ANNOTATION: release.name}}
            )
    return patch


def gitops_owner(metadata: Manifest) -> str | None:
    managers = (entry.get("manager") for entry in metadata.get("managedFields", ()))
    found = {*metadata.get("labels", ()), *metadata.get("annotations", ()), *managers}
    return next((tool for tool, marks in _GITOPS_MARKS.items() if found & marks), None)


def _previous(history: History, current: Release | None, pipeline: Pipeline) -> Release:
    """The newest release but `current`. After a refused edit, that is the one that still runs."""
    earlier = [release for release in history.releases.values() if release is not current]
    if not earlier:
        raise CommandError(
            f"{pipeline.name} has no earlier revision. spec.rollout.historyLimit sets how many stay."
        )
    return earlier[-1]


def _spec_of(release: Release, pipeline: Pipeline) -> Manifest:
    inputs = inputs_of(release)
    if inputs is None:
        raise CommandError(
            f"an earlier operator stored revision {release.number} without its spec. "
            "Apply the manifest that made it, which brings it back."
        )
    spec = restored_spec(pipeline.spec, release, inputs)
    try:
        key = revision_key(parse_spec(spec))
    except InvalidSpecError as error:
        raise CommandError(refusal(f"revision {release.number} cannot be restored", error)) from None
    if key != release.revision.key:
        raise CommandError(f"this plugin cannot restore revision {release.number}. {OTHER_VERSION}")
    return spec


def _patch(kubectl: Kubectl, pipeline: Pipeline, patch: list[Manifest]) -> None:
    flags = f"--namespace={pipeline.namespace}", "--type=json", "--field-manager=kubectl-omni"
    # In a private file, since a spec may hold secrets and a command line is public.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "patch.json")
        file.write_text(json.dumps(patch))
        kubectl.run("patch", PIPELINES, pipeline.name, *flags, f"--patch-file={file}")


def _with_managers(kubectl: Kubectl, pipeline: Pipeline) -> Manifest:
    flags = f"--namespace={pipeline.namespace}", "--show-managed-fields", "--output=jsonpath={.metadata}"
    return read_json(kubectl.run("get", PIPELINES, pipeline.name, *flags).encode())
