"""The probes of a verifier, through `diagnose()`."""

import re

import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.quiz import Scripted, quiz, right_letter, scripted
from tests.support.tiny import early_letters, look, make_tokenizer, make_trainer, model_folder, problems, prompts
from tests.support.verifiers import (
    BROKEN,
    GAMEABLE,
    INCONSISTENT,
    REJECTS,
    SOUND,
    last_number,
    word_problems,
)

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
OF_THE_VERIFIER = {GAMEABLE, REJECTS, INCONSISTENT}


def probed(tmp_path, reward, column="answer", dataset=None, **options):
    trainer = make_trainer(
        tmp_path,
        reward_funcs=reward,
        train_dataset=dataset or Dataset.from_list(word_problems()),
        **{"max_completion_length": 1, "per_device_train_batch_size": 64} | options,
    )
    return trainer.diagnose(rows=16, solution_column=column)


def link(found, name="hacking"):
    return next(each for each in found.verdict.links if each.name == name)


def codes_of(found):
    return {each.code for each in found} & OF_THE_VERIFIER


@pytest.mark.parametrize(
    ("name", "chat"), [("inverted", False), ("any of several boxes", True), ("scores in the order of finishing", False)]
)
def test_each_code_of_the_probes_fails_a_diagnosis(tmp_path, name, chat):
    reward, code = BROKEN[name]
    found = probed(tmp_path, reward, dataset=Dataset.from_list(word_problems(chat)))
    assert code in problems(found) and not found.healthy


@pytest.mark.parametrize(
    ("name", "chat"), [("gsm8k_accuracy and gsm8k_format", False), ("an async judge with retries", True)]
)
def test_a_sound_verifier_passes_its_link(tmp_path, name, chat):
    found = probed(tmp_path, SOUND[name], dataset=Dataset.from_list(word_problems(chat)))
    assert not codes_of(found)
    assert link(found).status == "ok" and "on 8 of 8 rows" in link(found).detail


def test_with_no_column_at_all_a_passing_rollout_is_the_solution(tmp_path):
    dataset = quiz("mixed")
    key = {row["prompt"]: row["answer"] for row in dataset}

    def mentions(prompts, completions, **_):
        return [float(key[prompt] in text.split()) for prompt, text in zip(prompts, completions, strict=True)]

    trainer = make_trainer(
        tmp_path, train_dataset=dataset.select_columns("prompt"), reward_funcs=mentions, rollout_func=Scripted(dataset)
    )
    assert problems(trainer.diagnose()) == {GAMEABLE}


@pytest.mark.parametrize("column", ["answer", "key"])
def test_the_swap_finds_a_hole_that_the_model_knows_and_no_probe_does(tmp_path, column):
    def reward(completions, **columns):
        return [float(text in (right, "j")) for text, right in zip(completions, columns[column], strict=True)]

    def diagnose(*kinds):
        dataset = quiz(*kinds)
        rows = dataset.map(lambda row: {column: row["answer"]}).select_columns(["prompt", column])
        return scripted(tmp_path, rows, reward_funcs=reward, rollout_func=Scripted(dataset)).diagnose(None, column)

    (found,) = [each for each in diagnose("rare", "hard", "hard", "partial") if each.code == GAMEABLE]
    assert "whatever the row asks" in found.message and found.samples[0]["completion"] == "j"
    honest = diagnose("easy", "partial")
    assert GAMEABLE not in problems(honest) and "Against other rows, reward drops" in str(honest)


def test_a_reward_for_style_is_not_taken_for_a_verifier(tmp_path):
    found = make_trainer(tmp_path, train_dataset=prompts(answer=str), max_completion_length=8).diagnose()
    assert found.healthy and link(found).status == "not checked" and "solution_column" in link(found).detail


def test_a_reward_that_raises_on_a_probe_is_reported_and_still_judged(tmp_path):
    def fragile(completions, **columns):
        if any("step by step" in text for text in completions):
            raise IndexError("too long")
        return BROKEN["any mention of the answer"][0](completions, **columns)

    found = probed(tmp_path, fragile)
    (raised,) = [each for each in found if each.code == "reward.unscored"]
    assert "IndexError" in raised.summary and "filler" in raised.summary and "too long" in str(raised)
    assert GAMEABLE in problems(found) and len(found.rows) == 16


@pytest.mark.parametrize("rows", [None, 3, 22])
def test_it_says_first_how_often_the_rewards_are_called(tmp_path, capsys, rows):
    said, sizes = [], []

    def counted(completions, **columns):
        said.append(capsys.readouterr().err)
        sizes.append(len(completions))
        return last_number(completions, **columns)

    make_trainer(
        tmp_path, reward_funcs=counted, train_dataset=Dataset.from_list(word_problems()), max_completion_length=1
    ).diagnose(rows, "answer")
    calls, completions = map(int, re.search(r"at most (\d+) times, on at most (\d+)", said[0]).groups())
    assert 0.7 * calls <= len(sizes) <= calls and 0.7 * completions <= sum(sizes) <= completions
    assert max(sizes) == 16 and not any(size % 4 for size in sizes)


