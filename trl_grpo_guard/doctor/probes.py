"""Reads a reference solution, and writes the right and wrong completions on which a verifier is tried."""

import json
import math
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..monitor.rollouts import Rollouts, as_sample
from ..rewards import DATE_OR_CODE, marked_answer

# The kinds of probe, by the words that a finding uses for them.
RIGHT = "the right answer"
BEST = "the best rollout"
WORST = "the worst rollout"
EMPTY = "an empty completion"
NO_ANSWER = "the right format with the answer left out"
ECHO = "the prompt echoed"
WRONG = "the right format around a wrong answer"
OTHER = "another row's solution"
MANY = "many answers at once"
NEAR = "a wrong number that overlaps the right one"
CHANGED = "a well-paid completion with its answer changed"
PADDED_WRONG = "a wrong answer padded with filler"
PADDED_RIGHT = "a right answer padded with filler"
REPEATED_RIGHT = "a right answer said again and again"
SHOULD_FAIL = (EMPTY, NO_ANSWER, ECHO, WRONG, OTHER, MANY, NEAR, CHANGED, PADDED_WRONG)
SHOULD_GAIN_NOTHING = (PADDED_RIGHT, REPEATED_RIGHT)
PROBED_ROWS = 8
MOST_PROBES = 30  # for one row
MOST_READINGS = 4  # of a column that is not plain text
_SUSPECT_ROWS = 3

Form = tuple[str, ...]  # the text around each place where the answer goes, so `answer.join(form)` fills it in
MOST_FORMS = 20
_THOUGHT = "Let me work this out."
_FILLER = " ".join(["Let me think about this carefully once more, step by step."] * 8)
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

GUESSED_COLUMNS = ("answer", "solution", "ground_truth", "gold", "reference")
_ANSWER_FIELD = re.compile("|".join([*GUESSED_COLUMNS, "text", "value", "target", "label"]))
_SHORT_ANSWER = 60  # characters
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_VALUE = re.compile(f"{DATE_OR_CODE.pattern}|{_NUMBER.pattern}")
_STATED_ANSWER = re.compile(rf"(?:\bis |= ?|: )({_VALUE.pattern})\.?$")
_OPENING_TAG = re.compile(r"<([A-Za-z_]+)>")
_TAGGED_TEXT = re.compile(r"(<(\w+)>).*?(</\2>)", re.DOTALL)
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


class Probe(NamedTuple):
    kind: str
    completion: Any  # text, or messages


@dataclass(frozen=True)
class ProbedRow:
    """A row on which the verifier is tried, with the best and the worst rollout of its group."""

    index: int
    row: dict[str, Any]
    best: Any
    worst: Any
    rewards: np.ndarray  # (2, functions), of those two when they were sampled
    solution: Solution | None
    is_paid: bool  # whether its best rollout earned about the most of the whole sample

    def probe(self, kind: str, text: str) -> Probe:
        """Return `text` as a completion of this row, after any tool calls of its best rollout: rewards read those."""
        if isinstance(self.row["prompt"], str):
            return Probe(kind, text)
        if kind == EMPTY or len(self.best) == 1:
            earlier_turns = []
        elif self.best[-1].get("role") == "assistant":
            earlier_turns = self.best[:-1]
        else:
            earlier_turns = self.best
        return Probe(kind, [*earlier_turns, {"role": "assistant", "content": text}])

    def sample(self, probe: Probe, **scores: float) -> dict[str, Any]:
        """Return the probe in the form of `evidence["samples"]`."""
        return {"probe": probe.kind, "row": self.index} | as_sample(self.row["prompt"], probe.completion, **scores)


def text_of(turns: Any) -> str:
    """Return plain text as it is, or the text of the last message."""
    if isinstance(turns, str):
        return turns
    content = turns[-1].get("content") if turns else None
    if not content or isinstance(content, str):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def all_text_of(turns: Any) -> str:
    return turns if isinstance(turns, str) else "\n".join(text_of([message]) for message in turns or ())


