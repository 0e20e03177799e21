"""Keeps a failure in a tracker from reaching the training loop, whoever made the call."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ..core.text import printable

logger = logging.getLogger(__name__)


class Shield:
    """Swallows exceptions, and reports the first. Later calls are still tried, since a full disk can clear."""

    def __init__(self, tracker: str) -> None:
        self._tracker = tracker
        self._reported = False
        self._covered: dict[tuple[int, str], tuple[object, Callable[..., Any], Callable[..., Any]]] = {}

    @contextmanager
    def absorbing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._reported:
                self._reported = True
                logger.warning(
                    "Logging to %s failed (%s). Training goes on, and further failures will not be reported. "
                    "The guard's metrics and findings are still written to the output folder.",
                    self._tracker,
                    printable(f"{type(error).__name__}: {error}"),
                )

    def cover(self, owner: object, name: str) -> None:
        """Make `owner.name(...)` absorb its exceptions until `uncover`. Covering it again changes nothing."""
        original = getattr(owner, name)
        if (covered := self._covered.get((id(owner), name))) and covered[2] is original:
            return

        @wraps(original)
        def shielded(*args: Any, **kwargs: Any) -> Any:
            with self.absorbing():
                return original(*args, **kwargs)

        setattr(owner, name, shielded)
        self._covered[id(owner), name] = (owner, original, shielded)

    def uncover(self) -> None:
        for (_, name), (owner, original, shielded) in self._covered.items():
            # `wandb.init` and `wandb.finish` rebind `wandb.log`, and theirs is then the right one.
            if getattr(owner, name) is shielded:
                setattr(owner, name, original)
        self._covered.clear()