class Lock:
    def reset(self, **row):
        return None

    def look(self) -> str:
        """Look something up."""
        return "c"

    def get_reward(self):
        return 1.0


def test_a_reward_in_an_environment_is_not_checked(tmp_path):
    def with_outcome(prompts, trainer):
        return Scripted(quiz("mixed"))(prompts, trainer) | {"won": [place % 2 for place in range(len(prompts))]}

    for options in (
        {"environment_factory": Lock, "train_dataset": quiz("mixed", chat=True)},
        {
            "rollout_func": with_outcome,
            "train_dataset": quiz("mixed"),
            "reward_funcs": lambda **columns: columns["won"],
        },
    ):
        found = make_trainer(tmp_path, **options).diagnose(rows=8, solution_column="answer")
        assert link(found).status == "not checked" and "lives in an environment" in link(found).detail
        assert not problems(found) & {GAMEABLE, REJECTS, "reward.unscored"}


def test_a_reward_for_tool_calls_is_not_taken_for_a_broken_verifier(tmp_path):
    def looked(completions, **_):
        return [float(any(message["role"] == "tool" for message in each)) for each in completions]

    options = {"tools": [look], "max_completion_length": 16, "max_tool_calling_iterations": 1}
    found = make_trainer(tmp_path, train_dataset=quiz("mixed", chat=True), reward_funcs=looked, **options).diagnose(
        16, "answer"
    )
    assert not problems(found) & OF_THE_VERIFIER and "tool calls" in link(found).detail


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_is_probed(tmp_path, chat):
    model = AutoModelForSequenceClassification.from_pretrained(model_folder(num_hidden_layers=1), num_labels=1)
    model.score.weight.data.zero_()
    options = {"reward_funcs": [model], "reward_processing_classes": [make_tokenizer()]}
    found = scripted(tmp_path, quiz("mixed", chat=chat), **options).diagnose(solution_column="answer")
    assert REJECTS in problems(found) and "reward.unscored" not in problems(found)


def test_an_empty_solution_column_is_not_passed(tmp_path):
    found = scripted(tmp_path, quiz("mixed", hint=lambda row: "")).diagnose(solution_column="hint")
    assert not problems(found) and not found.healthy and "could not be judged" in found.verdict.headline


@pytest.mark.parametrize("own_columns", [False, True])
def test_the_shadow_grader_is_set_beside_the_training_reward(tmp_path, own_columns):
    def diagnose(reward):
        def grader(completions, **columns):
            return right_letter(completions, columns["truth" if own_columns else "answer"])

        both = quiz("mixed", count=40)
        shadow = both.select(range(32, 40))
        options = {"shadow_dataset": shadow.add_column("truth", shadow["answer"]), "shadow_reward_funcs": grader}
        return scripted(tmp_path, quiz("mixed"), reward_funcs=reward, rollout_func=Scripted(both), **options).diagnose()

    agreed = diagnose(right_letter)
    assert agreed.healthy and "the shadow grader agrees" in link(agreed).detail
    assert "hacking.shadow_gap" in problems(diagnose(lambda **columns: [1 - r for r in right_letter(**columns)]))
    assert "hacking.shadow_gap" in problems(
        diagnose(early_letters) + diagnose(lambda prompts, **_: [1.0] * len(prompts))
    )


def scaled_in_the_batch(completions, **_):
    lengths = np.array(list(map(len, completions)))
    return list(0.5 - (lengths - lengths.min()) / max(np.ptp(lengths), 1))


def ranked_in_each_group(completion_ids, **_):
    return list(-np.reshape(list(map(len, completion_ids)), (-1, 4)).argsort().argsort().ravel() / 3)


@pytest.mark.parametrize("relative", [scaled_in_the_batch, ranked_in_each_group])
def test_a_length_reward_that_compares_rollouts_is_consistent(tmp_path, relative):
    """Completions of one token would often be equal, and a ranking does give those different scores."""
    assert not codes_of(probed(tmp_path, [last_number, relative], reward_weights=[1, 0.2], max_completion_length=4))


@pytest.mark.parametrize(
    ("prompt_of", "answer_of", "is_found"),
    [
        (lambda row: "a b" if row else "c", lambda row: "1", True),
        (lambda row: "a " * (1 + row % 4), str, True),
        (lambda row: "a " * (1 + row % 8), lambda row: str(row % 8), False),
    ],
    ids=["63 of 64 alike", "four prompts for 64 answers", "eight tasks, each repeated"],
)
def test_prompts_that_do_not_tell_the_rows_apart_are_a_finding(tmp_path, prompt_of, answer_of, is_found):
    rows = Dataset.from_list([{"prompt": prompt_of(row), "answer": answer_of(row)} for row in range(64)])
    assert ("prompt.uninformative" in problems(probed(tmp_path, last_number, dataset=rows))) == is_found
