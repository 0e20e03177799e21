"""Going back to the last good checkpoint inside one call of `train`."""

import pkgutil
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.collapse import SAVING, Accidents, checkpoints, rollbacks
from tests.support.everything import fingerprint
from tests.support.faults import constant
from tests.support.outcomes import from_step, poison
from tests.support.samplers import vllm_trainer
from tests.support.tiny import early_letters, finding, load_model, logged, make_trainer, prompts, train, weights
from trl_grpo_guard import read_run
from trl_grpo_guard.monitor import storage

ROLLING = SAVING | {"max_rollbacks": 2}
RATE = ROLLING["learning_rate"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollback")
    return folder, train(folder, callbacks=[Accidents(23)], **ROLLING)


def test_a_collapse_is_undone_and_the_run_ends_as_planned(saved):
    folder, trainer = saved
    (made,) = rollbacks(trainer)
    assert (made["to_step"], made["steps_lost"]) == (20, made["from_step"] - 20) and made["from_step"] <= 33
    assert logged(trainer, "step") == list(range(1, 41))
    assert logged(trainer, "learning_rate") == [RATE] * 20 + [RATE / 2] * 20
    assert min(logged(trainer, "reward")[20:]) > 0.5 and "The run was rolled back once." in trainer.verdict.notes
    assert "the reward fell from" in trainer.verdict.headline and "was rolled back to step" in trainer.verdict.headline
    assert (trainer.verdict.status, trainer.stopped_by, checkpoints(folder)) == ("ok", None, [40])
    assert logged(trainer, "guard/rollback/steps_run")[-1] == 40 + made["steps_lost"]


def test_the_abandoned_steps_stay_on_record_and_the_samples_are_fresh(saved):
    folder, trainer = saved
    abandoned = storage.read_lines(folder / "run/guard/abandoned/1.jsonl")
    assert [row["step"] for row in abandoned] == list(range(21, rollbacks(trainer)[0]["from_step"] + 1))
    assert abandoned[0]["reward"] != logged(trainer, "reward")[20]
    run = read_run(folder / "run")
    assert [found.code for found in run.findings] == [found.code for found in trainer.findings]
    assert "progress.collapse" in [found.code for found in run.findings] and run.verdict.status == "ok"


STAGES = ["saving.save_rollbacks", "checkpoints.move_aside", "resuming.clear_abandoned", "resuming.scale_rate"]
STAGES += ["session.reseed"]


def test_a_kill_at_any_stage_of_a_rollback_changes_nothing(tmp_path, monkeypatch):
    """A copy of the folder, made as a stage first ends, holds just what SIGKILL would leave there."""
    folder, options = tmp_path / "run", ROLLING | {"max_steps": 32, "save_steps": 2}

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
    whole = outcome(train(tmp_path, callbacks=[Accidents(20)], **options))
    monkeypatch.undo()
    assert len(whole["rollbacks"]) == 1
    for stage in STAGES:
        shutil.rmtree(folder)
        (tmp_path / stage).rename(folder)
        resumed = make_trainer(tmp_path, **options)
        resumed.train(True)
        assert outcome(resumed) == whole, stage


def test_one_more_checkpoint_is_held_for_a_fall_that_has_not_shown_yet(tmp_path):
    held = []
    options = {"save_total_limit": 2, "max_steps": 21, "checks": lambda record: held.append(checkpoints(tmp_path))}
    train(tmp_path, **ROLLING | options)
    assert (held[-1], checkpoints(tmp_path)) == ([10, 15, 20], [20, 21])


def test_non_finite_weights_are_undone(tmp_path):
    trainer = train(tmp_path, callbacks=[Accidents(7, action=poison)], **ROLLING | {"max_steps": 10})
    assert [(made["cause"], made["to_step"]) for made in rollbacks(trainer)] == [("update.non_finite", 5)]
    assert trainer.state.global_step == 10 and torch.isfinite(weights(trainer)).all()


def test_with_none_of_the_count_left_it_stops_and_says_so(tmp_path):
    trainer = make_trainer(tmp_path, callbacks=[Accidents(7, 8, 9, action=poison)], **ROLLING)
    with pytest.raises(RuntimeError, match="inf or NaN"):
        trainer.train()
    assert [made["learning_rate"] for made in rollbacks(trainer)] == [RATE / 2, RATE / 4]
    assert "all 2 of max_rollbacks are used" in finding(trainer, "guard.stopped").message
    assert (trainer.state.global_step, checkpoints(tmp_path)) == (9, [5])


def test_with_no_checkpoint_it_stops_and_says_so(tmp_path):
    trainer = train(tmp_path, callbacks=[Accidents(23)], **ROLLING | {"save_steps": 39})
    assert "no checkpoint to go to" in finding(trainer, "guard.stopped").message
    assert trainer.stopped_by.code == "progress.collapse"


def test_an_outage_saves_and_stops(tmp_path):
    trainer = train(tmp_path, reward_funcs=from_step(18, constant(0.0)), **ROLLING)
    assert (trainer.stopped_by.code, rollbacks(trainer)) == ("reward.outage", [])
    assert checkpoints(tmp_path) == sorted({15, trainer.state.global_step // 5 * 5, trainer.state.global_step})


def test_hacking_saves_and_stops(tmp_path):
    def opposite(**columns):
        return [1 - score for score in early_letters(**columns)]

    shadow = {"shadow_dataset": prompts(96).select(range(32, 96)), "shadow_reward_funcs": opposite, "shadow_steps": 2}
    trainer = train(tmp_path, **ROLLING | shadow)
    assert "would not cure" in finding(trainer, "guard.stopped").message
    saved = Path(finding(trainer, "guard.stopped").evidence["checkpoint"])
    assert not rollbacks(trainer) and trainer.state.global_step < 40 and (saved / "model.safetensors").exists()


def test_a_healthy_run_trains_as_stock_does(tmp_path):
    guarded, stock = train(tmp_path / "guarded", **ROLLING), train(tmp_path / "stock", stock=True, **SAVING)
    assert torch.equal(weights(guarded), weights(stock))
    assert checkpoints(tmp_path / "guarded") == checkpoints(tmp_path / "stock")


@pytest.mark.parametrize("options", [{"save_strategy": "no"}, {"save_steps": 40}, {"save_only_model": True}])
def test_it_is_refused_where_there_is_nothing_to_go_back_to(tmp_path, options):
    with pytest.raises(ValueError, match="max_rollbacks"):
        train(tmp_path, **ROLLING | options)


def test_the_count_and_the_rate_survive_a_restart(tmp_path):
    options = ROLLING | {"max_rollbacks": 1, "max_steps": 10}
    train(tmp_path, callbacks=[Accidents(7, action=poison)], **options)
    resumed = make_trainer(tmp_path, callbacks=[Accidents(13, action=poison)], **options | {"max_steps": 15})
    with pytest.raises(RuntimeError, match="inf or NaN"):
        resumed.train(True)
    assert logged(resumed, "learning_rate")[10:12] == [RATE / 2] * 2
    assert (len(rollbacks(resumed)), resumed.stopped_by.code) == (1, "update.non_finite")


def test_vllm_gets_the_restored_weights(tmp_path, monkeypatch):
    trainer = vllm_trainer(tmp_path, monkeypatch, callbacks=[Accidents(23)], **ROLLING | {"max_steps": 35})
    trainer.train()
    assert len(rollbacks(trainer)) == 1 and logged(trainer, "reward")[20] > 0.5
    assert not [found for found in trainer.findings if found.code.startswith("ratio.")]


@pytest.mark.parametrize(
    "options",
    [
        {"group_routing": True, "adaptive_beta": True, "kl_target": 1.0},
        {"num_iterations": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-4},
        {"beta": 0.01, "sync_ref_model": True, "ref_model_sync_steps": 2},
        {"eval_dataset": prompts(8), "eval_strategy": "steps", "eval_steps": 7, "logging_steps": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_it_works_beside_other_features(tmp_path, options):
    trainer = train(tmp_path, callbacks=[Accidents(7, action=poison)], **ROLLING | options | {"max_steps": 12})
    assert (len(rollbacks(trainer)), trainer.state.global_step) == (1, 12)
    assert [found.code for found in trainer.findings if found.is_problem] == ["update.non_finite"]


def test_an_outage_while_the_policy_learns_fast_is_not_rolled_back(tmp_path):
    trainer = train(tmp_path, reward_funcs=from_step(22, constant(0.0)), **ROLLING)
    assert (trainer.stopped_by.code, rollbacks(trainer)) == ("reward.outage", [])


def test_a_collapse_in_the_last_steps_is_undone(tmp_path):
    trainer = train(tmp_path, callbacks=[Accidents(37)], **ROLLING)
    assert [made["to_step"] for made in rollbacks(trainer)] == [35] and logged(trainer, "reward")[-1] > 0.5


def test_a_rate_given_by_hand_comes_after_earlier_rollbacks_and_before_later_ones(tmp_path):
    options = ROLLING | {"max_steps": 9, "save_total_limit": None}
    train(tmp_path, callbacks=[Accidents(7, action=poison)], **options)
    checkpoint = str(tmp_path / "run/checkpoint-5")
    (ignored := make_trainer(tmp_path, **options | {"learning_rate": 1e-5})).train(checkpoint)
    assert finding(ignored, "resume.ignored").summary == f"its peak is {RATE / 2}."
    for accidents, rate in [((), 1e-4), ((7,), 5e-5)]:
        callbacks = [Accidents(*accidents, action=poison)]
        (resumed := make_trainer(tmp_path, resume_learning_rate=1e-4, callbacks=callbacks, **options)).train(checkpoint)
        assert logged(resumed, "learning_rate")[-1] == pytest.approx(rate)


def test_the_floor_of_a_users_own_schedule_is_lowered_too(tmp_path):
    optimizer = torch.optim.AdamW((model := load_model()).parameters(), lr=3e-3)
    own = {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 2e-3))}
    trainer = train(tmp_path, callbacks=[Accidents(7, action=poison)], **ROLLING | own | {"max_steps": 11})
    assert logged(trainer, "learning_rate")[-1] == pytest.approx(1e-3)
