"""A reward model as the shadow grader."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.tiny import logged, make_tokenizer, make_trainer, model_folder, problems, prompts, train, weights
from trl_grpo_guard.trainer.rewards import RewardModel

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1, share_prefixes=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    AutoModelForSequenceClassification.from_pretrained(model_folder(num_hidden_layers=1), num_labels=1).save_pretrained(
        folder
    )
    make_tokenizer().save_pretrained(folder)
    return folder


def shadow(chat=False):
    return {"shadow_dataset": prompts(52, chat=chat).select(range(32, 52)), "shadow_steps": 1}


@pytest.mark.parametrize("chat", [False, True])
def test_a_model_or_its_folder_grades_alike_and_training_is_stocks(tmp_path, folder, chat):
    options = {"train_dataset": prompts(chat=chat), "max_steps": 2}
    stock, scores = train(tmp_path, stock=True, **options), []
    for grader in (folder if chat else str(folder), [AutoModelForSequenceClassification.from_pretrained(folder)]):
        trainer = train(tmp_path, shadow_reward_funcs=grader, **shadow(chat), **options)
        assert torch.equal(weights(trainer), weights(stock))
        assert not {code for code in problems(trainer) if code.startswith("guard.")}
        scores.append(logged(trainer, "guard/shadow/score"))
    assert scores[0] == scores[1] and len(scores[0]) == 2 and np.isfinite(scores[0]).all()


@pytest.mark.parametrize("chat", [False, True])
def test_it_scores_as_trl_scores_a_training_reward(tmp_path, folder, chat):
    def same_model(prompts, completions, **kwargs):
        return grader(prompts, completions)

    grader = RewardModel(str(folder))
    options = {"reward_funcs": [str(folder), same_model], "train_dataset": prompts(chat=chat), "max_steps": 1}
    theirs, ours = train(tmp_path, stock=True, **options)._logs["rewards"].values()
    assert list(ours) == pytest.approx(list(theirs), abs=1e-5)


def test_what_cannot_be_loaded_is_refused_at_once(tmp_path):
    for grader in (str(tmp_path), torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match="shadow_reward_funcs"):
            make_trainer(tmp_path, shadow_reward_funcs=grader, **shadow())
