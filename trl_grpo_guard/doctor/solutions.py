"""Reads a reference solution, and writes right and wrong answers in the formats that a reward may want."""

import json
import re
import string
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Form = tuple[str, ...]  # the text around each place where the answer goes

_THOUGHT = "Let me work this out."
_COMMON_FORMS: tuple[Form, ...] = (
    ("", ""),
    ("#### ", ""),
    ("\\boxed{", "}"),
    ("<answer>", "</answer>"),
    ("The answer is ", "."),
    ("Answer: ", ""),
    ("Final answer: ", ""),
    ('{"answer": "', '"}'),
    (f"<think>\n{_THOUGHT}\n</think>\n\\boxed{{", "}"),
    (f"<think>\n{_THOUGHT}\n</think>\n<answer>\n", "\n</answer>"),
    (f"<think>{_THOUGHT}</think><answer>", "</answer>"),
    (f"<reasoning>\n{_THOUGHT}\n</reasoning>\n<answer>\n", "\n</answer>\n"),
)
MOST_FORMS = 20

_USUAL_COLUMNS = ("answer", "solution", "ground_truth", "gold", "reference")
_NAMES_AN_ANSWER = re.compile("|".join([*_USUAL_COLUMNS, "text", "value", "target", "label"]))
_SHORT = 60  # characters
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_MARKED = re.compile(r"####\s*(.+)|<answer>\s*(.+?)\s*</answer>")
_STATED = re.compile(rf"(?:\bis |= ?|: )({_NUMBER.pattern})\.?$")
_TAG = re.compile(r"<([A-Za-z_]+)>")
_QUOTED = re.compile(r"""(?<!\w)(["'`])([^"'`\n]{2,40})\1""")
_LABEL = re.compile(r"\b[A-Z][A-Z_ ]{2,20}[:=] ?")
_PLACEHOLDER = re.compile(r"<[\w ]+>|\[[\w ]+\]|(?<=\{)[\w ]*(?=\})|\.\.\.|\b[NX]\b")
_OTHER_DIGITS = str.maketrans("0123456789", "4567891234")


@dataclass(frozen=True)
class Solution:
    text: str
    answer: str | None  # None for free text, such as a summary

    @property
    def core(self) -> str:
        return self.answer or self.text

    def agrees_with(self, other: "Solution") -> bool:
        return _plain(self.core) == _plain(other.core)


def read_solution(value: Any) -> Solution | None:
    """Of a list of messages it takes the last, and of a list of accepted answers the first."""
    if isinstance(value, list | tuple) and value:
        is_chat = isinstance(value[-1], Mapping) and "role" in value[-1]
        return read_solution(text_of(value) if is_chat else value[0])
    if value is None or (isinstance(value, float) and value != value) or isinstance(value, list | tuple):
        return None
    text = json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)
    if isinstance(value, float) and value.is_integer():
        return Solution(text, str(int(value)))
    return Solution(text, _final_answer(text.strip())) if text.strip() else None


def other_readings(row: Mapping[str, Any], column: str) -> dict[str, Solution]:
    """What else the column may mean, by how it is read: a field of a dict or of JSON text, or the index of a choice."""
    value = _parsed(row.get(column))
    if isinstance(value, Mapping):
        by_key = {f"field {key}": item for key, item in value.items()}
        meanings = dict(sorted(by_key.items(), key=lambda item: not _NAMES_AN_ANSWER.search(item[0])))
    elif isinstance(value, int) and not isinstance(value, bool):
        lists = {name: item for name, item in row.items() if isinstance(item, list) and name != "prompt"}
        meanings = {"letter": string.ascii_uppercase[value] if 0 <= value < 26 else None}
        meanings |= {f"item of {name}": item[value] for name, item in lists.items() if 0 <= value < len(item)}
    else:
        meanings = {"list": value} if isinstance(value, list) and value is not row.get(column) else {}
    return {how: solution for how, meant in meanings.items() if (solution := read_solution(_parsed(meant)))}


