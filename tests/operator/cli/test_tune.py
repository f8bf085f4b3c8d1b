import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_operator.cli.errors import CommandError
from omni_operator.cli.tune.command import read_prompts, targets_for
from omni_operator.cli.tune.search import Figures, Level, best_level, bottleneck, next_streams, percentiles

TARGETS = Figures(first_audio_seconds=0.5)


def level(streams, *, passes, **loads):
    return Level(
        streams=streams, requests=50, figures=Figures(first_audio_seconds=0.1 if passes else 1), loads=loads
    )


@given(held=st.integers(0, 600), most=st.integers(1, 512))
def test_the_search_ends_soon_and_within_a_twentieth_of_the_truth(held, most):
    levels = []
    while streams := next_streams(levels, TARGETS, most=most):
        levels.append(level(streams, passes=streams <= held))
        assert len(levels) <= 15
    found = best.streams if (best := best_level(levels, TARGETS)) else 0
    assert 0.95 * min(held, most) <= found <= min(held, most)


def test_the_bottleneck_is_where_the_further_streams_wait_and_not_the_busiest_stage():
    levels = [level(8, passes=True, talker=7, vocoder=1), level(12, passes=False, talker=7.5, vocoder=4.5)]
    assert bottleneck(levels, TARGETS) == "vocoder"
    assert bottleneck(levels[:1], TARGETS) is None


def test_one_slow_answer_in_twenty_passes_and_two_do_not():
    quick, slow = Figures(first_audio_seconds=0.1), Figures(first_audio_seconds=9)
    assert percentiles([quick] * 19 + [slow]) == quick
    assert percentiles([quick] * 18 + [slow] * 2) == slow


def test_answers_with_no_audio_need_a_latency():
    picture = Figures(latency_seconds=3)
    with pytest.raises(CommandError, match="--latency"):
        targets_for(Figures(), picture)
    assert targets_for(Figures(latency_seconds=9), picture) == Figures(latency_seconds=9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "prompts").write_bytes("Grüße.\r\n\r\nBye.".encode(encoding))
    assert read_prompts(tmp_path / "prompts") == ["Grüße.", "Bye."]
