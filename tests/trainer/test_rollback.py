"""Going back to the last good checkpoint inside one call of `train`."""

import pkgutil
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.collapse import QUICK, SAVING, Accidents, checkpoints, rollbacks
from tests.support.everything import fingerprint
from tests.support.faults import constant
from tests.support.outcomes import from_step, poison
from tests.support.samplers import vllm_trainer
from tests.support.tiny import (
    early_letters,
    finding,
    load_model,
    logged,
    make_trainer,
    model_folder,
    prompts,
    train,
    weights,
)
from trl_grpo_guard import read_run
from trl_grpo_guard.monitor import storage

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)
ROLLING = QUICK | {"max_rollbacks": 2}
# Weights that turn NaN are undone at once, so such a run can be short.
SHORT = ROLLING | {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 16}
RATE = ROLLING["learning_rate"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It has two layers and the lower rate. A quick run soon writes one text for all prompts, and is not healthy."""
    folder = tmp_path_factory.mktemp("rollback")
    options = SAVING | {"model": model_folder(), "max_rollbacks": 2, "share_prefixes": True}
    return folder, train(folder, callbacks=[Accidents(23)], **options)


def test_a_collapse_is_undone_and_the_run_ends_as_planned(saved):
    folder, trainer = saved
    (made,) = rollbacks(trainer)
    assert (made["to_step"], made["steps_lost"]) == (20, made["from_step"] - 20) and made["from_step"] <= 33
    assert logged(trainer, "step") == list(range(1, 41))
    assert logged(trainer, "learning_rate") == [3e-3] * 20 + [1.5e-3] * 20
    assert min(logged(trainer, "reward")[20:]) > 0.5 and "The run was rolled back once." in trainer.verdict.notes
    assert "the reward fell from" in trainer.verdict.headline and "was rolled back to step" in trainer.verdict.headline
    assert (trainer.verdict.status, trainer.stopped_by, checkpoints(folder)) == ("ok", None, [40])
    assert logged(trainer, "guard/rollback/steps_run")[-1] == 40 + made["steps_lost"]


def test_the_abandoned_steps_stay_on_record_and_the_samples_are_fresh(saved):
    folder, trainer = saved
    abandoned = storage.read_lines(folder / "run/guard/abandoned/1.jsonl")
    assert [row["step"] for row in abandoned] == list(range(21, rollbacks(trainer)[0]["from_step"] + 1))
    assert abandoned[0]["entropy"] != logged(trainer, "entropy")[20]
    run = read_run(folder / "run")
    assert [found.code for found in run.findings] == [found.code for found in trainer.findings]
    assert "progress.collapse" in [found.code for found in run.findings] and run.verdict.status == "ok"


STAGES = ["saving.save_rollbacks", "resuming.move_aside", "resuming._clear_abandoned", "resuming.scale_rate"]
STAGES += ["session.reseed"]


def test_a_collapse_in_the_last_steps_is_undone_and_a_kill_at_any_stage_of_that_changes_nothing(tmp_path, monkeypatch):
    """A copy of the folder, made as a stage first ends, holds just what SIGKILL would leave there."""
    folder, options = tmp_path / "run", ROLLING | {"max_steps": 16, "save_steps": 2}

    def copy_after(stage):
        function = pkgutil.resolve_name(f"trl_grpo_guard.trainer.{stage}")

        def call_and_copy(*args):
            result = function(*args)
            if not (tmp_path / stage).exists():
                shutil.copytree(folder, tmp_path / stage)
            return result

        monkeypatch.setattr(f"trl_grpo_guard.trainer.{stage}", call_and_copy)

    def outcome(trainer):
        return {
            "weights": fingerprint(trainer),
            "rates": logged(trainer, "learning_rate"),
            "rollbacks": [(made["from_step"], made["to_step"]) for made in rollbacks(trainer)],
            "findings": [line["code"] for line in storage.read_lines(folder / "guard/findings.jsonl")],
            "abandoned": len(storage.read_lines(folder / "guard/abandoned/1.jsonl")),
        }

    for stage in STAGES:
        copy_after(stage)
    trainer = train(tmp_path, callbacks=[Accidents(13)], **options)
    monkeypatch.undo()
    whole = outcome(trainer)
    assert whole["rollbacks"] == [(16, 12)] and logged(trainer, "reward")[-1] > 0.5
    for stage in STAGES:
        shutil.rmtree(folder)
        (tmp_path / stage).rename(folder)
        resumed = make_trainer(tmp_path, **options)
        resumed.train(True)
        assert outcome(resumed) == whole, stage


def test_one_more_checkpoint_is_held_for_a_fall_that_has_not_shown_yet(tmp_path):
    held = []
    options = {"save_total_limit": 2, "max_steps": 9, "checks": lambda record: held.append(checkpoints(tmp_path))}
    train(tmp_path, **SHORT | options)
    assert (held[-1], checkpoints(tmp_path)) == ([4, 6, 8], [8, 9])


def test_with_none_of_the_count_left_it_stops_and_says_so(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[Accidents(3, 3, 4, action=poison)], **SHORT | {"max_steps": 6})
    with pytest.raises(RuntimeError, match="inf or NaN"):
        trainer.train()
    assert [made["learning_rate"] for made in rollbacks(trainer)] == [RATE / 2, RATE / 4]
    assert "all 2 of max_rollbacks are used" in finding(trainer, "guard.stopped").message
    assert (trainer.state.global_step, checkpoints(tmp_path)) == (4, [2])


def test_with_no_checkpoint_it_stops_and_says_so(tmp_path):
    trainer = train(tmp_path, callbacks=[Accidents(13)], **ROLLING | {"save_steps": 24})
    assert "no checkpoint to go to" in finding(trainer, "guard.stopped").message
    assert trainer.stopped_by.code == "progress.collapse"


def test_an_outage_while_the_policy_learns_fast_is_not_rolled_back_but_saves_and_stops(tmp_path):
    trainer = train(tmp_path, reward_funcs=from_step(13, constant(0.0)), **ROLLING)
    assert (trainer.stopped_by.code, rollbacks(trainer)) == ("reward.outage", [])
    assert checkpoints(tmp_path) == sorted({10, trainer.state.global_step // 5 * 5, trainer.state.global_step})


def test_hacking_saves_and_stops(tmp_path):
    def opposite(**columns):
        return [1 - score for score in early_letters(**columns)]

    shadow = {"shadow_dataset": prompts(96).select(range(32, 96)), "shadow_reward_funcs": opposite, "shadow_steps": 2}
    trainer = train(tmp_path, **ROLLING | shadow)
    assert "would not cure" in finding(trainer, "guard.stopped").message
    saved = Path(finding(trainer, "guard.stopped").evidence["checkpoint"])
    assert not rollbacks(trainer) and trainer.state.global_step < 25 and (saved / "model.safetensors").exists()


def test_a_healthy_run_trains_as_stock_does(tmp_path):
    """It lasts longer than the runs above take to collapse and be rolled back."""
    options = QUICK | {"max_steps": 17}
    guarded = train(tmp_path / "guarded", max_rollbacks=2, **options)
    stock = train(tmp_path / "stock", stock=True, **options)
    assert torch.equal(weights(guarded), weights(stock))
    assert checkpoints(tmp_path / "guarded") == checkpoints(tmp_path / "stock")


@pytest.mark.parametrize("options", [{"save_strategy": "no"}, {"save_steps": 25}, {"save_only_model": True}])
def test_it_is_refused_where_there_is_nothing_to_go_back_to(tmp_path, options):
    with pytest.raises(ValueError, match="max_rollbacks"):
        train(tmp_path, **ROLLING | options)


def test_the_count_and_the_rate_survive_a_restart(tmp_path):
    options = SHORT | {"max_rollbacks": 1}
    train(tmp_path, callbacks=[Accidents(3, action=poison)], **options)
    resumed = make_trainer(tmp_path, callbacks=[Accidents(6, action=poison)], **options | {"max_steps": 8})
    with pytest.raises(RuntimeError, match="inf or NaN"):
        resumed.train(True)
    assert logged(resumed, "learning_rate")[4:6] == [RATE / 2] * 2
    assert (len(rollbacks(resumed)), resumed.stopped_by.code) == (1, "update.non_finite")


def test_vllm_gets_the_restored_weights(tmp_path, monkeypatch):
    """It samples step 4 from ruined weights, which earn nothing."""
    callbacks = [Accidents(3), Accidents(4, action=poison)]
    trainer = vllm_trainer(tmp_path, monkeypatch, callbacks=callbacks, **SHORT)
    trainer.train()
    assert [row["reward"] > 0 for row in storage.read_lines(tmp_path / "run/guard/abandoned/1.jsonl")] == [True, False]
    assert len(rollbacks(trainer)) == 1 and min(logged(trainer, "reward")) > 0
    assert not [found for found in trainer.findings if found.code.startswith("ratio.")]


@pytest.mark.parametrize(
    "options",
    [
        {"group_routing": True, "adaptive_beta": True, "kl_target": 1.0},
        {"num_iterations": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-4},
        {"beta": 0.01, "sync_ref_model": True, "ref_model_sync_steps": 2}
        | {"eval_dataset": prompts(8), "eval_strategy": "steps", "eval_steps": 5, "logging_steps": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_non_finite_weights_are_undone_beside_other_features(tmp_path, options):
    options = SHORT | {"max_steps": 6, "save_steps": 3} | options
    trainer = train(tmp_path, callbacks=[Accidents(5, action=poison)], **options)
    assert [(made["cause"], made["to_step"]) for made in rollbacks(trainer)] == [("update.non_finite", 3)]
    assert trainer.state.global_step == 6 and torch.isfinite(weights(trainer)).all()
    assert [found.code for found in trainer.findings if found.is_problem] == ["update.non_finite"]


def test_a_rate_given_by_hand_comes_after_earlier_rollbacks_and_before_later_ones(tmp_path):
    options, checkpoint = SHORT | {"save_total_limit": None}, str(tmp_path / "run/checkpoint-2")
    train(tmp_path, callbacks=[Accidents(3, action=poison)], **options)
    ignored = make_trainer(tmp_path, **options | {"learning_rate": 1e-5})
    ignored.train(checkpoint)
    assert finding(ignored, "resume.ignored").summary == f"its peak is {RATE / 2}."
    for accidents, rate in [((), 1e-4), ((3,), 5e-5)]:
        callbacks = [Accidents(*accidents, action=poison)]
        resumed = make_trainer(tmp_path, resume_learning_rate=1e-4, callbacks=callbacks, **options)
        resumed.train(checkpoint)
        assert logged(resumed, "learning_rate")[-1] == pytest.approx(rate)


def test_the_floor_of_a_users_own_schedule_is_lowered_too(tmp_path):
    model = load_model(num_hidden_layers=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    own = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3, 2e-3))}
    trainer = train(tmp_path, callbacks=[Accidents(3, action=poison)], **SHORT | own)
    assert logged(trainer, "learning_rate")[-1] == pytest.approx(1e-3)
