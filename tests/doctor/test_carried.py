"""An audit's open warning about a reward stays open in a run that has the same reward code."""

import subprocess
import sys
from functools import partial

import pytest

from tests.support.collapse import Accidents, rollbacks
from tests.support.outcomes import poison
from tests.support.quiz import quiz, scripted
from tests.support.tiny import finding, problems
from trl_grpo_guard import read_run
from trl_grpo_guard.doctor.carried import code_of
from trl_grpo_guard.rewards import gsm8k_accuracy, resilient

MENTIONS, EQUALS = "right in text", "right == text.strip()"


def reward_with(rule):
    """Of one name and one body, as after an edit of the helper in the user's script."""
    script = {}
    exec(
        f"def matches(text, right): return {rule}\n"
        "def accuracy(completions, answer, **_): return list(map(float, map(matches, completions, answer)))",
        script,
    )
    return script["accuracy"]


def trainer_with(folder, rule, **options):
    return scripted(folder, quiz("mixed"), reward_funcs=reward_with(rule), **{"max_steps": 1} | options)


@pytest.mark.parametrize(("rule", "is_open"), [(MENTIONS, True), (EQUALS, False)])
def test_a_stored_warning_is_open_until_the_code_changes(tmp_path, rule, is_open):
    assert "reward.gameable" in problems(trainer_with(tmp_path, MENTIONS).diagnose(rows=8, solution_column="answer"))
    (trainer := trainer_with(tmp_path, rule)).train()
    for verdict in (trainer.verdict, read_run(tmp_path / "run").verdict):
        assert (next(link.detail for link in verdict.links if link.name == "hacking") == "reward.gameable") == is_open
    assert not is_open or finding(trainer, "reward.gameable").samples


def test_a_diagnosis_of_this_trainer_carries_too_and_neither_stops_the_run_nor_its_rollback(tmp_path):
    options = {"max_rollbacks": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    trainer = trainer_with(tmp_path, MENTIONS, callbacks=[Accidents(2, action=poison)], **options)
    trainer.diagnose()
    assert trainer.train().global_step == 3 and len(rollbacks(trainer)) == 1
    assert [each.code for each in trainer.findings].count("reward.gameable") == 1
    assert trainer.verdict.status == "warning"


def test_a_later_audit_that_passes_the_verifier_closes_it(tmp_path):
    reward = reward_with("text.strip() == right or not right")
    unanswered = quiz("mixed", truth=lambda row: row % 4 > 0)

    def reading_truth(completions, answer, truth, **_):
        return reward(completions, [right * known for right, known in zip(answer, truth, strict=True)])

    for rows, is_open in [(unanswered, True), (quiz("mixed", truth=lambda row: True), False)]:
        scripted(tmp_path, rows, reward_funcs=reading_truth).diagnose(rows=8, solution_column="answer")
        (trainer := scripted(tmp_path, rows, reward_funcs=reading_truth, max_steps=1)).train()
        assert ("reward.gameable" in problems(trainer)) == is_open


def test_code_is_told_apart_through_wrappers_and_is_the_same_in_another_process():
    assert code_of(resilient(reward_with(MENTIONS))) == code_of(resilient(reward_with(MENTIONS)))
    assert code_of(resilient(reward_with(MENTIONS))) != code_of(resilient(reward_with(EQUALS)))
    assert code_of(partial(gsm8k_accuracy, tolerance=0.1)) != code_of(partial(gsm8k_accuracy, tolerance=0.5))
    program = (
        "from trl_grpo_guard.doctor.carried import code_of; from trl_grpo_guard.rewards import *; "
        "print(code_of(resilient(gsm8k_accuracy)))"
    )
    elsewhere = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert elsewhere.strip() == str(code_of(resilient(gsm8k_accuracy)))
