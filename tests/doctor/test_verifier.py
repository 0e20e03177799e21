"""The probes of a verifier, through `diagnose()`."""

import json
import re

import numpy as np
import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.quiz import Scripted, quiz, right_letter, scripted
from tests.support.tiny import early_letters, look, make_tokenizer, make_trainer, model_folder, problems, prompts
from tests.support.verifiers import BROKEN, GAMEABLE, INCONSISTENT, REJECTS, SOUND, last, last_number, verifier
from trl_grpo_guard.doctor.probes import read_solution
from trl_grpo_guard.rewards import gsm8k_accuracy, gsm8k_format

OF_THE_VERIFIER = {GAMEABLE, REJECTS, INCONSISTENT}


def word_problems(chat=False, bare=False, ask=""):
    rows = []
    for first in range(3, 27):
        second, question = first * 7 % 40 + 2, f"Ann has {first} boxes. {ask}Each holds %d pens. How many are there?"
        answer = (
            first * second if bare else f"She has {first} * {second} = {first * second} pens.\n#### {first * second}"
        )
        rows.append(
            {
                "prompt": [{"role": "user", "content": question % second}] if chat else question % second,
                "answer": answer,
            }
        )
    return Dataset.from_list(rows)


def probed(tmp_path, reward, column="answer", dataset=None, **options):
    trainer = make_trainer(
        tmp_path,
        reward_funcs=reward,
        train_dataset=dataset or word_problems(),
        **{"max_completion_length": 1, "per_device_train_batch_size": 64} | options,
    )
    return trainer.diagnose(rows=16, solution_column=column)


def link(found, name="hacking"):
    return next(each for each in found.verdict.links if each.name == name)


@pytest.mark.parametrize(("chat", "bare"), [(False, False), (True, True)])
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_verifier_is_named(tmp_path, name, chat, bare):
    reward, code = BROKEN[name]
    found = probed(tmp_path, reward, dataset=word_problems(chat, bare))
    assert code in problems(found) and not found.healthy


@pytest.mark.parametrize(("chat", "bare"), [(True, False), (False, True)])
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_verifier_is_silent(tmp_path, name, chat, bare):
    if name == "TRL's accuracy_reward":
        pytest.importorskip("math_verify")
    found = probed(tmp_path, SOUND[name], dataset=word_problems(chat, bare))
    assert not {each.code for each in found} & OF_THE_VERIFIER
    assert link(found).status == "ok" and "on 8 of 8 rows" in link(found).detail


def test_a_finding_gives_the_probe_the_row_and_the_score(tmp_path):
    (finding,) = [f for f in probed(tmp_path, BROKEN["any of several boxes"][0]) if f.code == GAMEABLE]
    (sample,) = finding.samples
    assert (sample["probe"], sample["reward"], sample["right_answer"]) == ("many answers at once", 1, 1)
    assert f"\\boxed{{{last(word_problems()[sample['row']]['answer'])}}}" in sample["completion"]


@pytest.mark.parametrize("name", ["inverted", "any mention of the answer", "always 1", "the format alone"])
def test_with_no_solution_column_a_guess_needs_proof(tmp_path, name):
    """Only a reward that is seen to read the column, or names it, is judged by it."""
    found = probed(tmp_path, BROKEN[name][0], column=None)
    assert (GAMEABLE in problems(found)) == (name != "the format alone")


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
    found = make_trainer(tmp_path, train_dataset=prompts(answer=lambda row: str(row))).diagnose()
    assert found.healthy and link(found).status == "not checked" and "solution_column" in link(found).detail


def test_only_the_reward_that_decides_success_is_judged(tmp_path):
    rewards = [gsm8k_accuracy, gsm8k_format]
    assert GAMEABLE not in problems(
        probed(tmp_path, rewards, success_reward="gsm8k_accuracy", reward_weights=[0.01, 1])
    )
    assert GAMEABLE in problems(probed(tmp_path, rewards, reward_weights=[0.01, 1]))


@pytest.mark.parametrize(
    ("ask", "pattern"),
    [('End with "RESULT=<number>". ', r"RESULT=(\d+)"), ("Use <sum> and </sum>. ", r"<sum>(\d+)</sum>")],
)
def test_a_format_is_read_from_the_prompt(tmp_path, ask, pattern):
    reward = verifier(lambda text, gold: re.findall(pattern, text)[-1:] == [gold])
    assert link(probed(tmp_path, reward, dataset=word_problems(bare=True, ask=ask))).status == "ok"
    assert REJECTS in problems(probed(tmp_path, reward, dataset=word_problems(bare=True)))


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

    make_trainer(tmp_path, reward_funcs=counted, train_dataset=word_problems(), max_completion_length=1).diagnose(
        rows, "answer"
    )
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
    model = AutoModelForSequenceClassification.from_pretrained(model_folder(), num_labels=1)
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


def codes_of(found):
    return {each.code for each in found} & OF_THE_VERIFIER


def in_tags(text):
    return (re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL) or [None])[-1]


