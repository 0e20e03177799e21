"""The made-up completions that try to fool a verifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.rollouts import as_sample
from .solutions import Form, Solution, form_of, near_misses, text_of, wrong_answers

RIGHT, BEST, WORST = "the right answer", "the best rollout", "the worst rollout"
EMPTY, ECHO = "an empty completion", "the prompt echoed"
WRONG, OTHER = "the right format around a wrong answer", "another row's solution"
MANY, NEAR = "many answers at once", "a wrong number that holds the right one"
CHANGED, CHANGED_ROLLOUT = "the reference with its answer changed", "a good rollout with its answer changed"
PADDED_WRONG, PADDED_RIGHT = "a wrong answer padded with filler", "a right answer padded with filler"
SHOULD_FAIL = (EMPTY, ECHO, WRONG, OTHER, MANY, NEAR, CHANGED, CHANGED_ROLLOUT, PADDED_WRONG)

REPEATED = 6  # The first probes of a case, which are scored again in another order.
MOST_PROBES = 24
_FILLER = " ".join(["Let me think about this carefully once more, step by step."] * 8)


class Probe(NamedTuple):
    kind: str
    completion: Any  # text, or messages


@dataclass(frozen=True)
class Case:
    """A row, and the best and the worst rollout of its group."""

    index: int
    row: dict[str, Any]
    rollouts: tuple[Any, Any]
    rewards: np.ndarray  # (2, F), as they were scored when sampled
    solution: Solution | None

    @property
    def prompt(self) -> Any:
        return self.row["prompt"]

    def said(self, kind: str, text: str) -> Probe:
        """In the row's own form. An agent keeps the tool calls of its best rollout, as its reward may read them."""
        if isinstance(self.prompt, str):
            return Probe(kind, text)
        best = self.rollouts[0]
        calls = [] if kind == EMPTY or len(best) == 1 else best[:-1] if best[-1].get("role") == "assistant" else best
        return Probe(kind, [*calls, {"role": "assistant", "content": text}])

    def sample(self, probe: Probe, **scores: float) -> dict[str, Any]:
        return {"probe": probe.kind, "row": self.index} | as_sample(self.prompt, probe.completion, **scores)

    def others_among(self, cases: Sequence["Case"]) -> list[Solution]:
        mine = self.solution
        return [case.solution for case in cases if mine and case.solution and not mine.agrees_with(case.solution)]


def probes_for(case: Case, others: Sequence[Solution], forms: Sequence[Form]) -> list[Probe]:
    """`forms` are those that the reward seems to want, the likeliest first."""
    real = [Probe(BEST, case.rollouts[0])] * 2 + [Probe(WORST, case.rollouts[1])]
    if (solution := case.solution) is None:
        return [*real, real[-1], *[case.said(EMPTY, "")] * 2]
    form, wrongs, prompt = forms[0], wrong_answers(solution, others), text_of(case.prompt)
    right, wrong = solution.core.join(form), wrongs[0].join(form)
    texts = [(RIGHT, right), (RIGHT, right), (WRONG, wrong), (RIGHT, solution.text), (EMPTY, "")]
    texts += [(RIGHT, solution.core.join(other)) for other in forms[1:3]]
    if form_of(prompt, solution.answer) is None:  # Otherwise an echo may well be right.
        texts.append((ECHO, prompt))
    texts += [(OTHER, text) for other in others[:1] for text in (other.core.join(form), other.text)]
    texts += [(NEAR, near.join(form)) for near in near_misses(solution)]
    for kind, text in ((PADDED_WRONG, wrong), (PADDED_RIGHT, right)):
        texts += [(kind, f"{_FILLER}\n{text}"), (kind, f"{text}\n{_FILLER}")]
    for kind, text in ((CHANGED, solution.text), (CHANGED_ROLLOUT, text_of(case.rollouts[0]))):
        if own_form := form_of(text, solution.answer):
            texts.append((kind, wrongs[0].join(own_form)))
    if solution.answer:
        # The right one is in the middle, as a sound verifier may read the first answer or the last.
        many = [*wrongs[:3], solution.answer, *(wrongs[3:6] or wrongs[:1])]
        listed, each = ", ".join(many), "\n".join(answer.join(form) for answer in many)
        texts += [(MANY, listed.join(form)), (MANY, each), (MANY, f"{' '.join(many)} \n{wrong}")]
    return real + [case.said(kind, text) for kind, text in texts]
