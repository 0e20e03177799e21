"""Easier forms of a row. A stage is a dict of column overrides; the row itself is the last stage."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..monitor.errors import InputError
from ..monitor.text import quoted
from ..rewards import DATE_OR_CODE, NUMBER, final_number, numbers_in_text
from ..settings import did_you_mean

Row = dict[str, Any]
StageFunc = Callable[[Row], Sequence[Mapping[str, Any]] | None]

_CHAT_TEMPLATE = "\n\nThe solution starts like this: {hint}"
# A sentence does not end at an initial, a title or the number of a list's item.
_SENTENCE_END = r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!^\d\.)(?= +[A-Z])"
_STEP_END = re.compile(rf"(?<=\S)(?=[^\S\n]*\n)|{_SENTENCE_END}", re.M)
_WORD_END = re.compile(r"(?<=\S)(?=\s)")
_MARKED_ANSWER = re.compile(r"(?:####|\\boxed\{|<answer>|\banswer(?: is\b:?|:))[\s*$]*([^\n<]*)", re.I)


def hint_stages(column: str, fractions: Sequence[float] = (0.75, 0.5, 0.25), template: str | None = None) -> StageFunc:
    """Build a `stage_func` that puts a shrinking prefix of a reference solution into the prompt.

    Args:
        column: The column with the solution. A row where it is empty has no stages.
        fractions: The share of the solution's steps that each stage shows. A step is a line or a sentence; failing that
            a word, or a character. A hint always ends before the step in which the final answer first appears.
        template: What is appended to the prompt, or to its last user message, with `{hint}` for the prefix. By
            default a plain prompt gets the bare prefix, for the model to continue.
    """
    if not fractions or not all(0 < fraction < 1 for fraction in fractions):
        raise InputError(f"hint_stages needs fractions between 0 and 1, both excluded, not {fractions!r}.")
    if template is not None and "{hint}" not in template:
        raise InputError(f"The template of hint_stages must contain {{hint}}, but is {template!r}.")

    def stages(row: Row) -> list[Row]:
        if column not in row:
            raise InputError(f"Hints need the column {column!r}, which is missing.{did_you_mean(column, list(row))}")
        hints = hints_from("" if row[column] is None else str(row[column]), fractions)
        return [{"prompt": _with_hint(row.get("prompt"), hint, template)} for hint in hints]

    return stages


def _with_hint(prompt: Any, hint: str, template: str | None) -> Any:
    """Return the prompt with the hint at its end, or at the end of its last user message."""
    if isinstance(prompt, str):
        return prompt + (template or "{hint}").replace("{hint}", hint)
    text = (template or _CHAT_TEMPLATE).replace("{hint}", hint)
    messages = list(prompt or [{"role": "user", "content": ""}])  # An environment's row may have no prompt.
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    content = messages[last]["content"]
    addition: Any = [{"type": "text", "text": text}] if isinstance(content, list) else text
    messages[last] = {**messages[last], "content": content + addition}
    return messages


@dataclass(frozen=True)
class Curriculum:
    """Where the stages and hints of a row come from."""

    stage_func: StageFunc | None = None
    hint_func: StageFunc | None = None

    def stages(self, row: Row, position: int) -> list[Row]:
        """Return the row at each stage, easiest first, ending with the row itself."""
        if self.stage_func is not None:
            source = "stage_func"
            overrides = self.stage_func(dict(row))
        else:
            source = "The stages column"
            overrides = _stages_column(row, position)
        if overrides is None:
            return [row]
        if not isinstance(overrides, list | tuple) or not all(isinstance(stage, Mapping) for stage in overrides):
            raise InputError(
                f"{source} must give a list of dicts of column overrides, but gave {quoted(overrides, 200)} for row "
                f"{position}."
            )
        return [{**row, **stage} for stage in overrides] + [row]

    def hints(self, row: Row) -> list[Row]:
        """Return the row with each of its hints, the longest first."""
        if self.hint_func is None:
            return []
        return [{**row, **hint} for hint in self.hint_func(row) or []]


def describe_stage(row: Row, stages: Sequence[Row], stage: int, is_hinted: bool) -> str:
    """Say which of `stages` the row is, and how it differs from the real task, as in "stage 1 of 3: digits=2"."""
    changes = [
        "another prompt" if column == "prompt" else f"{column}={value!r:.80}"
        for column, value in row.items()
        if value is not stages[-1].get(column)
    ]
    place = f"stage {min(stage + 1, len(stages))} of {len(stages)}" if len(stages) > 1 else "the whole task"
    if is_hinted:
        place += ", with a hint"
    return f"{place}: {', '.join(changes) or 'no change'}"


def _stages_column(row: Row, position: int) -> Any:
    stages = row.get("stages")
    if isinstance(stages, str):  # as a CSV file holds it
        try:
            stages = json.loads(stages or "[]")
        except ValueError as error:
            raise InputError(f"The stages column of row {position} is not JSON: {error}.") from None
    if isinstance(stages, list) and all(isinstance(stage, Mapping) for stage in stages):
        # Arrow gives every stage the keys of all the others, filled with None.
        return [{key: value for key, value in stage.items() if value is not None} for stage in stages]
    return stages


def hints_from(solution: str, fractions: Sequence[float]) -> list[str]:
    """Return starts of the solution that stop short of its answer, the longest first."""
    solution = solution.rstrip()
    steps = _split_into_steps(solution)
    gives_it_away = _answer_test(solution)
    safe = 0
    while safe < len(steps) and not gives_it_away("".join(steps[: safe + 1])):
        safe += 1
    counts = {min(int(len(steps) * fraction), safe) for fraction in fractions} - {0}
    return ["".join(steps[:count]) for count in sorted(counts, reverse=True)]


def _split_into_steps(solution: str) -> list[str]:
    """A step is a line or a sentence; failing that a word, or a character."""
    for boundary in (_STEP_END, _WORD_END):
        steps = boundary.split(solution)
        if len(steps) > 1:
            return steps
    return list(solution)


def _answer_test(solution: str) -> Callable[[str], bool]:
    """Return a function that tells whether a start of the solution gives its answer away."""
    if not re.search(r"[^\s,;]", NUMBER.sub("", solution)):  # Bare numbers are all answer, and none is the final one.
        return lambda hint: False
    marks = list(_MARKED_ANSWER.finditer(solution))
    answer = marks[-1][1].rstrip(" .$*") if marks else ""
    if answer.count("}") > answer.count("{"):  # the end of a box
        answer = answer[:-1]
    number = final_number(solution) if not marks or NUMBER.search(answer) else None
    rest = answer if marks else solution
    dates = list(DATE_OR_CODE.finditer(rest))
    if dates and not NUMBER.search(rest[dates[-1].end() :]):
        answer, number = dates[-1][0], None
    answer_in_words = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)", re.I)

    def gives_it_away(hint: str) -> bool:
        if marks and len(hint) > marks[-1].start():
            return True
        if number is not None:
            return abs(number) in map(abs, numbers_in_text(hint))
        return bool(answer and answer_in_words.search(hint))

    return gives_it_away