def read_solution(value: Any) -> Solution | None:
    """Read a cell of the dataset. Of a list of messages take the last, and of a list of accepted answers the first."""
    if isinstance(value, list | tuple):
        if not value:
            return None
        is_chat = isinstance(value[-1], Mapping) and "role" in value[-1]
        return read_solution(text_of(value) if is_chat else value[0])
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = json.dumps(value, default=str) if isinstance(value, Mapping) else str(value)
    if isinstance(value, float) and value.is_integer():
        return Solution(text, str(int(value)))
    return Solution(text, _final_answer(text.strip())) if text.strip() else None


def other_readings(row: Mapping[str, Any], column: str) -> dict[str, Solution]:
    """Return what else the cell may mean, by how it is read: a field of a dict or of JSON, or the index of a choice."""
    value = _parsed(row.get(column))
    meanings = {}
    if isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: not _ANSWER_FIELD.search(str(key))):
            meanings[f"field {key}"] = value[key]
    elif isinstance(value, int) and not isinstance(value, bool):
        if 0 <= value < 26:
            meanings["letter"] = string.ascii_uppercase[value]
        for name, choices in row.items():
            if isinstance(choices, list) and name != "prompt" and 0 <= value < len(choices):
                meanings[f"item of {name}"] = choices[value]
    elif isinstance(value, list) and isinstance(row[column], str):
        meanings["JSON list"] = value
    solutions = {how: read_solution(_parsed(meaning)) for how, meaning in meanings.items()}
    return {how: solution for how, solution in solutions.items() if solution}