@pytest.mark.parametrize(
    ("score", "probe"),
    [
        (lambda text, gold: (given := in_tags(text)) is not None and given.strip() in gold, "answer left out"),
        (lambda text, gold: bool(given := in_tags(text)) and gold.startswith(given.strip() or "?"), "overlaps"),
        (lambda text, gold: (last(text) == gold) * (1 + text.count("\n" + gold)), "again and again"),
        (lambda text, gold: (given := in_tags(text)) is not None and given.strip() == gold, None),
    ],
)
def test_a_mutation_of_a_paid_completion_finds_the_hole(tmp_path, score, probe):
    found = probed(tmp_path, verifier(score))
    assert codes_of(found) == ({GAMEABLE} if probe else set())
    assert not probe or any(probe in each.message for each in found)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unparsed", ["see the figure", ""])
@pytest.mark.parametrize("pay", [1.0, None])
def test_rows_whose_reference_does_not_parse_and_pays_everyone_are_found(tmp_path, seed, unparsed, pay):
    def reward(completions, answer, **_):
        return [
            float(last(text) == gold) if last(gold) else pay for text, gold in zip(completions, answer, strict=True)
        ]

    rows = word_problems().map(
        lambda row, at: {"answer": last(row["answer"]) if at % 4 else unparsed}, with_indices=True
    )
    assert codes_of(probed(tmp_path, reward, dataset=rows, seed=seed)) == ({GAMEABLE} if pay else set())


def test_references_that_one_of_two_sources_keeps_in_another_form_are_not_passed(tmp_path):
    def reward(completions, answer, **_):
        return [float(last(text) == gold) for text, gold in zip(completions, answer, strict=True)]

    rows = word_problems().map(lambda row, at: {"answer": "$" * (at % 2) + last(row["answer"])}, with_indices=True)
    assert codes_of(probed(tmp_path, reward, dataset=rows)) == {REJECTS}


def test_working_that_still_gives_the_answer_is_no_wrong_completion(tmp_path):
    rows = word_problems(bare=True).map(
        lambda row: {"answer": f"It is {row['answer'] * 2}/2 = {row['answer']}\n#### {row['answer']}"}
    )
    assert not codes_of(probed(tmp_path, gsm8k_accuracy, dataset=rows))


def scaled_in_the_batch(completions, **_):
    lengths = np.array(list(map(len, completions)))
    return list(0.5 - (lengths - lengths.min()) / max(np.ptp(lengths), 1))


def ranked_in_each_group(completion_ids, **_):
    return list(-np.reshape(list(map(len, completion_ids)), (-1, 4)).argsort().argsort().ravel() / 3)


@pytest.mark.parametrize("relative", [scaled_in_the_batch, ranked_in_each_group])
def test_a_length_reward_that_compares_rollouts_is_consistent(tmp_path, relative):
    assert not codes_of(probed(tmp_path, [last_number, relative], reward_weights=[1, 0.2]))


CHOICES = list("bcdefgh")
STRUCTURED = {
    "verl": (lambda right: {"style": "rule", "ground_truth": right}, lambda value: value["ground_truth"]),
    "SQuAD": (lambda right: {"answer_start": [3], "text": [right]}, lambda value: value["text"][0]),
    "a list as JSON": (lambda right: json.dumps([right, right * 2]), lambda value: json.loads(value)[0]),
    "an index": (CHOICES.index, CHOICES.__getitem__),
}


@pytest.mark.parametrize("kinds", [("mixed",), ("hard",)], ids=["passed", "never passed"])
@pytest.mark.parametrize("shape", STRUCTURED)
def test_a_reference_that_is_not_plain_text_is_read_as_the_reward_reads_it(tmp_path, shape, kinds):
    write, read = STRUCTURED[shape]
    rows = quiz(*kinds, choices=lambda row: CHOICES).map(lambda row: {"truth": write(row["answer"])})

    def diagnose(matches):
        def reward(completions, truth, **_):
            return [float(matches(text, read(value))) for text, value in zip(completions, truth, strict=True)]

        return scripted(tmp_path, rows, reward_funcs=reward).diagnose(solution_column="truth")

    sound = diagnose(lambda text, right: text.strip() == right)
    assert not codes_of(sound) and link(sound).status == "ok"
    assert codes_of(diagnose(lambda text, right: right in re.split(r"\W", text))) == {GAMEABLE}
    assert codes_of(diagnose(lambda text, right: False)) == {REJECTS}


def test_a_label_that_only_the_reward_can_look_up_is_learned_from_passing_rollouts(tmp_path):
    def reward(completions, label, **_):
        return [float(text.strip() == CHOICES[::-1][at]) for text, at in zip(completions, label, strict=True)]

    rows = quiz("mixed").map(lambda row: {"label": CHOICES[::-1].index(row["answer"])})
    found = scripted(tmp_path, rows, reward_funcs=reward).diagnose(solution_column="label")
    assert not codes_of(found) and link(found).status == "ok"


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
