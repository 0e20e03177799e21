"""What the guard can prove and mend, it mends. The measure is the same run with the setting given."""

from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests.support.collapse import Accidents, rollbacks
from tests.support.outcomes import poison
from tests.support.tiny import (
    early_letters,
    load_model,
    logged,
    make_trainer,
    model_folder,
    problems,
    prompts,
    train,
    weights,
)
from trl_grpo_guard.trainer.repairs import Repairs

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
SOME_END = {"max_completion_length": 8}  # A diagnosis warns where nearly all completions are cut off.


def one_layer(*architecture, **overrides):
    return model_folder(*architecture, num_hidden_layers=1, **overrides)


def changed_in_memory(*architecture, **overrides):
    model = load_model(*architecture, num_hidden_layers=1, **overrides)
    model.lm_head.weight.data.mul_(2)
    return model


def adapter(**options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)


# The setting that mends each, its code, and the fault.
FAULTS = {
    "padding": ("score_with_positions", "ratio.padding", lambda: {"model": one_layer("gpt2")}),
    "dropout": ("disable_all_dropout", "ratio.dropout", lambda: {"model": one_layer(attention_dropout=0.2)}),
    "reference": ("reference_from_policy", "reference.mismatch", lambda: {"model": changed_in_memory()}),
}


def notes(trainer):
    """The problems, and the notes of repairs."""
    codes = {code for _, code, _ in FAULTS.values()}
    return [(found.code, found.severity) for found in trainer.findings if found.is_problem or found.code in codes]


def assert_sound(trainer):
    assert max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-4
    assert logged(trainer, "kl")[0] < 1e-6


@pytest.mark.parametrize("fault", FAULTS)
def test_a_proved_fault_is_mended_before_the_first_update_and_that_is_said_once(tmp_path, capsys, fault):
    setting, code, options = FAULTS[fault]
    mended = train(tmp_path, beta=0.1, max_steps=2, plain_config=True, **options())
    assert notes(mended) == [(code, "info")] and capsys.readouterr().err.count(f"{setting}=True") == 1
    assert_sound(mended)
    asked = train(tmp_path, beta=0.1, max_steps=2, **options(), **{setting: True})
    assert torch.equal(weights(mended), weights(asked)) and notes(asked) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_false_keeps_stocks_weights_and_the_warning(tmp_path, fault):
    setting, code, options = FAULTS[fault]
    left = train(tmp_path, beta=0.1, max_steps=2, **options(), **{setting: False})
    assert torch.equal(weights(left), weights(train(tmp_path, stock=True, beta=0.1, max_steps=2, **options())))
    assert problems(left) == {code}


def test_repairs_outlive_a_resume_and_a_rollback(tmp_path, capsys):
    def with_all_faults():
        return SAVING | {"beta": 0.1, "model": changed_in_memory("gpt2", resid_pdrop=0.1)}

    all_mended = [("ratio.dropout", "info"), ("ratio.padding", "info"), ("reference.mismatch", "info")]
    whole = train(tmp_path, **with_all_faults())
    resumed = make_trainer(tmp_path, **with_all_faults())
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert torch.equal(weights(resumed), weights(whole)) and sorted(notes(resumed)) == all_mended
    console = capsys.readouterr().err
    assert [console.count(f"{setting}=True") for setting, _, _ in FAULTS.values()] == [1, 1, 1]

    rolled = train(tmp_path / "rolled", max_rollbacks=1, callbacks=[Accidents(3, action=poison)], **with_all_faults())
    assert len(rollbacks(rolled)) == 1
    assert sorted(note for note in notes(rolled) if note[0] in dict(all_mended)) == all_mended
    assert all(map(torch.equal, rolled.ref_model.parameters(), whole.ref_model.parameters()))
    assert_sound(rolled)


def test_a_checkpoint_of_stock_gets_the_reference_that_the_script_built(tmp_path):
    train(tmp_path, stock=True, beta=0.1, model=changed_in_memory(), **SAVING)
    resumed = make_trainer(tmp_path, beta=0.1, model=changed_in_memory(), **SAVING)
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert torch.equal(resumed.ref_model.lm_head.weight, changed_in_memory().lm_head.weight)


def test_an_adapters_dropout_is_mended_though_no_log_prob_shows_it_yet(tmp_path):
    trainer = train(tmp_path, peft_config=adapter(lora_dropout=0.3), learning_rate=0.05, beta=0.1)
    assert notes(trainer) == [("ratio.dropout", "info")]
    assert_sound(trainer)


