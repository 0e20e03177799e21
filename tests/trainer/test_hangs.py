"""The stacks that Python prints when a step hangs, with a clock that the test moves."""

import faulthandler
import time
from types import SimpleNamespace

import pytest

from tests.support.tiny import early_letters, train
from trl_grpo_guard import GuardCallback
from trl_grpo_guard.trainer import hangs

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_step_gets_ten_times_the_longest_before_it_and_a_first_step_or_a_save_gets_longer(
    tmp_path, monkeypatch, by_callback
):
    def judge(trainer_state, **kwargs):
        clock.now += (1, 100, 1)[trainer_state.global_step]
        return early_letters(**kwargs)

    clock, waits = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(hangs, "time", clock)
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda seconds, file: waits.append(seconds))
    monkeypatch.setattr(faulthandler, "cancel_dump_traceback_later", lambda: waits.append("cancelled"))
    train(tmp_path, reward_funcs=judge, stock=by_callback, callbacks=[GuardCallback()] if by_callback else [])
    assert waits == [900, 900, 60, 900, 1000, 900, "cancelled"]


def test_the_stack_names_the_function_that_hangs(monkeypatch, capfd):
    def stuck_judge():
        printed = ""
        for _ in range(500):
            time.sleep(0.02)
            printed += capfd.readouterr().err
            if "stuck_judge" in printed:
                break
        return printed

    monkeypatch.setattr(hangs, "_LONG_WAIT", 0.05)
    timer = hangs.HangTimer()
    timer.step_begins()
    assert "in stuck_judge" in stuck_judge()
    timer.stop()
