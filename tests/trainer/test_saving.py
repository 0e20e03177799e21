"""Stock TRL is the measure: the guard keeps every checkpoint that it keeps, and resumes from the one that it would."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, TrainerCallback

from tests.support.collapse import QUICK, Accidents, checkpoints, rollbacks
from tests.support.outcomes import poison
from tests.support.tiny import WORDS, early_letters, finding, logged, make_trainer, prompts, train, weights
from trl_grpo_guard import Finding, GuardCallback, read_run
from trl_grpo_guard.monitor.verdict import issues_of
from trl_grpo_guard.report.rollout_view import RolloutView

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
SHORT = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2}
ROLLING = SHORT | {"max_rollbacks": 2}
BOTH = pytest.mark.parametrize("stock", [True, False], ids=["stock", "guarded"])


def fragile(completion_ids, **_):
    if all(WORDS[token] in "fghij" for ids in completion_ids for token in ids):
        raise KeyError("garbage")
    return early_letters(completion_ids)


def garble(model, optimizer):
    """Every token becomes "j"."""
    model.model.embed_tokens.weight.data[:, 0] = 100
    model.lm_head.weight.data[WORDS.index("j"), 0] = 100


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.step = None
            self.action(control)


def interrupt(control):
    raise KeyboardInterrupt


def crash_on_garbage(folder, **options):
    trainer = make_trainer(folder, reward_funcs=fragile, callbacks=[Accidents(3, action=garble)], **SHORT | options)
    with pytest.raises(KeyError):
        trainer.train()
    return trainer


@pytest.fixture
def sigterm():
    """Makes a trainer behave as if the signal had come during the update of a step."""

    def send(trainer, step):
        manager = next(each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")).jit_manager

        class Preempt(TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                manager.is_checkpoint_requested = state.global_step + 1 == step

        trainer.add_callback(Preempt())
        return trainer

    handler = signal.getsignal(signal.SIGTERM)
    yield send
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(("stock", "limit"), [(True, 1), (False, 1), (False, None)])
def test_ruined_weights_that_crash_the_reward_cost_no_checkpoint_and_no_restart(tmp_path, stock, limit):
    crashed = crash_on_garbage(tmp_path, stock=stock, save_total_limit=limit)
    assert checkpoints(tmp_path) == [2]
    if not stock:
        assert finding(crashed, "guard.crashed").evidence["checkpoint"] == str(tmp_path / "run/checkpoint-2")
        assert (tmp_path / "run/interrupted-checkpoint-3/model.safetensors").exists()
    restarted = make_trainer(tmp_path, stock=stock, reward_funcs=fragile, save_total_limit=limit, max_steps=4)
    assert restarted.train(True).global_step == 4


def test_ruined_weights_are_resumed_only_by_name_even_where_there_are_no_others(tmp_path):
    crash_on_garbage(tmp_path, save_strategy="no")
    with pytest.raises(ValueError, match="interrupted-checkpoint-3 are not known to be good"):
        make_trainer(tmp_path).train(True)
    assert make_trainer(tmp_path, max_steps=4).train(str(tmp_path / "run/interrupted-checkpoint-3")).global_step == 4


@BOTH
def test_a_finished_run_that_is_started_again_by_mistake_keeps_its_checkpoint(tmp_path, stock):
    options = SHORT | {"stock": stock, "save_total_limit": 1, "max_steps": 3, "save_steps": 3}
    finished = train(tmp_path, **options)
    for step in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, callbacks=[At(step, interrupt)], **options)
    assert checkpoints(tmp_path) == [3]
    assert [path.name for path in tmp_path.glob("run/*-checkpoint-*")] == ["interrupted-checkpoint-2"] * (not stock)
    (resumed := make_trainer(tmp_path, **options)).train(True)
    assert resumed.state.log_history[0] == finished.state.log_history[0] and resumed.state.global_step >= 3


def test_the_checkpoint_of_an_earlier_trial_is_never_the_one_to_ship(tmp_path):
    train(tmp_path, max_steps=2, save_strategy="steps", save_steps=2, seed=1)
    later = train(tmp_path, max_steps=4)
    assert later.best_checkpoint is read_run(tmp_path / "run").best_checkpoint is None
    resumed = make_trainer(tmp_path / "other", max_steps=3, save_strategy="steps", save_steps=3)
    resumed.train()
    (again := make_trainer(tmp_path, max_steps=4)).train(str(tmp_path / "other/run/checkpoint-3"))
    assert again.best_checkpoint != tmp_path / "run/checkpoint-2" != read_run(tmp_path / "run").best_checkpoint


def test_a_stop_rotates_out_nothing(tmp_path):
    options = SHORT | {"save_total_limit": 1, "max_steps": 2}
    train(tmp_path, **options)
    assert train(tmp_path, top_p=0.8, stop_on="warning", **options).stopped_by.step == 1
    assert checkpoints(tmp_path) == [1, 2]


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_stop_saves_though_only_the_best_are_saved_and_its_step_is_not(tmp_path, by_callback):
    def alarm(record):
        return Finding("mine.alarm", "error", record.step, "Alarm.") if record.step == 2 else None

    guard = {"checks": alarm, "stop_on": "mine.alarm"}
    options = {"stock": True, "callbacks": [GuardCallback(**guard)]} if by_callback else guard
    options |= {"eval_dataset": prompts(1), "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"}
    # The count of tokens only grows, so the first evaluation stays the best.
    train(tmp_path, metric_for_best_model="num_tokens", greater_is_better=False, **options)
    assert checkpoints(tmp_path) == [1, 2]


def test_the_save_of_a_collapsed_policy_is_set_aside(tmp_path):
    options = QUICK | {"save_steps": 12, "save_total_limit": None}
    trainer = train(tmp_path, callbacks=[Accidents(13)], stop_on="progress.collapse", **options)
    saved = tmp_path / f"run/stopped-checkpoint-{trainer.state.global_step}"
    assert checkpoints(tmp_path) == [12] and finding(trainer, "guard.stopped").evidence["checkpoint"] == str(saved)
    assert torch.equal(load_file(saved / "model.safetensors")["lm_head.weight"], trainer.model.lm_head.weight)


@BOTH
def test_a_script_does_not_get_to_save_weights_that_turned_nan(tmp_path, stock):
    trainer = make_trainer(tmp_path, stock=stock, callbacks=[Accidents(3, action=poison)], **SHORT)
    with pytest.raises(RuntimeError, match=r"(?i)nan"):
        trainer.train()
    assert checkpoints(tmp_path) == [2]


def test_nan_weights_are_not_saved_on_sigterm(tmp_path, sigterm):
    options = SHORT | {"enable_jit_checkpoint": True, "save_total_limit": 1}
    trainer = sigterm(make_trainer(tmp_path, callbacks=[Accidents(3, action=poison)], **options), 3)
    with pytest.raises(RuntimeError, match="NaN"):
        trainer.train()
    assert checkpoints(tmp_path) == [2]


@pytest.mark.parametrize("by", ["SIGTERM", "callback"])
def test_a_stop_in_the_step_of_a_rollback_is_obeyed(tmp_path, sigterm, by):
    trainer = make_trainer(tmp_path, callbacks=[Accidents(3, action=poison)], enable_jit_checkpoint=True, **ROLLING)
    if by == "SIGTERM":
        sigterm(trainer, 3)
    else:
        trainer.add_callback(At(3, lambda control: setattr(control, "should_training_stop", True)))
    assert trainer.train().global_step == 2
    assert checkpoints(tmp_path) == [2] and weights(trainer).isfinite().all()
    resumed = make_trainer(tmp_path, **ROLLING | {"max_steps": 4})
    resumed.train(True)
    assert logged(resumed, "learning_rate") == [1e-3] * 2 + [5e-4] * 2 and len(rollbacks(resumed)) == 1


def test_early_stopping_forgets_the_abandoned_evaluations(tmp_path):
    """No evaluation beats the first, so stock stops at the third after it, which is that of step 4."""
    options = {"eval_dataset": prompts(4), "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "reward"}
    callbacks = [EarlyStoppingCallback(3, early_stopping_threshold=9)]
    assert train(tmp_path / "stock", stock=True, callbacks=callbacks, **SHORT | options).state.global_step == 4
    callbacks = [EarlyStoppingCallback(3, early_stopping_threshold=9), Accidents(4, action=poison)]
    trainer = train(tmp_path, callbacks=callbacks, **ROLLING | options)
    assert (len(rollbacks(trainer)), trainer.state.global_step) == (1, 4)


@pytest.mark.parametrize("steps", [2, 6], ids=["over a checkpoint of the guard's", "beyond them"])
def test_the_rollbacks_of_an_earlier_run_do_not_touch_a_stock_run_in_its_folder(tmp_path, steps):
    train(tmp_path, callbacks=[Accidents(3, action=poison)], **ROLLING | {"max_steps": 4})
    train(tmp_path, stock=True, **SHORT | {"max_steps": steps})
    for checkpoint in (steps, steps + 1):
        resumed = make_trainer(tmp_path, **ROLLING | {"max_steps": checkpoint + 1})
        resumed.train(str(tmp_path / f"run/checkpoint-{checkpoint}"))
        assert set(logged(resumed, "learning_rate")) == {1e-3} and not rollbacks(resumed)


def test_a_rollback_to_a_checkpoint_of_stock_outlives_a_restart(tmp_path):
    train(tmp_path, stock=True, **SHORT | {"max_steps": 2})
    stop = At(3, lambda control: setattr(control, "should_training_stop", True))
    make_trainer(tmp_path, callbacks=[Accidents(3, action=poison), stop], **ROLLING).train(True)
    (resumed := make_trainer(tmp_path, **ROLLING | {"max_steps": 3})).train(True)
    assert logged(resumed, "learning_rate")[-1] == 5e-4


def test_rollbacks_are_refused_with_one_epoch_and_a_save_at_its_end(tmp_path):
    options = {"max_rollbacks": 1, "save_strategy": "epoch", "train_dataset": prompts(4), "max_steps": -1}
    with pytest.raises(ValueError, match=r"max_rollbacks.*one epoch"):
        train(tmp_path, num_train_epochs=1, **options)
    assert train(tmp_path, num_train_epochs=2, **options).state.global_step == 2


@pytest.mark.parametrize("accidents", [(3, 5), (3, 4)], ids=["to two checkpoints", "to the same"])
def test_each_of_two_rollbacks_is_told_once_and_shown_with_its_own_rollouts(tmp_path, capsys, accidents):
    train(tmp_path, callbacks=[Accidents(*accidents, action=poison)], **ROLLING)
    printed = capsys.readouterr().err
    assert [printed.count(f"This is rollback {number} of 2") for number in (1, 2)] == [1, 1]
    # As if it had been killed a step after its last snapshot.
    snapshot = json.loads((path := tmp_path / "run/guard/snapshot.json").read_text())
    path.write_text(
        json.dumps(snapshot | {"state": "running", "step": 5, "verdict": snapshot["verdict"] | {"step": 5}})
    )
    run = read_run(tmp_path / "run")
    assert str(run.verdict).count("rolled back 2 times") == 1
    issues = issues_of(run.findings, run.verdict)
    moments = RolloutView(run, issues, 10**6, []).moments.values()
    before = {
        each.finding.subject: each.before.rollback for each in moments if each.finding.code == "guard.rolled_back"
    }
    assert before == {"1": 1, "2": 2}


def test_a_rollback_lets_go_of_the_optimizers_state_before_it_loads_another(tmp_path, monkeypatch):
    held, load = [], torch.optim.AdamW.load_state_dict

    def note_and_load(optimizer, stored):
        held.append(len(optimizer.state) if stored["state"] else 0)
        load(optimizer, stored)

    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", note_and_load)
    trainer = train(tmp_path, callbacks=[Accidents(3, action=poison)], **ROLLING | {"max_steps": 4})
    assert held and not any(held)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}
