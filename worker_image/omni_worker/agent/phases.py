"""How long each phase of a runner's start took, from the times of its marks."""

from collections.abc import Mapping

from omni_worker.engine.link import Mark


def phase_seconds(times: Mapping[Mark | None, float]) -> dict[str, float]:
    """For a runner that has loaded. The key None holds when its start began.

    The download runs beside the import. What is left of it afterwards is in none of these.
    """
    began = times[None]
    imported = times.get(Mark.IMPORTED, began)
    waited = times.get(Mark.ADMITTED, 0) - times.get(Mark.WAITING, 0)
    loaded = times[Mark.LOADED] - max(imported, times.get(Mark.CLEARED, began)) - waited
    seconds = {"import": imported - began, "wait": waited, "load": loaded}
    return {phase: max(value, 0) for phase, value in seconds.items()}
