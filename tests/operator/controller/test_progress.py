from omni_operator.controller import kinds
from omni_operator.controller.kinds import Ref
from omni_operator.controller.progress import Action, Progress

STAGE = Ref(kinds.STAGE, "speech", "demo-talker")


def test_only_a_write_that_no_earlier_attempt_made_is_an_advance():
    progress, advances = Progress(), []

    for action, digest in [
        (Action.DRY_RUN, "a"),
        (Action.APPLY, "a"),
        (Action.APPLY, "a"),
        (Action.APPLY, "b"),
    ]:
        progress.add(action, STAGE, digest)
        advances.append(progress.end_attempt())

    assert advances == [True, True, False, True]
    assert not progress.end_attempt()
