"""Says where a step hangs. It runs in a thread on every rank, and only ever prints."""

import sys
import threading
import time
import traceback
from types import FrameType

from ..report import console

SHORTEST_HANG = 20.0  # seconds
_LONG_WAIT = 900.0  # for a first step, an evaluation or a save, whose usual time is not known
_TIMES_THE_LONGEST = 10
_THREAD = "grpo-guard-watchdog"
# By the names of functions on the stack. The first that is found tells the phase.
_PHASES = {
    "_save_checkpoint": "saving a checkpoint",
    "on_save": "saving a checkpoint",
    "evaluate": "an evaluation",
    "_finalize_training": "the end of training",
    "_calculate_rewards": "the reward functions",
    "_generate": "generation",
    "backward": "the backward pass",
    "training_step": "a forward pass",
    "log": "logging",
}
_OCCASIONAL = ("saving a checkpoint", "an evaluation", "the end of training")
_CALL_USERS_CODE = ("_calculate_rewards", "_generate")  # whose functions may have any name
_COLLECTIVES = ("torch/distributed/", "accelerate/utils/operations.py")


class Watchdog:
    def __init__(self, rank: int) -> None:
        self._rank, self._watched = rank, threading.get_ident()
        self._ended = threading.Event()
        self._step, self._since, self._longest = 0, time.monotonic(), 0.0
        self._said_after = 0.0
        self._thread: threading.Thread | None = None

    def start(self, step: int) -> None:
        """It watches for as long as the `train` that led here runs, since no callback is told of a crash."""
        self._step, self._since = step, time.monotonic()
        if training := next((frame for frame in self._frames() if frame.f_code.co_name == "train"), None):
            self._thread = threading.Thread(target=self._watch, args=[training], name=_THREAD, daemon=True)
            self._thread.start()

    def step_begins(self) -> None:
        """An evaluation or a save before the step is no part of it."""
        self._since, self._said_after = time.monotonic(), 0.0

    def step_ended(self, step: int) -> None:
        now = time.monotonic()
        # It fades, so that a slow first step does not hide a hang for good. Slowly, as only some steps may generate.
        self._longest = max(0.95 * self._longest, now - self._since)
        self._step, self._since, self._said_after = step, now, 0.0

    def stop(self) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join(1)  # It may be stuck on a stream that nobody reads.

    def _frames(self) -> list[FrameType]:
        """Of the watched thread, innermost first."""
        frame = sys._current_frames().get(self._watched)
        return [each for each, _ in traceback.walk_stack(frame)] if frame else []

    def _watch(self, training: FrameType) -> None:
        while not self._ended.wait(SHORTEST_HANG / 10) and training in (frames := self._frames()):
            self._warn_if_late(frames[: frames.index(training)])
            del frames  # A frame keeps its variables alive, and those can be a whole batch of logits.

    def _warn_if_late(self, frames: list[FrameType]) -> None:
        waited = time.monotonic() - self._since
        patience = max(_TIMES_THE_LONGEST * self._longest, SHORTEST_HANG) if self._longest else _LONG_WAIT
        if not frames or waited < max(patience, 4 * self._said_after):
            return
        names = [frame.f_code.co_name for frame in reversed(frames)]
        names = names[: next((at + 1 for at, name in enumerate(names) if name in _CALL_USERS_CODE), None)]
        phase = next((phase for name, phase in _PHASES.items() if name in names), "the update or a callback")
        if phase in _OCCASIONAL and waited < _LONG_WAIT:
            return
        self._said_after, place = waited, frames[0]
        files = [frame.f_code.co_filename.replace("\\", "/") for frame in frames[:4]]
        is_waiting = any(part in file for file in files for part in _COLLECTIVES)
        console.show(
            f"[warning] Step {self._step + 1} may be hanging: rank {self._rank} has been at it for {waited:.0f} s, "
            f"and is in {phase}{', waiting for another rank' * is_waiting}.\n"
            f"It is at {place.f_code.co_filename}, line {place.f_lineno}, in {place.f_code.co_name}."
        )
