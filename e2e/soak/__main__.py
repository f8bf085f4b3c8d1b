"""The real engine under steady load, through planned changes and then through faults.

    python -m e2e.soak [PART...]

The last line holds the figures as JSON. The exit status is 1 if one of them misses its target.
"""

import json
import sys

from e2e.cluster import lifecycle
from e2e.paths import put_tools_on_path
from e2e.soak import direct, routed
from e2e.soak.ledger import Soak, bare_start_seconds

PARTS = {
    "planned": direct.planned_changes,
    "faults": direct.speech_faults,
    "diffusion": direct.diffusion_fault,
    "routed-planned": routed.planned_changes,
    "routed-faults": routed.speech_faults,
    "routed-diffusion": routed.diffusion_fault,
}
LEAST_ROUTED = 500


def main(names: list[str]) -> int:
    if unknown := set(names) - set(PARTS):
        sys.exit(f"No such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
    put_tools_on_path()
    with lifecycle.borrowed() as cluster:
        soak = Soak(cluster, bare_start_seconds())
        soak.say(f"The bare engine starts in {soak.start_seconds:.0f} s")
        for name in names or PARTS:
            PARTS[name](soak)
    print(json.dumps(soak.figures()))
    return 0 if soak.passed() and (names or soak.routed >= LEAST_ROUTED) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
