"""Keeps a tracker that fails or hangs from holding up the training loop."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ..monitor.text import printable, warn

logger = logging.getLogger(__name__)

PATIENCE = 5.0  # seconds
_LONGEST_SILENCE = 30.0  # seconds for one call. Until then the tracker is only slow, and nothing is given up.
_MOST_WAITING = 2000


class Shield:
    """Makes calls in order, in a thread of its own, and waits for each only while the tracker answers.

    Exceptions are swallowed, and the first is reported. Later calls are still tried, since a full disk can clear.
    """

    def __init__(self, tracker: str) -> None:
        self._tracker = tracker
        self._reported: set[str] = set()
        self._covered: dict[tuple[object, str], Any] = {}  # what each instance itself had under that name
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._latest: Future[Any] | None = None
        self._heard_at = 0.0

    @property
    def is_hung(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def call(self, action: Callable[[], Any]) -> Any:
        """It may run much later, so `action` must not read what training goes on changing."""
        if threading.current_thread() is self._worker:
            return self.absorb(action)
        if self._worker is None:
            self._calls = queue.SimpleQueue()
            self._worker = threading.Thread(target=self._work, args=[self._calls], daemon=True)
            self._worker.start()
        if not self._wait_until(lambda: self._calls.qsize() < _MOST_WAITING):
            return None
        was_hung, self._latest = self.is_hung, Future()
        if not was_hung:
            self._heard_at = time.monotonic()
        self._calls.put((action, self._latest))
        if not was_hung and wait([self._latest], PATIENCE).done:
            return self._latest.result()
        self._report("hang", f"does not answer. Training goes on, and up to {_MOST_WAITING:,} calls wait for it")
        return None

    def catch_up(self) -> bool:
        """Wait for the calls made so far, unless the tracker has fallen silent. Say whether they are done."""
        return self._wait_until(lambda: not self.is_hung)

    def absorb(self, action: Callable[[], Any]) -> Any:
        """Call it here and now."""
        try:
            return action()
        except Exception as error:
            detail = printable(f"{type(error).__name__}: {error}")
            self._report("error", f"failed ({detail}). Training goes on, and further failures will not be reported")
            return None

    def cover(self, callback: object, event: str, through: Callable[[Callable[[], Any]], Any]) -> None:
        """Make one callback's `event` go through `call` or `absorb` until `close`."""
        if (callback, event) not in self._covered:
            handler = getattr(callback, event)
            self._covered[callback, event] = vars(callback).get(event)
            setattr(callback, event, lambda *args, **kwargs: through(partial(handler, *args, **kwargs)))

    def close(self) -> None:
        while self._covered:
            (callback, event), own = self._covered.popitem()
            delattr(callback, event)
            vars(callback).update({} if own is None else {event: own})
        self._calls.put(None)
        if self._worker is not None and self.catch_up():
            self._worker.join()
        self._worker = self._latest = None

    def _wait_until(self, is_ready: Callable[[], bool]) -> bool:
        while not is_ready():
            if time.monotonic() - self._heard_at > _LONGEST_SILENCE:
                self._report("loss", f"has been silent for over {_LONGEST_SILENCE:.0f} s, and some calls are lost")
                return False
            time.sleep(0.01)
        return True

    def _work(self, calls: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
        while (call := calls.get()) is not None:
            result, self._heard_at = self.absorb(call[0]), time.monotonic()
            call[1].set_result(result)

    def _report(self, kind: str, what: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            warn(
                logger,
                "Logging to %s %s. The guard's metrics and findings are still written to the output folder.",
                self._tracker,
                what,
            )
