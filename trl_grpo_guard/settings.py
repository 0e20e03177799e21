"""Named by the `training_args.bin` of stored checkpoints, which must keep opening."""


class _Assumed:
    """It wrapped a default that the user had not given. That is now `None`."""

    def __new__(cls, value: float) -> None:  # type: ignore[misc]
        return None
