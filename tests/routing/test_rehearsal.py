"""A task with stages trains again on its own earlier successes, when one of its groups has none."""

import shutil

import pytest
import torch
from transformers import TrainerCallback

from tests.support.tiny import logged, make_trainer, problems, prompts, weights
from trl_grpo_guard.routing.rehearsal import Rehearsal, RolloutIds, as_batch

pytestmark = pytest.mark.tiny(share_prefixes=False)
FOUND = [[5, 6, 7], [5, 7, 6], [6, 6, 7], [7, 5, 5]]  # Only the first starts with 5, 6.


def finds_it_once(prompts, trainer):
    ids = [FOUND[row % 4] if trainer.state.global_step == 1 else [7, 7, 7] for row in range(len(prompts))]
    return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": ids, "logprobs": None}


def two_tokens(completion_ids, level=None, **kwargs):
    return [float(bool(level and level[row]) and ids[:2] == [5, 6]) for row, ids in enumerate(completion_ids)]


def staged(tmp_path, **options):
    options = {"group_routing": True, "stage_func": lambda row: [{"level": 1}], "max_steps": 4} | options
    options |= {"rollout_func": finds_it_once, "reward_funcs": two_tokens, "train_dataset": prompts(4)}
    return make_trainer(tmp_path, **options)


def chances(trainer):
    """Of each token of the success, after the first prompt."""
    prompt = trainer.processing_class(prompts(4)[0]["prompt"])["input_ids"]
    logits = trainer.model(input_ids=torch.tensor([prompt + FOUND[0]])).logits[0, len(prompt) - 1 : -1]
    return logits.softmax(-1)[range(3), FOUND[0]].tolist()


def test_the_scored_start_of_a_success_is_trained_on_again_and_counts_as_no_rollout(tmp_path):
    options = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant"}
    once, again = staged(tmp_path, max_steps=2, **options), staged(tmp_path, max_steps=4, **options)
    once.train()
    again.train()
    assert logged(again, "guard/routing/rehearsed") == [0, 0, 4, 4]
    assert logged(again, "guard/update/skipped") == [1, 0, 0, 0]
    assert logged(again, "guard/success/stage") == [0.25, 0, 0]
    assert all(after > before for after, before in zip(chances(again)[:2], chances(once)[:2], strict=True))
    kept = again._observer.assembler.rehearsal.state_dict()
    assert [success["ids"]["completion"] for success in kept] == [[5, 6]] * 4
    assert "guard.internal_error" not in problems(again)


def test_a_resume_rehearses_the_same_successes_and_no_checkpoint_holds_them(tmp_path):
    whole = staged(tmp_path, save_strategy="steps", save_steps=2)
    whole.train()
    checkpoint = tmp_path / "run/checkpoint-2"
    assert '"is_own"' not in (checkpoint / "guard_state.json").read_text()
    resumed = staged(tmp_path)
    resumed.train(str(checkpoint))
    assert torch.equal(weights(whole), weights(resumed))

    moved = staged(tmp_path / "elsewhere")
    moved.train(shutil.copytree(checkpoint, tmp_path / "elsewhere/checkpoint-2"))
    assert logged(moved, "guard/routing/rehearsed")[2:] == [0, 0]


def test_so_does_a_resume_from_the_save_of_a_crash(tmp_path):
    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 2, "planted"

    with pytest.raises(AssertionError, match="planted"):
        staged(tmp_path, callbacks=[Crash()]).train()
    resumed = staged(tmp_path, max_steps=3)
    resumed.train(str(tmp_path / "run/interrupted-checkpoint-2"))
    assert logged(resumed, "guard/routing/rehearsed") == [0, 0, 4]


@pytest.mark.parametrize(("rollout_log_mb", "steps"), [(256, ["3", "4"]), (0, [])])
def test_stored_successes_go_with_their_checkpoints(tmp_path, rollout_log_mb, steps):
    staged(tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1, rollout_log_mb=rollout_log_mb).train()
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("run/guard/successes/*")) == steps


def test_successes_take_turns_and_are_bounded():
    rehearsal = Rehearsal()
    for token in range(10):
        rehearsal.keep(1, RolloutIds([1], [token], [1]))
    assert [ids.completion[0] for ids in rehearsal.take([1] * 9 + [2])] == [9, 8, 7, 6, 5, 4, 3, 2, 9]
    assert len(rehearsal.take([1] * 200)) == 8 * 16 - 9
    for task in range(1000):
        rehearsal.keep(task, RolloutIds([1], [2], [1]))
    assert len(rehearsal.state_dict()) == 256


def test_ranks_get_as_many_rows_and_tool_replies_are_not_trained():
    successes = [RolloutIds([1], [5, 6, 7], [1, 0, 1]), RolloutIds([2], [5], [1]), RolloutIds([3, 4], [6], [1])]
    first, second = (as_batch(successes, 9, rank, 2) for rank in range(2))
    assert (first["prompt_ids"].tolist(), first["prompt_mask"].tolist()) == ([[9, 1], [3, 4]], [[0, 1], [1, 1]])
    assert first["tool_mask"].tolist() == [[1, 0, 1], [1, 0, 0]]
    assert second["tool_mask"].tolist() == [[1, 0, 0], [0, 0, 0]]
