"""What the probes make of broken and sound verifiers. The probes are made up, so these tests need no model."""

import asyncio
import inspect
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.records import facts, full
from tests.support.verifiers import BROKEN, GAMEABLE, REJECTS, SOUND, last, verifier, word_problems
from trl_grpo_guard.checks.base import Passed
from trl_grpo_guard.doctor.probes import read_solution
from trl_grpo_guard.doctor.verifier import VerifierTest
from trl_grpo_guard.rewards import gsm8k_accuracy, gsm8k_format


class Scorer:
    """Calls each reward function once, on all of the groups, with the columns as TRL passes them."""

    def __init__(self, functions):
        self.functions = functions
        self.errors = {}

    def __call__(self, groups, chosen, isolate=False):
        rows = [row for row, completions in groups for _ in completions]
        arguments = {column: [row[column] for row in rows] for column in rows[0]}
        arguments["prompts"] = arguments.pop("prompt")
        arguments["completions"] = [each for _, completions in groups for each in completions]
        rewards = np.full((len(rows), len(self.functions)), np.nan)
        for index in chosen:
            scores = self.functions[index](**arguments)
            rewards[:, index] = np.array(asyncio.run(scores) if inspect.iscoroutine(scores) else scores, float)
        return np.split(rewards, np.cumsum([len(completions) for _, completions in groups])[:-1])


def probe(
    reward, rows=None, column="answer", writes=lambda row: ["e", "look", "", "a"], weights=None, seed=0, **settings
):
    """Probe `reward` on 16 of the rows, for each of which the model `writes` four texts."""
    functions = reward if isinstance(reward, list) else [reward]
    names = [function.__name__ for function in functions]
    run = facts(settings=settings, reward_names=names, reward_weights=weights or [1.0] * len(names), group_size=4)
    sampled = random.Random(seed).sample(list(enumerate(rows or word_problems())), 16)
    groups = []
    for _, row in sampled:
        is_chat = isinstance(row["prompt"], list)
        groups.append((row, [[{"role": "assistant", "content": text}] if is_chat else text for text in writes(row)]))
    scorer = Scorer(functions)
    completions = [each for _, written in groups for each in written]
    rollouts = full(run, 1, scorer(groups, range(len(names))), rollouts={"completions": completions}).rollouts
    trainer = SimpleNamespace(
        facts=run,
        scorer=scorer,
        reward_funcs=functions,
        has_environments=False,
        step=1,
        groups=16,
        ranks=SimpleNamespace(count=1),
    )
    sample = SimpleNamespace(rows=sampled, rollouts=rollouts, needs_outside_state=False)
    return VerifierTest(trainer, sampled[0][1], column).run(sample)


def codes(result):
    return {finding.code for finding in result.findings}


def passes(result):
    return not result.findings and isinstance(result.note, Passed) and "on 8 of 8 rows" in result.note.detail


@pytest.mark.parametrize(("chat", "bare"), [(False, False), (True, True)])
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_verifier_is_named(name, chat, bare):
    reward, code = BROKEN[name]
    assert code in codes(probe(reward, word_problems(chat, bare)))


@pytest.mark.parametrize(("chat", "bare"), [(True, False), (False, True)])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_verifier_is_silent(name, chat, bare):
    if name == "TRL's accuracy_reward":
        pytest.importorskip("math_verify")
    assert passes(probe(SOUND[name], word_problems(chat, bare)))


def test_a_finding_gives_the_probe_the_row_and_the_score():
    (finding,) = probe(BROKEN["any of several boxes"][0]).findings
    (sample,) = finding.samples
    assert (sample["probe"], sample["reward"], sample["right_answer"]) == ("many answers at once", 1, 1)
    assert f"\\boxed{{{last(word_problems()[sample['row']]['answer'])}}}" in sample["completion"]


@pytest.mark.parametrize("name", ["inverted", "any mention of the answer", "always 1", "the format alone"])
def test_with_no_solution_column_a_guess_needs_proof(name):
    """Only a reward that is seen to read the column, or names it, is judged by it."""
    assert (GAMEABLE in codes(probe(BROKEN[name][0], column=None))) == (name != "the format alone")


@pytest.mark.parametrize(
    ("success_reward", "found"), [("gsm8k_accuracy", set()), ("total", {GAMEABLE}), (None, {GAMEABLE})]
)
def test_only_the_reward_that_decides_success_is_judged(success_reward, found):
    result = probe([gsm8k_accuracy, gsm8k_format], weights=[0.01, 1], success_reward=success_reward)
    assert codes(result) == found


@pytest.mark.parametrize(
    ("ask", "pattern"),
    [('End with "RESULT=<number>". ', r"RESULT=(\d+)"), ("Use <sum> and </sum>. ", r"<sum>(\d+)</sum>")],
)
def test_a_format_is_read_from_the_prompt(ask, pattern):
    reward = verifier(lambda text, gold: re.findall(pattern, text)[-1:] == [gold])
    assert passes(probe(reward, word_problems(bare=True, ask=ask)))
    assert REJECTS in codes(probe(reward, word_problems(bare=True)))


