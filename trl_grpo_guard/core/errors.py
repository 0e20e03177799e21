"""The errors that the guard raises on purpose."""


class InputError(ValueError):
    """Something that the user gave cannot work. The message names it, and says what to change.

    The command shows it with no traceback, and it is never taken for a fault of the guard's own.
    """


class NonFiniteWeightsError(RuntimeError):
    """Training ended early with inf or NaN in the weights, which the rest of a script must not take for a model."""


class UnsupportedTrainerError(InputError, RuntimeError):
    """A setting needs a part of TRL's trainer that this one has replaced."""