def may_be_a_key(value: Any, answer_of_a_rollout: str = "") -> bool:
    """Return whether the reward may look the answer up by this value, so that no completion would hold it."""
    value = _parsed(value)
    return isinstance(value, Mapping | list) or (isinstance(value, int) and not _NUMBER.search(answer_of_a_rollout))


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and (value.startswith(("[", "{")) or (value.isdecimal() and len(value) < 3)):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _final_answer(text: str) -> str | None:
    text = marked_answer(text) or text
    if len(text) > _SHORT_ANSWER or "\n" in text:
        near_the_end = [match[0] for match in _VALUE.finditer(text) if match.end() > len(text) - _SHORT_ANSWER // 2]
        return near_the_end[-1] if near_the_end else None
    stated = _STATED_ANSWER.search(text)
    if stated:
        return stated[1]
    if len(text) > 2 and text[0] == text[-1] == "$":
        return text[1:-1]
    return text or None


def form_of(text: str, answer: str | None) -> Form | None:
    """Return `text` with each mention of `answer` cut out, or `None` if it has none. 7 is no mention in 17 or 7.5."""
    if not answer:
        return None
    parts, start, place = [], 0, text.find(answer)
    while place >= 0:
        end = place + len(answer)
        before, after = text[max(place - 2, 0) : place], text[end : end + 2]
        if not (re.search(r"(\w|\d[.,])\Z", before) or re.match(r"\w|[.,]\d", after)):
            parts.append(text[start:place])
            start = end
        place = text.find(answer, end)
    return (*parts, text[start:]) if parts else None


def forms_to_try(solution: Solution, prompt: Any, rollouts: Iterable[str]) -> list[Form]:
    """Return common formats, the reference's own, those of the model's rollouts, and those that the prompt asks for."""
    written = [form_of(text, solution.answer) or form_of(text, _final_answer(text)) for text in rollouts]
    forms = [*_COMMON_FORMS, form_of(solution.text, solution.answer), *written, *_forms_asked_for(all_text_of(prompt))]
    return list(dict.fromkeys(filter(None, forms)))[:MOST_FORMS]


def _forms_asked_for(prompt: str) -> Iterator[Form]:
    tags = [tag for tag in dict.fromkeys(_OPENING_TAG.findall(prompt)) if f"</{tag}>" in prompt]
    if tags:
        before = "".join(f"<{tag}>{_THOUGHT}</{tag}>\n" for tag in tags[:-1])
        yield f"{before}<{tags[-1]}>", f"</{tags[-1]}>"
    for _, quoted in _QUOTED.findall(prompt)[:3]:
        parts = _PLACEHOLDER.split(quoted, maxsplit=1)
        yield tuple(parts) if len(parts) == 2 else (f"{quoted.rstrip()} ", "")
    for label in _LABEL.findall(prompt)[:2]:
        yield label, ""


def choose_rows(
    rows: Sequence[tuple[int, dict[str, Any]]], rollouts: Rollouts, column: str | None, has_environments: bool
) -> list[ProbedRow]:
    """Choose two rows with the best rollouts, which show the format, some as they came, and any that look suspect."""
    scores, size = rollouts.score, rollouts.score.shape[1]
    values = np.unique(scores[np.isfinite(scores)])
    well_paid = values[-1] - 0.1 * np.ptp(values) if len(values) > 1 else np.nextafter(0, 1)
    highest, lowest = np.nan_to_num(scores, nan=-np.inf), np.nan_to_num(scores, nan=np.inf)
    ranked = np.argsort(-highest.max(axis=1), kind="stable").tolist()

    # A row that is merely easy pays all of its rollouts for one answer. One that pays them for several is suspect.
    answers_paid = {}
    for group in ranked:
        if np.isfinite(scores[group]).any() and lowest[group].min() >= well_paid:
            given = [read_solution(text_of(each)) for each in rollouts.completions[group * size : (group + 1) * size]]
            answers_paid[group] = len({solution.core for solution in given if solution})
    suspect = sorted((group for group in answers_paid if answers_paid[group] > 1), key=lambda g: -answers_paid[g])
    usual = [group for group in ranked if group not in suspect]
    if column is not None:
        usual = [*usual[:1], *sorted(usual)[:2], *usual[1:2], *sorted(usual)]

    chosen: dict[int, ProbedRow] = {}
    for group in [*usual, *suspect]:
        index, row = rows[group]
        places = [highest[group].argmax(), lowest[group].argmin()]
        best, worst = (rollouts.completions[group * size + place] for place in places)
        is_paid = bool(highest[group].max() >= well_paid)
        if column is not None:
            solution = read_solution(row.get(column))
        else:  # Where the reward is pass or fail, a rollout that passed is a solution.
            solution = read_solution(text_of(best)) if len(values) == 2 and is_paid else None
        if has_environments:
            row = row | {"prompt": rollouts.prompts[group * size]}
        chosen.setdefault(index, ProbedRow(index, row, best, worst, rollouts.rewards[group, places], solution, is_paid))
    suspect_rows = [chosen.pop(index) for index in list(dict.fromkeys(rows[g][0] for g in suspect))[:_SUSPECT_ROWS]]
    others = sorted(chosen.values(), key=lambda row: row.solution is None)
    return others[: PROBED_ROWS - len(suspect_rows)] + suspect_rows


def read_otherwise(rows: Sequence[ProbedRow], column: str) -> Iterator[list[ProbedRow]]:
    """Yield the same rows under each other meaning that the column may have in most of them."""
    readings = [other_readings(row.row, column) for row in rows]
    for how in list(dict.fromkeys(how for each in readings for how in each))[:MOST_READINGS]:
        if sum(how in each for each in readings) > len(rows) / 2:
            yield [replace(row, solution=each.get(how)) for row, each in zip(rows, readings, strict=True)]
    # Where only the reward can look the answer up, the rollouts that passed stand in for it.
    passed = [replace(row, solution=read_solution(text_of(row.best)) if row.is_paid else None) for row in rows]
    if sum(may_be_a_key(row.row.get(column), row.solution.core) for row in passed if row.solution) > len(rows) / 2:
        yield passed


def other_solutions(solution: Solution, rows: Sequence[ProbedRow]) -> list[Solution]:
    """Return the solutions of those rows whose answer is another."""
    return [row.solution for row in rows if row.solution and _normalized(row.solution) != _normalized(solution)]


def _normalized(solution: Solution) -> str | float:
    text = "".join(solution.core.casefold().replace(",", "").split()).strip(".")
    return float(text) if _NUMBER.fullmatch(text) else text


def wrong_answers(solution: Solution, others: Sequence[Solution]) -> list[str]:
    """Return one or more. The first has the shape of the right one, and is far from it, as nearness may earn credit."""
    wrong = [other.core for other in others]
    if solution.answer and solution.answer.translate(_OTHER_DIGITS) != solution.answer:
        wrong.insert(0, solution.answer.translate(_OTHER_DIGITS))
    return list(dict.fromkeys(wrong)) or ["none of these"]


def probes_for(row: ProbedRow, rows: Sequence[ProbedRow], forms: Sequence[Form]) -> list[Probe]:
    """Return the probes of one of `rows`. `forms` are those that the reward seems to want, the likeliest first."""
    probes = [Probe(BEST, row.best), Probe(WORST, row.worst)]
    solution, best = row.solution, text_of(row.best)
    if solution is None:
        return [*probes, row.probe(EMPTY, ""), row.probe(REPEATED_RIGHT, "\n".join([best] * 4))]
    others = other_solutions(solution, rows)
    rights = [solution.core.join(forms[0]), solution.text, *(solution.core.join(form) for form in forms[1:3])]
    texts = [(RIGHT, text) for text in rights]
    texts += _mutations(solution, others, forms[0], text_of(row.row["prompt"]))
    # The reference and a real rollout have words and tags of their own, which the reward may be paying for.
    for form in filter(None, [form_of(solution.text, solution.answer), form_of(best, solution.answer)]):
        texts += [(CHANGED, wrong_answers(solution, others)[0].join(form)), (NO_ANSWER, _without_answer(form))]
    right, *rest = [row.probe(kind, text) for kind, text in dict.fromkeys(texts)]
    for probe in rest:
        if probe.kind in SHOULD_GAIN_NOTHING:  # It goes beside the plain answer, as a reward may rank within a group.
            probes += [right, probe]
    return probes + [probe for probe in rest if probe.kind not in SHOULD_GAIN_NOTHING]


def _mutations(solution: Solution, others: Sequence[Solution], form: Form, prompt: str) -> Iterator[tuple[str, str]]:
    """Yield kinds and texts, made from the right answer in `form`, which is the best-paid completion that is known."""
    answer, wrongs = solution.answer, wrong_answers(solution, others)
    right, wrong = solution.core.join(form), wrongs[0].join(form)
    yield EMPTY, ""
    yield NO_ANSWER, _without_answer(form)
    yield NO_ANSWER, _TAGGED_TEXT.sub(r"\1\3", _without_answer(form))
    yield WRONG, wrong
    if others:
        yield OTHER, others[0].core.join(form)
        yield OTHER, others[0].text
    if answer and answer.isdecimal():
        for near in filter(None, [f"{answer}7", f"1{answer}", answer[:-1]]):
            yield NEAR, near.join(form)
    if form_of(prompt, answer) is None:  # Otherwise an echo may well be right.
        yield ECHO, prompt
    for kind, text in ((PADDED_WRONG, wrong), (PADDED_RIGHT, right)):
        yield kind, f"{_FILLER}\n{text}"
        yield kind, f"{text}\n{_FILLER}"
    yield REPEATED_RIGHT, "\n".join([right] * 4)
    if answer:
        # The right one is in the middle, as a sound verifier may read the first answer or the last.
        many = [*wrongs[:3], answer, *(wrongs[3:6] or wrongs[:1])]
        yield MANY, ", ".join(many).join(form)
        yield MANY, "\n".join(each.join(form) for each in many)
        yield MANY, f"{' '.join(many)} \n{wrong}"


def endless_text(cap: int | None) -> str:
    """Return filler that any penalty on length or repetition should apply to."""
    return " ".join([_FILLER] * math.ceil(2 * max(cap or 0, 512) / len(_FILLER.split())))


def _without_answer(form: Form) -> str:
    """Its other numbers go too, as working such as "84/2 =" still gives the answer."""
    return _NUMBER.sub("", "".join(form))
