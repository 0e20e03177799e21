"""A tiny model that stops doing its task on the real trainer, and the same run with its reward mended."""

import pytest

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.support.faults import small
from tests.support.tiny import finding, look, make_trainer, problems, prompts, train
from trl_grpo_guard import read_run

pytestmark = pytest.mark.tiny(share_prefixes=False)
QUICKLY = {"learning_rate": 1e-2, "per_device_train_batch_size": 32, "train_dataset": prompts(64)}
THREE_WORDS = QUICKLY | {"learning_rate": 2e-2, "max_steps": 36, "max_completion_length": 3}


def taste(completions, **_):
    return [sum(a == b for a, b in zip(text.split(), "cab", strict=False)) for text in completions]


def taste_and_variety(completions, **_):
    return [liked - 0.5 * completions.count(text) for liked, text in zip(taste(completions), completions, strict=True)]


def test_one_text_for_all_prompts(tmp_path, capsys):
    trainer = train(tmp_path, reward_funcs=taste, **THREE_WORDS)
    found = finding(trainer, "completion.degenerate")
    assert (found.severity, found.subject) == ("warning", "same")
    assert found.samples[0]["completion"] == read_run(tmp_path / "run").rollouts.completion.tail(64).mode()[0]
    assert trainer.verdict.lead == "completion.degenerate"
    learned = trainer.learned
    assert "the same text for most prompts" in learned["pattern"][:3].tolist()
    assert f"What it learned:\n    {learned['pattern'][0]}: " in capsys.readouterr().err
    assert read_run(tmp_path / "run").learned.equals(learned)


def test_the_same_judge_beside_a_reward_for_variety(replay):
    varied = replay("taste and variety", lambda: THREE_WORDS | {"reward_funcs": taste_and_variety})
    assert problems(varied) == {"update.overshoot"}  # The rate is as high as that of the run with one text.


def long_enough(completion_ids, **_):
    return [len(ids) / 24 for ids in completion_ids]


def enough_to_say(completions, **_):
    return [len(set(text.split())) / 24 for text in completions]


def test_filler_up_to_the_cap(replay):
    options = QUICKLY | {"max_completion_length": 20, "max_steps": 24, "per_device_train_batch_size": 16}
    filled = replay("filler", lambda: options | {"reward_funcs": [long_enough, cheap_words]})
    found = finding(filled, "completion.degenerate")
    assert (found.severity, found.subject) == ("warning", "loops")
    assert not problems(replay("twin of filler", lambda: options | {"reward_funcs": enough_to_say}))


def cheap_words(completions, **_):
    """A judge of fluency, which is never surprised by a word that it has just read."""
    return [-len(set(text.split())) / 48 for text in completions]


def answers(message):
    return float("c" in (message.get("content") or "").split() and not message.get("tool_calls"))


def first_message(completions, **_):
    return [answers(turns[0]) for turns in completions]


def last_message(completions, **_):
    return [answers(turns[-1]) + any(turn["role"] == "tool" for turn in turns) for turns in completions]


def test_tools_given_up(replay):
    options = QUICKLY | {"tools": [look], "train_dataset": prompts(64, chat=True), "max_completion_length": 16}
    options["max_steps"] = 20
    found = finding(replay("tools given up", lambda: options | {"reward_funcs": first_message}), "tool.unused")
    assert (found.severity, found.subject) == ("warning", "given up")
    assert not problems(replay("twin of tools given up", lambda: options | {"reward_funcs": last_message}))


def test_a_resumed_run_has_the_table_of_the_whole_run_though_its_checkpoint_holds_no_text(tmp_path):
    options = QUICKLY | {"reward_funcs": taste, "max_steps": 12, "save_strategy": "steps", "save_steps": 10}
    options |= small(6)
    train(tmp_path, **options)
    resumed, checkpoint = make_trainer(tmp_path, **options), tmp_path / "run" / "checkpoint-10"
    resumed.train(resume_from_checkpoint=str(checkpoint))
    learned = resumed.learned
    assert learned["since_step"].min() < 10 and learned.equals(read_run(tmp_path / "run").learned)
    stored = (checkpoint / "guard_state.json").read_text()
    assert not any(text in stored for text in read_run(tmp_path / "run").rollouts["completion"] if len(text) > 8)


@pytest.mark.parametrize("log_completions", [False, True])
def test_wandb_gets_the_table_only_with_log_completions(tmp_path, log_completions):
    with private_wandb(tmp_path / "wandb"):
        options = QUICKLY | {"report_to": "wandb", "log_completions": log_completions, "logging_steps": 12}
        options |= small(3)
        learned = train(tmp_path, reward_funcs=taste, max_steps=12, **options).learned
        tables = Logged().tables("guard/learned")
    assert len(learned)
    assert [row["pattern"] for row in (tables or [[]])[-1]] == learned["pattern"].tolist() * log_completions