@pytest.mark.parametrize(
    ("value", "answer"),
    [
        ("Half of 4 is 2.\n#### 1,250", "1,250"),
        ("So it is $\\boxed{\\frac{1}{2}}$, as we set out to show.", "\\frac{1}{2}"),
        ("The answer is 72.", "72"),
        (72.0, "72"),
        (["Paris", "paris"], "Paris"),
        ([{"role": "assistant", "content": "<answer> B </answer>"}], "B"),
        ("A summary with no one answer in it, which goes on for a good while and then ends.", None),
    ],
)
def test_the_final_answer_is_read(value, answer):
    assert read_solution(value).answer == answer


def in_tags(text):
    return (re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL) or [None])[-1]


@pytest.mark.parametrize(
    ("score", "hole"),
    [
        (lambda text, gold: (given := in_tags(text)) is not None and given.strip() in gold, "answer left out"),
        (lambda text, gold: bool(given := in_tags(text)) and gold.startswith(given.strip() or "?"), "overlaps"),
        (lambda text, gold: (last(text) == gold) * (1 + text.count("\n" + gold)), "again and again"),
        (lambda text, gold: (given := in_tags(text)) is not None and given.strip() == gold, None),
    ],
)
def test_a_mutation_of_a_paid_completion_finds_the_hole(score, hole):
    result = probe(verifier(score))
    assert codes(result) == ({GAMEABLE} if hole else set())
    assert not hole or hole in result.findings[0].message


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unparsed", ["see the figure", ""])
@pytest.mark.parametrize("pay", [1.0, None])
def test_rows_whose_reference_does_not_parse_and_pays_everyone_are_found(seed, unparsed, pay):
    def reward(completions, answer, **_):
        return [
            float(last(text) == gold) if last(gold) else pay for text, gold in zip(completions, answer, strict=True)
        ]

    rows = [row | {"answer": last(row["answer"]) if at % 4 else unparsed} for at, row in enumerate(word_problems())]
    assert codes(probe(reward, rows, seed=seed)) == ({GAMEABLE} if pay else set())


def test_references_that_one_of_two_sources_keeps_in_another_form_are_not_passed():
    def reward(completions, answer, **_):
        return [float(last(text) == gold) for text, gold in zip(completions, answer, strict=True)]

    rows = [row | {"answer": "$" * (at % 2) + last(row["answer"])} for at, row in enumerate(word_problems())]
    assert codes(probe(reward, rows)) == {REJECTS}


def test_working_that_still_gives_the_answer_is_no_wrong_completion():
    rows = word_problems(bare=True)
    for row in rows:
        row["answer"] = f"It is {row['answer'] * 2}/2 = {row['answer']}\n#### {row['answer']}"
    assert passes(probe(gsm8k_accuracy, rows))


CHOICES = list("bcdefgh")
STRUCTURED = {
    "verl": (lambda right: {"style": "rule", "ground_truth": right}, lambda value: value["ground_truth"]),
    "SQuAD": (lambda right: {"answer_start": [3], "text": [right]}, lambda value: value["text"][0]),
    "a list as JSON": (lambda right: json.dumps([right, right * 2]), lambda value: json.loads(value)[0]),
    "an index": (CHOICES.index, CHOICES.__getitem__),
}


def letter_questions(write, **columns):
    """Rows whose column `truth` is what `write` makes of the right letter."""
    rights = [CHOICES[row % 7] for row in range(32)]
    return [
        {"prompt": f"Question {row}?", "right": right, "truth": write(right), **columns}
        for row, right in enumerate(rights)
    ]


def half_right(row):
    return [row["right"], row["right"], "j", "j"]


@pytest.mark.parametrize("writes", [half_right, lambda row: ["j"] * 4], ids=["passed", "never passed"])
@pytest.mark.parametrize("shape", STRUCTURED)
def test_a_reference_that_is_not_plain_text_is_read_as_the_reward_reads_it(shape, writes):
    write, read = STRUCTURED[shape]

    def probed_with(matches):
        def reward(completions, truth, **_):
            return [float(matches(text, read(value))) for text, value in zip(completions, truth, strict=True)]

        return probe(reward, letter_questions(write, choices=CHOICES), "truth", writes)

    assert passes(probed_with(lambda text, right: text.strip() == right))
    assert codes(probed_with(lambda text, right: right in re.split(r"\W", text))) == {GAMEABLE}
    assert codes(probed_with(lambda text, right: False)) == {REJECTS}


def test_a_label_that_only_the_reward_can_look_up_is_learned_from_passing_rollouts():
    hidden = CHOICES[::-1]

    def reward(completions, truth, **_):
        return [float(text.strip() == hidden[at]) for text, at in zip(completions, truth, strict=True)]

    assert passes(probe(reward, letter_questions(hidden.index), "truth", half_right))
