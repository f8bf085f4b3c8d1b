"""Tells a user when another version of the engine would take what this one refuses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from omni_operator.api.problems import Problem
from omni_operator.resolve.review import MAX_REPORTED
from omni_worker.contract.engines import EngineVersion

# A problem with one of these ends the review, so nothing is known of the fields after it.
_CHOOSE_THE_PROFILE: Final = frozenset({"spec.model", "spec.profile", "spec.engine.pipeline"})


def with_other_version(
    problems: Sequence[Problem], other: EngineVersion, its_problems: Sequence[Problem]
) -> list[Problem]:
    refused = {problem.field for problem in its_problems}
    if refused & _CHOOSE_THE_PROFILE or len(its_problems) >= MAX_REPORTED:
        return list(problems)
    advice = f"The engine {other} takes it, so you can also set spec.engineVersion: {other}"
    return [
        problem if problem.field in refused else replace(problem, cure=f"{problem.cure}. {advice}")
        for problem in problems
    ]
