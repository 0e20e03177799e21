"""Says where a step hangs. It runs in a thread on every rank, and only ever prints."""

import sys
import threading
import time
import traceback

from ..reporting import console

SHORTEST_HANG = 20.0  # seconds
_LONG_WAIT = 900.0  # for a first step, an evaluation or a save, whose usual time is not known
_TIMES_THE_LONGEST = 10
# By the names of functions on the stack. The first that is found tells the phase.
_PHASES = {
    "_save_checkpoint": "saving a checkpoint",
    "evaluate": "an evaluation",
    "_calculate_rewards": "the reward functions",
    "_generate": "generation",
    "backward": "the backward pass",
    "training_step": "a forward pass",
    "log": "logging",
}
_OCCASIONAL = ("saving a checkpoint", "an evaluation")
_COLLECTIVES = ("torch/distributed/", "accelerate/utils/operations.py")


class Watchdog:
    def __init__(self, rank: int) -> None:
        self._rank, self._watched = rank, threading.get_ident()
        self._ended = threading.Event()
        self._step, self._since, self._longest = 0, time.monotonic(), 0.0
        self._said_after = 0.0

    def start(self, step: int) -> None:
        self._step, self._since = step, time.monotonic()
        threading.Thread(target=self._watch, name="grpo-guard-watchdog", daemon=True).start()

    def step_ended(self, step: int) -> None:
        now = time.monotonic()
        # It fades, so that a slow first step does not hide a hang for good.
        self._longest = max(0.8 * self._longest, now - self._since)
        self._step, self._since, self._said_after = step, now, 0.0

    def stop(self) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(SHORTEST_HANG / 10):
            waited = time.monotonic() - self._since
            patience = max(_TIMES_THE_LONGEST * self._longest, SHORTEST_HANG) if self._longest else _LONG_WAIT
            if (
                waited < max(patience, 4 * self._said_after)
                or (frame := sys._current_frames().get(self._watched)) is None
            ):
                continue
            stack = traceback.extract_stack(frame)
            names = {entry.name for entry in stack}
            phase = next((phase for name, phase in _PHASES.items() if name in names), "the update or a callback")
            if phase in _OCCASIONAL and waited < _LONG_WAIT:
                continue
            self._said_after, place = waited, stack[-1]
            is_waiting = any(part in entry.filename.replace("\\", "/") for entry in stack[-4:] for part in _COLLECTIVES)
            console.show(
                f"[warning] Step {self._step + 1} may be hanging: rank {self._rank} has been at it for {waited:.0f} s, "
                f"and is in {phase}{', waiting for another rank' * is_waiting}.\n"
                f"It is at {place.filename}, line {place.lineno}, in {place.name}."
            )
