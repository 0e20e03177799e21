"""A dict of evaluation sets and chats, in every form that a real run leaves them in."""

import json
from pathlib import Path

import pytest
import wandb

from tests.logs.stock_run import train_into_every_form
from tests.logs.test_readers import lines, write
from tests.reporting.offline_wandb import private_wandb
from tests.reporting.test_report import Page
from tests.support.tiny import make_tokenizer, prompts
from trl_grpo_guard import read_run


def x_reward(worth, **_):
    return [value + row % 2 - 0.5 for row, value in enumerate(worth)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The set that is evaluated first is the last by the alphabet. The evaluation follows step 2 of 3."""
    root = tmp_path_factory.mktemp("sets")
    sets = {name: prompts(4, chat=True, worth=[worth] * 4) for name, worth in (("zoo", 5.0), ("art", 3.0))}
    options = {"train_dataset": prompts(16, chat=True, worth=[1.0] * 16), "eval_dataset": sets}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "reward_funcs": x_reward}
    options["processing_class"] = make_tokenizer()
    options["processing_class"].response_template = None  # Older TRLs cannot store a tool call with no arguments.
    train_into_every_form(root, options)
    return root / "run"


@pytest.mark.parametrize("form", ["trainer_state.json", "console.txt", "runs", "wandb"])
def test_the_set_that_was_logged_first_is_the_evaluation(folder, form):
    evaluated = read_run(folder / form).metrics.set_index("step").loc[2]
    assert (evaluated["reward"], evaluated["eval_reward"], evaluated["eval_reward/set_2"]) == (1, 5, 3)
    assert "eval_reward/set_3" not in evaluated


def test_wandbs_chats_are_read_as_the_files_are_and_an_evaluations_are_left_out(folder):
    ours, theirs = read_run(folder).rollouts, read_run(folder / "wandb").rollouts
    assert 2 not in set(ours.step) and ours.prompt.str.startswith("user: ").all()
    assert theirs[["step", "prompt", "completion"]].equals(ours[["step", "prompt", "completion"]])


def test_a_plain_completion_that_is_json_stays_text(tmp_path):
    texts = [json.dumps([{"role": "cook", "content": "soup"}]), '[{"a": 1}]']
    table = wandb.Table(["step", "prompt", "completion", "reward"], [[1, '[{"ask": 1}]', text, 0.5] for text in texts])
    with private_wandb(tmp_path, WANDB_MODE="offline"), wandb.init() as run:
        run.log({"train/reward": 0.5, "train/global_step": 1, "completions": table})
        offline = Path(run.dir).parent
    rollouts = read_run(offline).rollouts
    assert (rollouts.prompt[0], rollouts.completion.tolist()) == ('[{"ask": 1}]', texts)


def test_the_page_and_the_best_step_go_by_the_sets(tmp_path):
    log = []
    for step in range(10, 101, 10):
        log.append({"step": step, "loss": 0, "reward": step / 100})
        for name, score in (("math_hard", 1 - abs(step - 40) / 100), ("math", step / 200)):
            log.append({"step": step, f"eval_{name}_runtime": 1, f"eval_{name}_reward": score})
    path = write(tmp_path / "guard/metrics.jsonl", lines({"format_version": 1} | row for row in log))
    best, curves = read_run(path).verdict.best, Page(path).lines("Reward")
    assert best.by == "evaluation" and 30 <= best.step <= 50
    assert (curves["evaluation"]["y"][0], curves["evaluation set 2"]["y"][0]) == (0.7, 0.05)


def test_two_sets_that_tie_stay_two_and_another_ranks_echo_is_no_third(tmp_path):
    """As TRL logs them up to 1.20."""
    sets = [{"step": 1, f"eval_{name}_loss": 0, "eval_reward": score} for name, score in (("a", 1), ("b", 1), ("c", 0))]
    path = write(tmp_path / "log.jsonl", lines([{"step": 1, "loss": 0, "reward": 1}, *sets[:2], *sets[1:], sets[2]]))
    evaluated = read_run(path).metrics.filter(regex="^eval_reward").iloc[0]
    assert evaluated.to_dict() == {"eval_reward": 1, "eval_reward/set_2": 1, "eval_reward/set_3": 0}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("eval/b_reward,eval/a_reward", {"eval_reward": 2, "eval_reward/set_2": 3}),
        ("eval_rewards/x_reward/mean,eval_rewards/x_reward", {}),
        ("format_reward,eval_format_reward", {}),
        ("eval_format_reward,eval_reward", {"eval_reward": 3}),
    ],
    ids=["sets", "a reward function", "a metric of training", "a metric beside the reward"],
)
def test_only_a_set_is_taken_for_one_in_a_table(tmp_path, columns, expected):
    metrics = read_run(write(tmp_path / "log.csv", f"step,reward,{columns}\n1,1,2,3\n")).metrics
    assert metrics.filter(regex="^eval_reward($|/)").iloc[0].to_dict() == expected
