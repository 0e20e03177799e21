"""`prompt_selection="predicted"` on SmolLM2-135M-Instruct, which is downloaded if a result is missing."""

from . import choice, learning

__all__ = ["choice", "learning"]
