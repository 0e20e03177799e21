"""What the model itself wrote, and its words in any script."""

import re
from typing import Any

from ..monitor.rollouts import as_text

# The alphabets from Latin to Sinhala, with their vowel signs. The scripts after them have no spaces, or pack a syllable
# into a character, so each of their characters is a word. So is each character of a run that is too long for a word.
_LETTER = "A-Za-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u0dff\u1e00-\u1fff"
_LETTERS = rf"(?<![{_LETTER}])[{_LETTER}]{{1,20}}(?:['\u2019][a-z]{{1,2}})?(?![{_LETTER}])"
WORD = re.compile(rf"{_LETTERS}|</?[A-Za-z_][\w-]{{0,30}}>|[0-9]{{1,8}}|\S|\n")

# A conversation that `as_text` has flattened, as the rollout log holds it.
_TURN = re.compile(r"(?:^|\n)(assistant|tool|user|system): ")
_CALL = re.compile(r" ([\w.-]+)\(\{(?=['}])")
_TAIL, _SHORT, _FEWEST, _REPEATED = 256, 64, 6, 0.8  # words, and a share


def words(text: str) -> list[str]:
    """Words, numbers, tags, line ends and marks, in the order of `WORD.finditer`."""
    return [word.lower() for word in WORD.findall(text)]


def is_filler(text: str) -> bool:
    """Whether a text's second half says nothing new: it is blank, or nearly all of it has been said before."""
    tail = text[-16 * _TAIL :]
    if (blank := len(tail) - len(tail.rstrip())) >= _FEWEST and blank >= len(WORD.findall(tail.rstrip())):
        return blank < len(text)
    if len(said := WORD.findall(tail)[-_TAIL:]) < _FEWEST:
        said = list(tail) if len(tail) > _FEWEST and " " not in tail.strip() else []
    runs = list(zip(*(said[skip:] for skip in range(2 if len(said) < _SHORT else 3)), strict=False))
    half = len(runs) // 2
    return bool(runs) and len(set(runs[half:]) - set(runs[:half])) <= round((1 - _REPEATED) * (len(runs) - half))


def prompt_text(prompt: Any) -> str:
    """A loop of the user's own may name its prompts in any way."""
    is_chat = isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt)
    return as_text(prompt) if is_chat else str(prompt)


def own_part(completion: Any) -> tuple[str, tuple[str, ...]]:
    """The model's turns without the replies to them, and the names of the tools that it called."""
    if isinstance(completion, str):
        if not completion.startswith("assistant: "):
            return completion, ()
        parts = _TURN.split(completion)
        turns = [text for role, text in zip(parts[1::2], parts[2::2], strict=True) if role == "assistant"]
    else:
        own = [message for message in completion if message.get("role", "assistant") == "assistant"]
        turns = [as_text([message]).partition(": ")[2] for message in own]
    return "\n".join(turns), tuple(name for turn in turns if turn.endswith("})") for name in _CALL.findall(turn))
