"""Set-up work on several ranks. A mistake that one finds is raised on all, so none is left waiting for it."""

from collections.abc import Callable
from typing import TypeVar

from accelerate.utils import gather_object

from .errors import InputError

T = TypeVar("T")


def only_where(takes_part: bool, work: Callable[[], T]) -> T | None:
    """Do `work` on the ranks that take part, while the others wait. All ranks must call it."""
    result, failure = None, None
    try:
        result = work() if takes_part else None
    except InputError as error:
        failure = error
    messages = [message for message in gather_object([failure and str(failure)]) if message]
    if messages:
        raise failure or InputError(messages[0])
    return result
