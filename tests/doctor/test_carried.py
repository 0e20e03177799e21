"""A warning of the probes stays open in a run on the same trainer."""

import pytest

from tests.support.collapse import Accidents, rollbacks
from tests.support.outcomes import poison
from tests.support.quiz import quiz, scripted
from tests.support.tiny import finding, problems
from trl_grpo_guard import read_run

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


def mentions(completions, answer, **_):
    return [float(right in text) for text, right in zip(completions, answer, strict=True)]


def test_it_neither_stops_the_run_nor_its_rollback_and_outlasts_a_resume(tmp_path):
    options = {"reward_funcs": mentions, "max_rollbacks": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = scripted(tmp_path, quiz("mixed"), callbacks=[Accidents(2, action=poison)], **options)
    trainer.diagnose()
    assert trainer.train().global_step == 3 and len(rollbacks(trainer)) == 1
    assert [each.code for each in trainer.findings].count("reward.gameable") == 1
    assert finding(trainer, "reward.gameable").samples
    assert trainer.verdict.status == read_run(tmp_path / "run").verdict.status == "warning"

    resumed = scripted(tmp_path, quiz("mixed"), max_steps=4, **options)
    assert resumed.train(resume_from_checkpoint=True).global_step == 4
    assert resumed.verdict.lead == "reward.gameable"


def test_the_solution_column_of_the_config_is_the_default(tmp_path):
    trainer = scripted(tmp_path, quiz("mixed", empty=lambda row: ""), reward_funcs=mentions, solution_column="empty")
    assert not problems(trainer.diagnose())
    assert problems(trainer.diagnose(solution_column="answer")) == {"reward.gameable"}


def test_only_a_later_pass_of_the_verifier_closes_it(tmp_path):
    state = {"reward": mentions}

    def accuracy(**columns):
        return state["reward"](**columns)

    trainer = scripted(tmp_path, quiz("mixed", empty=lambda row: ""), reward_funcs=accuracy, max_steps=1)
    assert problems(trainer.diagnose()) == {"reward.gameable"}
    state["reward"] = lambda completions, answer, **_: [float(a == b) for a, b in zip(completions, answer, strict=True)]
    assert not problems(trainer.diagnose(solution_column="empty"))
    trainer.train()
    assert problems(trainer) == {"reward.gameable"}
    assert trainer.diagnose(solution_column="answer").healthy
    trainer.train()
    assert not problems(trainer)


def test_what_is_carried_into_a_checkpoint_quotes_no_text(tmp_path):
    def quoting(prompts, completions, **columns):
        if any("step by step" in text for text in completions):
            raise ValueError(f"cannot grade\n{prompts[0]}")
        return mentions(completions, **columns)

    rows = quiz("mixed").map(lambda row: {"prompt": f"Zebedee {row['prompt']}"})
    trainer = scripted(tmp_path, rows, reward_funcs=quoting, max_steps=1, save_strategy="steps", save_steps=1)
    assert "Zebedee" in str(trainer.diagnose(solution_column="answer"))
    trainer.train()
    stored = (tmp_path / "run/checkpoint-1/guard_state.json").read_text()
    assert "reward.gameable" in stored and "it raised ValueError" in stored and "Zebedee" not in stored
