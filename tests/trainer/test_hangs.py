"""The watchdog, on a clock that the test moves."""

import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from transformers import TrainerCallback

from tests.support.tiny import early_letters, make_trainer, prompts, train
from trl_grpo_guard import GuardCallback
from trl_grpo_guard.trainer import watchdog


def watchdogs():
    return [thread for thread in threading.enumerate() if thread.name == "grpo-guard-watchdog"]


class Clock:
    def __init__(self):
        self.now, self.said, self._looks = 0.0, [], threading.Semaphore(0)

    def monotonic(self):
        if threading.current_thread() in watchdogs():
            self._looks.release()
        return self.now

    def spend(self, seconds):
        """Returns once the watchdog has had a whole look at the new time."""
        self.now += seconds
        self._looks = threading.Semaphore(0)
        assert all(self._looks.acquire(timeout=20) for _ in range(3))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(watchdog, "time", clock)
    monkeypatch.setattr(watchdog, "SHORTEST_HANG", 0.05)
    monkeypatch.setattr(watchdog, "console", SimpleNamespace(show=clock.said.append))
    return clock


@pytest.fixture(params=["trainer", "callback"])
def guard(request):
    return {"stock": True, "callbacks": [GuardCallback()]} if request.param == "callback" else {"callbacks": []}


def test_a_hang_is_named_once_with_its_phase_and_rank(tmp_path, clock, guard):
    def evaluate(trainer_state, **kwargs):  # named like the trainer's method
        clock.spend(100 if trainer_state.global_step == 1 else 1)
        return early_letters(**kwargs)

    train(tmp_path, reward_funcs=evaluate, **guard)
    [message] = clock.said
    assert "Step 2 may be hanging: rank 0 has been at it for 100 s, and is in the reward functions." in message
    assert watchdogs() == []


def test_a_long_first_step_evaluation_or_save_is_no_hang(tmp_path, clock, guard):
    class Uploads(TrainerCallback):
        def on_save(self, *args, **kwargs):
            clock.spend(100)

    def judge(**kwargs):
        clock.spend(1 if trainer.model.training else 100)
        return early_letters(**kwargs)

    guard["callbacks"].append(Uploads())
    options = {"eval_dataset": prompts(2), "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    trainer = make_trainer(tmp_path, reward_funcs=judge, save_steps=2, **options | guard)
    trainer.train()
    assert clock.said == []


def test_a_step_that_generates_for_many_is_no_hang(tmp_path, clock):
    def judge(**kwargs):
        clock.spend(100)
        return early_letters(**kwargs)

    train(tmp_path, reward_funcs=judge, num_iterations=16, max_steps=17)
    assert clock.said == []


def test_it_ends_with_a_crash_that_no_callback_hears_of(tmp_path, clock):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, stock=True, callbacks=[GuardCallback()], reward_funcs=lambda **_: 1 / 0)
    clock.now += 10_000
    for thread in watchdogs():
        thread.join(20)
    assert watchdogs() == [] and clock.said == []


def test_it_does_not_keep_alive_what_it_saw_on_the_stack(tmp_path, clock, monkeypatch):
    class Logits:
        pass

    class Looks(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            logits, self.freed = Logits(), threading.Event()
            weakref.finalize(logits, self.freed.set)
            clock.spend(0)
            monkeypatch.setattr(watchdog, "SHORTEST_HANG", 1e4)  # It now sleeps until training ends.
            time.sleep(0.1)

        def on_step_end(self, *args, **kwargs):
            self.was_freed = self.freed.wait(5)

    train(tmp_path, max_steps=1, callbacks=[looks := Looks()])
    assert looks.was_freed