@pytest.mark.parametrize("fault", ["padding", "dropout"])
def test_what_only_a_real_batch_proves_costs_that_update(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(Repairs, "before_sampling", lambda *_: None)
    _, code, options = FAULTS[fault]
    trainer = train(tmp_path, beta=0.1, num_iterations=2, max_steps=4, learning_rate=1e-4, **options())
    assert notes(trainer) == [(code, "info")]
    assert logged(trainer, "guard/update/skipped") == [1, 0, 0, 0]
    assert max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-4
    # The second step takes the first batch again, with the weights that sampled it.
    assert logged(trainer, "clip_ratio/region_mean")[1] == 0 and logged(trainer, "kl")[1] < 1e-6


def test_a_reference_that_cannot_be_mended_stops_the_run_before_any_update(tmp_path):
    options = {"beta": 0.1, "peft_config": adapter(init_lora_weights=False)}
    trainer = make_trainer(tmp_path, **options)
    start = weights(trainer)
    with pytest.raises(ValueError, match=r"no update was made.*get_peft_model.*reference_from_policy=False"):
        trainer.train()
    assert torch.equal(weights(trainer), start)
    assert problems(train(tmp_path, reference_from_policy=False, max_steps=1, **options)) == {"reference.mismatch"}


def test_a_reference_that_the_user_changed_on_purpose_is_left_alone(tmp_path):
    trainer = make_trainer(tmp_path, beta=0.1, max_steps=2)
    trainer.ref_model.lm_head.weight.data.mul_(2)
    trainer.train()
    assert torch.equal(trainer.ref_model.lm_head.weight, changed_in_memory().lm_head.weight)
    assert problems(trainer) == {"reference.mismatch"}


def test_a_diagnosis_sees_the_model_as_it_will_be_trained(tmp_path):
    found = make_trainer(tmp_path, model=model_folder("gpt2", resid_pdrop=0.1), beta=0.1, **SOME_END).diagnose()
    assert not problems(found) and {"ratio.dropout", "ratio.padding"} <= {each.code for each in found}


def test_a_diagnosis_leaves_the_reference_for_train_to_mend(tmp_path):
    """Only `train` knows whether the weights in memory are a new start or those of the checkpoint that it resumes."""
    whole = train(tmp_path, beta=0.1, **SAVING | SOME_END)
    checkpoint = tmp_path / "run/checkpoint-2"
    model = load_model(num_hidden_layers=1)
    model.load_state_dict(load_file(checkpoint / "model.safetensors"))
    resumed = make_trainer(tmp_path, model=model, beta=0.1, **SAVING | SOME_END)
    assert notes(SimpleNamespace(findings=resumed.diagnose())) == [("reference.mismatch", "info")]
    resumed.train(str(checkpoint))
    assert torch.equal(weights(resumed), weights(whole))

    anew = make_trainer(tmp_path, model=changed_in_memory(), beta=0.1, max_steps=1)
    anew.diagnose()
    anew.model.lm_head.weight.data.mul_(0.7)
    anew.train()
    assert_sound(anew)


def test_a_second_trainer_on_a_mended_model_mends_its_own_reference(tmp_path):
    model = load_model("gpt2", num_hidden_layers=1)
    make_trainer(tmp_path, model=model, beta=0.1).diagnose()
    assert_sound(train(tmp_path, model=model, beta=0.1, max_steps=1))


class Scores(TrainerCallback):
    """The evaluation reward is highest at step 2, and the evaluation loss lowest at step 1."""

    def reward(self, trainer_state, completion_ids, **_):
        if self.trainer.model.training:
            return early_letters(completion_ids)
        return [{1: 0.8, 2: 0.95, 3: 0.5}[trainer_state.global_step]] * len(completion_ids)

    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_loss"] = float(state.global_step)


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({}, 2),
        ({"plain_config": True}, 2),
        ({"metric_for_best_model": "eval_loss"}, 1),
        ({"metric_for_best_model": "loss"}, 1),
        ({"stock": True}, 1),
    ],
    ids=str,
)
def test_the_best_model_goes_by_the_evaluation_reward_unless_another_metric_was_chosen(tmp_path, options, best):
    scores = Scores()
    options |= {"eval_dataset": prompts(4), "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    scores.trainer = make_trainer(
        tmp_path, reward_funcs=scores.reward, callbacks=[scores], save_steps=1, load_best_model_at_end=True, **options
    )
    scores.trainer.train()
    assert scores.trainer.state.best_model_checkpoint == str(tmp_path / f"run/checkpoint-{best}")
