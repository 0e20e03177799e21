"""Shows where a step hangs, on each rank. It only ever prints."""

import faulthandler
import time
from contextlib import suppress

SHORTEST_HANG = 60.0  # seconds
_LONG_WAIT = 900.0  # for a first step, an evaluation or a save, whose usual time is not known
_TIMES_THE_LONGEST = 10


class HangTimer:
    """Has Python print the stack of every thread when a step takes far longer than those before it."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._longest = 0.0
        self._has_been_set = False

    def step_begins(self) -> None:
        self._began, self._has_been_set = time.monotonic(), True
        _print_stacks_after(max(_TIMES_THE_LONGEST * self._longest, SHORTEST_HANG) if self._longest else _LONG_WAIT)

    def step_ended(self) -> None:
        # It fades, so that a slow first step does not hide a hang for good. Slowly, as only some steps may generate.
        self._longest = max(0.95 * self._longest, time.monotonic() - self._began)
        _print_stacks_after(_LONG_WAIT)

    def stop(self) -> None:
        if self._has_been_set:  # A process has one such timer, and otherwise it is the user's.
            faulthandler.cancel_dump_traceback_later()
        self._longest, self._has_been_set = 0.0, False


def _print_stacks_after(seconds: float) -> None:
    with suppress(RuntimeError):  # No thread can be started.
        faulthandler.dump_traceback_later(seconds, file=2)  # `sys.stderr` may be no real file, as in a notebook.
