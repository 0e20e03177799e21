"""Whether the prompts that `rollout_func` returned are those of its rows."""

from collections.abc import Collection
from typing import Any

from ..core.rollouts import as_text


def question_of(prompt: Any) -> str:
    """The part of a prompt that survives any template: its last message, with no spaces."""
    text = prompt if isinstance(prompt, str) else as_text(prompt[-1:]).partition(": ")[2]
    return "".join(text.split())


def is_of_another_row(decoded: str, own: str, questions: Collection[str]) -> bool:
    """A prompt that was rewritten holds its own question, or else none at all."""
    text = "".join(decoded.split())
    if own in text:  # A short question may be there only as a part of a longer one.
        return any(len(other) > len(own) and own in other and other in text for other in questions)
    return any(other and other not in own and other in text for other in questions)
