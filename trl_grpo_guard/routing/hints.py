"""Hints: the first steps of a reference solution, short of its answer."""

import re
from collections.abc import Callable, Sequence

from ..stats.final_numbers import NUMBER, final_number, numbers_in_text

# A sentence does not end at an initial, a title or the number of a list's item.
_SENTENCE_END = r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!^\d\.)(?= +[A-Z])"
_STEP_END = re.compile(rf"(?<=\S)(?=[^\S\n]*\n)|{_SENTENCE_END}", re.M)
_WORD_END = re.compile(r"(?<=\S)(?=\s)")
_MARKED_ANSWER = re.compile(r"(?:####|\\boxed\{|<answer>|\banswer(?: is\b:?|:))[\s*$]*([^\n<]*)", re.I)


def hints_from(solution: str, fractions: Sequence[float]) -> list[str]:
    """Starts of the solution, longest first. A step is a line or a sentence; failing that a word, or a character."""
    solution = solution.rstrip()
    steps = next((parts for end in (_STEP_END, _WORD_END) if len(parts := end.split(solution)) > 1), list(solution))
    gives_it_away = _answer_test(solution)
    safe = next((count for count in range(len(steps)) if gives_it_away("".join(steps[: count + 1]))), len(steps))
    counts = {min(int(len(steps) * fraction), safe) for fraction in fractions} - {0}
    return ["".join(steps[:count]) for count in sorted(counts, reverse=True)]


def _answer_test(solution: str) -> Callable[[str], bool]:
    if not re.search(r"[^\s,;]", NUMBER.sub("", solution)):  # Bare numbers are all answer, and none is the final one.
        return lambda hint: False
    marks = list(_MARKED_ANSWER.finditer(solution))
    answer = marks[-1][1].rstrip(" .$*") if marks else ""
    answer = answer[:-1] if answer.count("}") > answer.count("{") else answer
    number = final_number(solution) if not marks or NUMBER.search(answer) else None
    words = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)", re.I) if answer and number is None else None
    return lambda hint: bool(
        (marks and len(hint) > marks[-1].start())
        or (words and words.search(hint))
        or (number is not None and abs(number) in map(abs, numbers_in_text(hint)))
    )
