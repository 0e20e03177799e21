"""The guard beside another subclass of `GRPOTrainer`, such as `GMPOTrainer`."""

import inspect

from trl import GRPOTrainer

from ...core.errors import InputError
from .tapped import TappedTrainer


def put_guard_first(mixed: type) -> None:
    """An override that calls no `super()` hides the classes behind it, so the guard has to wrap the other trainer."""
    foreign = [
        base for base in mixed.__bases__ if issubclass(base, GRPOTrainer) and not issubclass(base, TappedTrainer)
    ]
    if (ordered := (*(base for base in mixed.__bases__ if base not in foreign), *foreign)) != mixed.__bases__:
        mixed.__bases__ = ordered


def wrapped_classes(mixed: type) -> list[type]:
    """The classes between the guard and `GRPOTrainer`."""
    order = mixed.__mro__
    return list(order[order.index(TappedTrainer) + 1 : order.index(GRPOTrainer)])


def replaced_by(mixed: type, method: str) -> str | None:
    """The name of the wrapped class that has its own `method` in place of TRL's, and not around it."""
    for owner in wrapped_classes(mixed):
        own = inspect.unwrap(vars(owner)[method]) if method in vars(owner) else None
        if inspect.isfunction(own) and method not in own.__code__.co_names:
            return owner.__name__
    return None


def cannot_work(settings: list[str], owner: str, what: str) -> InputError:
    return InputError(
        f"{', '.join(settings)} cannot work with {owner}, which {what}. Switch that off: the guard can still watch."
    )