def may_be_a_key(value: Any, answer_of_a_rollout: str | None) -> bool:
    """Whether the reward may look the answer up by this value, which is then no text that a completion could hold."""
    value = _parsed(value)
    return isinstance(value, Mapping | list) or (
        isinstance(value, int) and not _NUMBER.search(answer_of_a_rollout or "")
    )


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and (value.startswith(("[", "{")) or (value.isdecimal() and len(value) < 3)):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def guess_column(row: Mapping[str, Any], read: Collection[str]) -> tuple[str | None, bool]:
    """The column that may hold the answer, and whether the reward names it as one. `read` are its parameters."""
    usual = [name for name in _USUAL_COLUMNS if name in row]
    named = [name for name in usual if name in read]
    others = [name for name in row if name in read and name != "prompt" and isinstance(row[name], str | int | float)]
    return next(iter(named or others or usual), None), bool(named)


def text_of(turns: Any) -> str:
    """Plain text as it is, or that of the last message."""
    content = turns if isinstance(turns, str) else (turns[-1].get("content") if turns else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def all_text_of(turns: Any) -> str:
    return turns if isinstance(turns, str) else "\n".join(text_of([message]) for message in turns or ())


def form_of(text: str, answer: str | None) -> Form | None:
    """`text` with every mention of `answer` cut out, or `None` if there is none."""
    if not answer or answer not in text:
        return None
    parts, start, place = [], 0, text.find(answer)
    while place >= 0:
        end = place + len(answer)
        if not (
            re.search(r"(\w|\d[.,])\Z", text[max(place - 2, 0) : place]) or re.match(r"\w|[.,]\d", text[end : end + 2])
        ):
            parts.append(text[start:place])
            start = end
        place = text.find(answer, end)
    return (*parts, text[start:]) if parts else None


def without_answer(form: Form) -> str:
    """Its other numbers go too, as working such as "84/2 =" still gives the answer."""
    return _NUMBER.sub("", "".join(form))


def forms_to_try(solution: Solution, prompt: Any, rollouts: Iterable[str]) -> list[Form]:
    """Common formats, the reference's own, those of the model's rollouts, and those that the prompt asks for."""
    written = [form_of(text, solution.answer) or form_of(text, _final_answer(text)) for text in rollouts]
    forms = [*_COMMON_FORMS, form_of(solution.text, solution.answer), *written, *_asked_for(all_text_of(prompt))]
    return list(dict.fromkeys(filter(None, forms)))[:MOST_FORMS]


def wrong_answers(solution: Solution, others: Sequence[Solution]) -> list[str]:
    """Never empty. The first has the shape of the right one, and is far from it, as nearness may earn credit."""
    shifted = (solution.answer or "").translate(_OTHER_DIGITS)
    wrong = [shifted] if solution.answer and shifted != solution.answer else []
    return list(dict.fromkeys([*wrong, *(other.core for other in others)])) or ["none of these"]


def near_misses(solution: Solution) -> list[str]:
    """Whole numbers that start or end with the right one, and its own start."""
    answer = solution.answer or ""
    return list(filter(None, [f"{answer}7", f"1{answer}", answer[:-1]])) if answer.isdecimal() else []


def _final_answer(text: str) -> str | None:
    marked = _MARKED.findall(text)
    text = (marked[-1][0] or marked[-1][1]).strip() if marked else text
    if boxed := _last_boxed(text):
        return boxed
    if len(text) <= _SHORT and "\n" not in text:
        if stated := _STATED.search(text):
            return stated[1]
        return (text[1:-1] if len(text) > 2 and text[0] == text[-1] == "$" else text) or None
    numbers = [match for match in _NUMBER.finditer(text) if match.end() > len(text) - _SHORT // 2]
    return numbers[-1].group() if numbers else None


def _last_boxed(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:place].strip()
    return None


def _asked_for(prompt: str) -> list[Form]:
    forms: list[Form] = []
    if tags := [tag for tag in dict.fromkeys(_TAG.findall(prompt)) if f"</{tag}>" in prompt]:
        before = "".join(f"<{tag}>{_THOUGHT}</{tag}>\n" for tag in tags[:-1])
        forms.append((f"{before}<{tags[-1]}>", f"</{tags[-1]}>"))
    for _, quoted in _QUOTED.findall(prompt)[:3]:
        parts = _PLACEHOLDER.split(quoted, maxsplit=1)
        forms.append(tuple(parts) if len(parts) == 2 else (f"{quoted.rstrip()} ", ""))
    return forms + [(label, "") for label in _LABEL.findall(prompt)[:2]]


def _plain(answer: str) -> str | float:
    text = "".join(answer.casefold().replace(",", "").split()).strip(".")
    return float(text) if _NUMBER.fullmatch(text) else text
