"""The rollouts by which a broken reward is told from a broken policy must stand for all of the batch's tasks."""

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from tests.support.gamed import right, rows, task
from tests.support.tiny import WORDS, problems, train
from trl_grpo_guard.trainer.scoring import best_rows

pytestmark = pytest.mark.tiny(share_prefixes=False)
GROUPS, PLACES = np.divmod(np.arange(64), 8)


def test_where_all_succeed_each_group_is_asked():
    assert GROUPS[best_rows(np.ones(64), PLACES)].tolist() == list(range(8))


def test_the_best_rewarded_come_first_and_the_unscored_last():
    rewards = np.full(64, np.nan)
    rewards[[4, 5, 19, 50, 51]] = [1.0, 1.0, 1.0, 0.2, 0.5]
    assert best_rows(rewards, PLACES) == [19, 4, 5, 51]


class Confusion(TrainerCallback):
    """From step 30 on, the policy takes a for b, b for c and c for a. It still knows d."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 30:
            table, keys = model.get_input_embeddings().weight.data, [WORDS.index(key) for key in "abc"]
            table[keys] = table[keys].roll(1, dims=0)


def test_a_policy_that_keeps_only_the_task_of_the_first_group_has_collapsed(tmp_path):
    data = rows()
    of_key = {key: [n for n, prompt in enumerate(data["prompt"]) if prompt.endswith(key)] for key in "abcd"}
    data = data.select([of_key[key].pop() for key in "dabcabca" * 40])
    options = task(right, data, max_steps=40, shuffle_dataset=False, max_completion_length=3)
    found = problems(train(tmp_path, callbacks=[Confusion()], **options))
    assert "progress.collapse" in found and "reward.outage" not in found


class GivingUp(TrainerCallback):
    """From step 8 on, the policy answers f to everything."""

    def on_step_end(self, args, state, control, model, processing_class, **kwargs):
        if state.global_step == 8:
            ids = processing_class([f"{prompt} f <eos>" for prompt in rows()["prompt"][:32]], return_tensors="pt")
            optimizer = torch.optim.Adam(model.parameters(), lr=3e-2)
            for _ in range(60):
                model(ids.input_ids, labels=ids.input_ids.masked_fill(torch.arange(6) < 4, -100)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("the_judge_fails", [False, True])
def test_rollouts_that_had_given_up_do_not_vouch_for_a_policy_that_now_always_does(tmp_path, the_judge_fails):
    def judge(completions, answer, trainer_state, **_):
        if the_judge_fails and trainer_state.global_step >= 8:
            return [0.5] * len(completions)
        return [
            0.5 if text == "f" else float(text == f"{key} g") for text, key in zip(completions, answer, strict=True)
        ]

    callbacks = [] if the_judge_fails else [GivingUp()]
    trainer = train(tmp_path, callbacks=callbacks, **task(judge, max_steps=16, learning_rate=1e-5))
    assert ("reward.outage" in problems(trainer)) == the_judge_fails
