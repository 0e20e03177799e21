"""`prompt_selection="predicted"`. A prompt's last letter says whether its group will have signal."""

import itertools
import random

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.support.routing import Script, foreseeable
from tests.support.samplers import vllm_trainer
from tests.support.tiny import finding, load_model, logged, look, make_trainer, problems, train, weights
from trl_grpo_guard.routing.predictor import SignalPredictor
from trl_grpo_guard.trainer.routing import PolicyReader

PREDICTED = {
    "group_routing": True,
    "prompt_selection": "predicted",
    "per_device_train_batch_size": 64,
    "max_completion_length": 2,
    "refill_rounds": 0,
    "learning_rate": 1e-5,
    "max_steps": 12,
}


def run(tmp_path, rows, resume=None, make=make_trainer, **options):
    script = Script()
    trainer = make(tmp_path, train_dataset=rows, reward_funcs=script, **PREDICTED | options)
    trainer.train(resume)
    return trainer, [[row["id"] for row in batch] for batch in script.batches]


def late(trainer, key):
    return np.mean(logged(trainer, f"guard/{key}")[-5:])


def test_rollouts_go_to_prompts_with_signal_and_the_checks_still_see_a_fair_sample(tmp_path):
    trainer, drawn = run(tmp_path, foreseeable(2000), max_steps=24)
    ids = list(itertools.chain(*drawn))
    assert len(ids) == len(set(ids)) == 24 * 16
    assert late(trainer, "groups/train") > 0.7
    assert late(trainer, "routing/predicted_share") == 7 / 8
    # A quarter of the rows earn 0.51 and the rest 0.10.
    assert np.mean(logged(trainer, "reward")[-16:]) > 0.38
    assert np.mean(logged(trainer, "guard/reward/dataset")[-16:]) == pytest.approx(0.2, abs=0.07)
    live = sum(logged(trainer, "guard/groups/train")) * 16
    spent, saved = (logged(trainer, f"guard/tokens/{name}")[-1] for name in ("generated", "saved"))
    assert spent + saved == pytest.approx(live / 0.25 * spent / len(ids), rel=0.35)
    assert min(logged(trainer, "guard/routing/prediction_seconds")) > 0
    assert "routing.unpredictable" not in [found.code for found in trainer.findings]


def test_where_nothing_can_be_predicted_it_trains_as_the_ledger_does_and_says_so(tmp_path):
    rows = foreseeable(400)
    rows = rows.remove_columns("kind").add_column("kind", random.Random(1).sample(list(rows["kind"]), 400))
    trainer, drawn = run(tmp_path, rows)
    plain, plainly_drawn = run(tmp_path, rows, prompt_selection="ledger")
    assert drawn == plainly_drawn and torch.equal(weights(trainer), weights(plain))
    assert (finding(trainer, "routing.unpredictable").step, finding(trainer, "routing.unpredictable").severity) == (
        8,
        "info",
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resume_is_exact_and_rows_passed_over_come_round_again(tmp_path, streaming):
    rows = foreseeable(200).to_iterable_dataset() if streaming else foreseeable(200)
    options = {"save_strategy": "steps", "save_steps": 7, "max_steps": 14, "shuffle_dataset": False}
    whole, drawn = run(tmp_path, rows, refill_rounds=1, **options)
    resumed, drawn_again = run(tmp_path, rows, str(tmp_path / "run/checkpoint-7"), refill_rounds=1, **options)
    assert logged(whole, "guard/routing/predicted_share")[6] > 0
    assert drawn_again == drawn[-len(drawn_again) :] and torch.equal(weights(whole), weights(resumed))
    assert logged(whole, "guard/tokens/saved") == logged(resumed, "guard/tokens/saved")
    second_pass = next(index for index in range(1, len(drawn)) if min(drawn[index]) < min(drawn[index - 1]))
    assert set(itertools.chain(*drawn[second_pass:])) - set(itertools.chain(*drawn[:second_pass]))


def test_it_needs_nothing_of_the_sampler(tmp_path, monkeypatch):
    def make(folder, **options):
        return vllm_trainer(folder, monkeypatch, model=load_model(), **options)

    trainer, _ = run(tmp_path, foreseeable(1000), make=make)
    assert late(trainer, "groups/train") > 0.7


def test_a_model_that_cannot_be_read_costs_only_the_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_GRPO_GUARD_STRICT", "0")
    monkeypatch.setattr(PolicyReader, "_forward", lambda *_: 1 / 0)
    trainer, drawn = run(tmp_path, foreseeable(100), max_steps=2)
    assert "routing.unpredictable" in problems(trainer) and list(map(len, drawn)) == [16, 16]
    assert "ZeroDivisionError" in finding(trainer, "routing.unpredictable").evidence["traceback"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
def test_the_state_that_is_read_is_the_last_tokens_whatever_the_padding(tmp_path, architecture):
    trainer = make_trainer(tmp_path, model=load_model(architecture), per_device_train_batch_size=4)
    rows = [{"prompt": "a b c d"[: 1 + 2 * (row % 4)]} for row in range(6)]
    for row, state in zip(rows, PolicyReader(trainer).hidden_states(rows), strict=True):
        alone = trainer.model(**trainer.processing_class(row["prompt"], return_tensors="pt"), output_hidden_states=True)
        assert state == pytest.approx(alone.hidden_states[1][0, -1].detach().numpy(), abs=1e-4)


def test_chats_with_tools_environments_and_adapters_can_be_read(tmp_path):
    class Room:
        def reset(self, **row):
            pass

    peft = pytest.importorskip("peft")
    rows = Dataset.from_list(
        [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in foreseeable(32)]
    )
    options = {"tools": [look], "environment_factory": Room, "peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer, _ = run(tmp_path, rows, max_steps=1, **options)
    assert "learned from 16 groups" in finding(trainer, "routing.unpredictable").evidence["summary"]


def test_without_routing_the_setting_is_said_to_do_nothing(tmp_path):
    with pytest.warns(UserWarning, match="prompt_selection='predicted' will have no effect"):
        train(tmp_path, prompt_selection="predicted", max_steps=1)


def trust_over_time(has_signal, rounds=60, seed=0):
    chance, predictor, trust = np.random.default_rng(seed), SignalPredictor(), []
    for step in range(rounds):
        states = (chance.normal(size=(8, 16)) + step / 10).astype(np.float32)  # They drift, as a policy's do.
        live = has_signal(states - step / 10, step, chance)
        predictor.learn(states, predictor.scores(states), live * 0.5)
        trust.append(predictor.is_trusted)
    return trust


def test_trust_is_lost_when_the_pattern_ends():
    trust = trust_over_time(lambda states, step, chance: (states[:, 0] if step < 20 else chance.normal(size=8)) > 0.5)
    assert (trust[0], trust[19], trust[-1]) == (False, True, False)


def test_chance_is_seldom_trusted_even_while_signal_grows():
    runs = [trust_over_time(lambda _, step, chance: chance.random(8) < 0.2 + step / 200, seed=s) for s in range(10)]
    assert np.mean(runs) < 0.05
