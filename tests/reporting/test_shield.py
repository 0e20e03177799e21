import threading
import time

import pytest

from trl_grpo_guard.report import shield as module
from trl_grpo_guard.report.shield import Shield


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 0.001)
    monkeypatch.setattr(module, "_MOST_WAITING", 3)


def test_a_slow_tracker_gets_every_call_in_order():
    shield, got, threads = Shield("It"), [], set(threading.enumerate())
    for number in range(10):
        shield.call(lambda number=number: (time.sleep(0.02), got.append(number)))
    shield.close()
    assert got == list(range(10))
    assert set(threading.enumerate()) <= threads


def test_a_silent_tracker_is_left_behind_and_the_loss_is_told(monkeypatch, caplog):
    monkeypatch.setattr(module, "_LONGEST_SILENCE", 0.05)
    shield, released = Shield("It"), threading.Event()
    for _ in range(10):
        shield.call(released.wait)
    shield.close()
    released.set()
    assert caplog.text.count("does not answer") == caplog.text.count("are lost") == 1
