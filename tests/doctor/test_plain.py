"""`diagnose()` with no audit of rows."""

import threading
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig

from tests.support.quiz import Scripted, quiz, right_letter, scripted
from tests.support.tiny import EOS, load_model, make_trainer, problems, prompts
from trl_grpo_guard import Check, Finding

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


def test_a_healthy_run_takes_sixteen_groups_and_writes_nothing(tmp_path):
    trainer = scripted(tmp_path, quiz("mixed", "easy"), per_device_train_batch_size=4)
    found = trainer.diagnose()
    assert found.healthy and found == [] and found.rows is None
    assert len(set(trainer.rollout_func.asked)) == len(trainer.rollout_func.asked) == 16
    assert not (tmp_path / "run/guard").exists()


@pytest.mark.parametrize(
    ("kinds", "code"),
    [(["hard"], "signal.weak"), (["easy"], "reward.saturated"), (["easy"] * 9 + ["hard"], "signal.weak")],
)
def test_a_run_with_no_signal_is_not_passed_from_one_group(tmp_path, kinds, code):
    trainer = scripted(tmp_path, quiz(*kinds), per_device_train_batch_size=4)
    found = trainer.diagnose()
    assert problems(found) == {code} and not found.healthy and len(trainer.rollout_func.asked) == 48


def test_a_rare_signal_gets_more_groups(tmp_path):
    trainer = scripted(tmp_path, quiz("rare", *["hard"] * 11, count=48))
    assert trainer.diagnose().healthy and len(trainer.rollout_func.asked) > 16


def test_completions_that_are_nearly_all_cut_off_are_a_warning(tmp_path):
    def cut(prompts, trainer):
        output = Scripted(quiz("mixed"))(prompts, trainer)
        return output | {"completion_ids": [*(ids[:1] for ids in output["completion_ids"][:15]), [EOS]]}

    found = scripted(tmp_path, quiz("mixed"), rollout_func=cut, max_completion_length=1).diagnose()
    assert problems(found) == {"completion.truncated"} and "94% of completions" in str(found)


@pytest.mark.parametrize(("options", "expected"), [({}, ["info"]), ({"disable_dropout": True}, [])])
def test_the_dropout_of_a_fresh_adapter_is_found_and_mended(tmp_path, options, expected):
    adapter = LoraConfig(lora_dropout=0.1, target_modules=["q_proj"], task_type="CAUSAL_LM")
    found = make_trainer(tmp_path, peft_config=adapter, **options).diagnose()
    assert [each.severity for each in found if each.code == "ratio.dropout"] == expected and not problems(found)


def test_an_update_that_cannot_work_is_found_without_making_it(tmp_path):
    assert problems(make_trainer(tmp_path, learning_rate=0.0).diagnose()) == {"update.no_effect"}
    assert problems(make_trainer(tmp_path, model=load_model().requires_grad_(False)).diagnose()) == {
        "update.no_gradient"
    }
    of_another_model = (torch.optim.SGD(load_model().parameters(), lr=0.1), None)
    assert problems(make_trainer(tmp_path, optimizers=of_another_model).diagnose()) == {"update.no_effect"}


def test_stateful_checks_run_and_stay_as_they_were(tmp_path):
    @dataclass
    class Counting(Check):
        calls: int = 0

        def __call__(self, record):
            self.calls += 1
            yield Finding("mine.counted", "info", record.step, f"{len(record.rollouts.routes)} groups")

    class Locked:
        def __init__(self):
            self.lock, self.seen = threading.Lock(), []

        def __call__(self, record):
            self.seen.append(record.step)

    counting, locked, bound = Counting(), Locked(), Locked()
    found = make_trainer(tmp_path, checks=[counting, locked, bound.__call__]).diagnose()
    assert [each.message for each in found] == ["16 groups"]
    assert (counting.calls, locked.seen, bound.seen) == (0, [], [])


def test_a_reward_may_read_the_planned_steps(tmp_path):
    def annealed(trainer_state, **columns):
        return [
            reward * (1 - trainer_state.global_step / trainer_state.max_steps) for reward in right_letter(**columns)
        ]

    assert scripted(tmp_path, quiz("mixed"), reward_funcs=annealed).diagnose().healthy


def test_prompts_that_would_crash_the_sampler_are_named(tmp_path):
    dataset = prompts(8).map(lambda row: {"prompt": "b " * 300 + row["prompt"]})
    found = make_trainer(tmp_path, model=load_model("gpt2"), train_dataset=dataset).diagnose()
    assert problems(found) == {"prompt.too_long"} and not found.healthy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"rows": rows}, "rows must be a whole number") for rows in (0, -1, 2.5, True, "12", [1])),
        ({"solution_column": "anwser"}, "Did you mean 'answer'"),
        ({"solution_column": 3}, "not a column"),
    ],
)
def test_bad_arguments_are_refused_before_any_rollout(tmp_path, arguments, message):
    trainer = scripted(tmp_path, quiz("mixed"))
    with pytest.raises(ValueError, match=message):
        trainer.diagnose(**arguments)
    assert not trainer.rollout_func.asked
