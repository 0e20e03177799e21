"""The meter on the gradients and the steering of the rate, in real runs whose true score is known exactly."""

import functools
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from torch.optim import lr_scheduler
from transformers import TrainerCallback
from trl import RLOOConfig, RLOOTrainer

from tests.support.collapse import QUICK, SAVING, Accidents, rollbacks
from tests.support.exact import SLOW, TASK, score, starts_early
from tests.support.faults import small
from tests.support.records import facts, full, judge
from tests.support.tiny import (
    finding,
    link,
    load_model,
    logged,
    make_tokenizer,
    make_trainer,
    problems,
    prompts,
    train,
    weights,
)
from trl_grpo_guard import GuardCallback
from trl_grpo_guard.monitor import keys
from trl_grpo_guard.monitor.history import History, Meter
from trl_grpo_guard.monitor.records import Agreement, TeachingEvidence
from trl_grpo_guard.monitor.steering import next_rate
from trl_grpo_guard.stats import Running
from trl_grpo_guard.trainer import gradients

pytestmark = pytest.mark.tiny(share_prefixes=False)


def coin(prompts, completion_ids, trainer_state, **_):
    """Tossed anew at each step, so there is nothing to learn. Within a step, equal rollouts get equal rewards."""
    rollouts = zip(prompts, completion_ids, strict=True)
    return [float(random.Random(f"{trainer_state.global_step} {each}").random() < 0.5) for each in rollouts]


def true_gain(trainer):
    return score(trainer.model) - score(load_model())


def replayed(recorded_run, key):
    return [metrics[key] for metrics in recorded_run.metrics if key in metrics]


def run(tmp_path, **options):
    """The trainer, and what the run truly gained."""
    trainer = make_trainer(tmp_path, **{"reward_funcs": starts_early} | options)
    start = score(trainer.model)
    trainer.train()
    return trainer, score(trainer.model) - start


# These change what the trainer measures. Each is a factor of the estimate, so one run can have several.
SETTINGS = {
    "clipped, warming up and accumulated": {
        "max_grad_norm": 0.01,
        "lr_scheduler_type": "linear",
        "warmup_steps": 10,
        "per_device_train_batch_size": 32,
        "gradient_accumulation_steps": 2,
        "max_steps": 18,
        "loss_type": "bnpo",
        "save_strategy": "steps",
        "save_steps": 12,
    },
    "used twice": {"num_iterations": 2, "max_steps": 40, "loss_type": "sapo"},
    "LoRA, split over steps": {
        "peft_config": LoraConfig(target_modules="all-linear"),
        "steps_per_generation": 2,
        "per_device_train_batch_size": 32,
        "max_completion_length": 1,
        "max_steps": 35,
    },
}
# These change only how the check turns a drop of the loss into reward.
OBJECTIVES = {
    "grpo": {"loss_type": "grpo", "scale_rewards": "none"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "batch"},
    "luspo": {"loss_type": "luspo", "importance_sampling_level": "sequence"},
    "other terms": {"loss_type": "cispo", "epsilon_high": 0.2, "beta": 0.1, "entropy_coef": 0.01},
    "routing": {"group_routing": True, "prompt_selection": "uniform"},
    "other units": {"reward_weights": [1000.0], "scale_rewards": "none"},
}


@pytest.fixture(scope="module")
def crawl_with(tmp_path_factory):
    """Trains each of `SETTINGS` once, for all tests that ask."""
    return functools.cache(lambda name: run(tmp_path_factory.mktemp("crawl"), **SLOW | small(3) | SETTINGS[name]))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_crawl_is_named_with_its_true_gain(crawl_with, name):
    trainer, gain = crawl_with(name)
    assert trainer.verdict.lead == "progress.slow" and not trainer.verdict.is_healthy
    assert 0.6 < logged(trainer, "guard/learning/gain")[-1] / gain < 1.6
    assert logged(trainer, "guard/learning/evidence")[-1] > 3


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_gain_is_in_units_of_the_reward_under_any_objective(replay, name):
    options = SLOW | OBJECTIVES[name] | {"reward_funcs": starts_early}
    crawled = replay(f"crawl under {name}", lambda: options, true_gain)
    assert crawled.verdict.lead == "progress.slow" and not crawled.verdict.is_healthy
    estimate = finding(crawled, "progress.slow").evidence["gain_in_100_steps"] * options["max_steps"] / 100
    assert estimate == pytest.approx(crawled.truth * options.get("reward_weights", [1])[0], rel=0.35)


def one_row_in_four(completion_ids, earns, **_):
    return [reward * can_earn for reward, can_earn in zip(starts_early(completion_ids), earns, strict=True)]


def routed(**routing):
    options = SLOW | {"train_dataset": prompts(earns=lambda row: row % 4 == 0), "reward_funcs": one_row_in_four}
    return options | routing | {"group_routing": True, "max_steps": 40, "max_completion_length": 1}


def gain_of_the_dataset(trainer):
    start = load_model(num_hidden_layers=trainer.model.config.num_hidden_layers)
    return (score(trainer.model, every=4) - score(start, every=4)) / 4


def test_the_gain_is_that_of_the_whole_dataset_where_routing_passes_over_rows(tmp_path):
    trainer = train(tmp_path, **routed(task_column="earns") | small(1) | {"max_steps": 24})
    assert 0.6 < logged(trainer, "guard/learning/gain")[-1] / gain_of_the_dataset(trainer) < 1.6


def test_the_gain_is_that_of_the_whole_dataset_where_routing_drops_groups(replay):
    options = routed(prompt_selection="uniform", refill_rounds=0)
    dropping = replay("crawl with dropped groups", lambda: options, gain_of_the_dataset)
    assert 0.6 < replayed(dropping, "learning/gain")[-1] / dropping.truth < 1.6


def test_what_stages_gain_is_not_given_as_the_tasks_gain(tmp_path):
    options = SLOW | {"train_dataset": prompts(earns=[False] * 32, task=["one"] * 32), "task_column": "task"}
    options |= {"reward_funcs": one_row_in_four, "stage_func": lambda row: [{"earns": True}], "group_routing": True}
    options |= {"save_strategy": "steps", "save_steps": 3, "max_steps": 5, "adaptive_learning_rate": True}
    options |= small(1) | {"per_device_train_batch_size": 32}
    train(tmp_path, **options)
    trainer = make_trainer(tmp_path, **options)
    trainer.train(str(tmp_path / "run/checkpoint-3"))
    assert logged(trainer, "guard/learning/evidence")[-1] and not logged(trainer, "guard/learning/gain")


@pytest.mark.parametrize("solutions", [0, 4])
def test_once_solutions_were_taught_no_gain_is_quoted(solutions):
    run, agreements = facts(), [Agreement(1e-7, 1e-6, 1e-5, 1e-5)]
    records = [full(run, step, [[1.0, 0.0] * 2] * 4, agreements=agreements) for step in range(1, 21)]
    records[0] = replace(records[0], agreements=[], teaching=TeachingEvidence(solutions))
    monitor = judge(run, records)
    slow, progress = finding(monitor, "progress.slow"), monitor.judge(True).links[0]
    assert ("of reward" in slow.message) == ("forecast" in slow.evidence) == (not solutions)
    assert not solutions or "gain" not in f"{slow} {progress}"


def crawl(replay, seed):
    options = SLOW | {"reward_funcs": starts_early, "max_steps": 100, "per_device_train_batch_size": 32, "seed": seed}
    return replay(f"crawl with seed {seed}", lambda: options, true_gain)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_an_early_forecast_holds_the_true_gain_of_a_hundred_steps(replay, seed):
    crawled = crawl(replay, seed)
    slow = finding(crawled, "progress.slow")
    low, _, high = slow.evidence["forecast"]
    assert slow.step <= 25
    assert 0 < low < crawled.truth < high


def test_the_rate_that_a_crawl_is_told_to_use_learns_in_a_fifth_of_the_steps(tmp_path, replay):
    crawled = crawl(replay, 1)
    options = TASK | {"per_device_train_batch_size": 32, "max_steps": 20}  # as in the crawl
    cured, gain = run(tmp_path, **options, learning_rate=finding(crawled, "progress.slow").evidence["learning_rate"])
    assert gain > 10 * crawled.truth and cured.verdict.is_healthy


def test_the_callback_measures_the_same_and_changes_no_weight(tmp_path, crawl_with):
    """It gets five steps with each log. The next test logs every step."""
    guarded, gain = crawl_with("used twice")
    callback = GuardCallback()
    options = SLOW | small(3) | SETTINGS["used twice"]
    stock, _ = run(tmp_path, **options, logging_steps=5, stock=True, callbacks=[callback])
    assert 0.6 < finding(callback, "progress.slow").evidence["gain_in_100_steps"] * 0.4 / gain < 1.6
    assert torch.equal(weights(stock), weights(guarded))


def test_the_callback_knows_the_units_of_rloo(tmp_path):
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    options = SLOW | quiet | {"max_steps": 18}
    args = RLOOConfig(str(tmp_path), **options, beta=0.0, lr_scheduler_type="constant", logging_steps=1)
    model, callback = load_model(num_hidden_layers=1), GuardCallback()
    start = score(model)
    RLOOTrainer(model, starts_early, args, prompts(), processing_class=make_tokenizer(), callbacks=[callback]).train()
    gain = score(model.eval()) - start
    assert 0.6 < finding(callback, "progress.slow").evidence["gain_in_100_steps"] * 0.18 / gain < 1.6


COIN = {"reward_funcs": coin, "max_completion_length": 3, "max_steps": 40, "learning_rate": 1e-5}


def assert_nothing_is_learned(watcher):
    assert link(watcher, "progress").status == "not checked" and "gradients show" not in watcher.verdict.headline
    assert problems(watcher) == set()


def test_a_coin_is_not_learned_from_a_stale_batch(tmp_path):
    """A batch agrees with the update that it made. In a log of several steps, nothing shows which were reused."""
    callback = GuardCallback()
    train(tmp_path, **COIN | small(1), num_iterations=2, logging_steps=4, stock=True, callbacks=[callback])
    assert_nothing_is_learned(callback)


def test_a_coin_is_not_learned_from_another_term(replay):
    assert_nothing_is_learned(replay("a coin with an entropy bonus", lambda: COIN | {"entropy_coef": 0.2}))


def test_a_coin_has_no_direction(tmp_path):
    class StopOnceNamed(TrainerCallback):
        """Where the coin happens to lean one way, it takes more than 60 batches to rule a direction out."""

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step >= 60 and "progress.no_direction" in problems(trainer)

    trainer = make_trainer(tmp_path, **COIN | {"max_steps": 100, "learning_rate": 1e-6}, callbacks=[StopOnceNamed()])
    trainer.train()
    assert problems(trainer) == {"progress.no_direction", "progress.stalled"}


def test_an_overshoot_is_named_and_the_advice_helps(tmp_path, replay):
    options = TASK | {"per_device_train_batch_size": 16, "reward_funcs": keeps_its_words(), "max_steps": 12}
    wild = replay("overshoot", lambda: options | {"learning_rate": 0.05})
    tamed = train(tmp_path, **options, learning_rate=finding(wild, "update.overshoot").evidence["learning_rate"])
    assert sum(logged(tamed, "reward")[-5:]) > sum(wild.rewards[-5:])
    assert not problems(tamed)


def keeps_its_words():
    """A reward at which the model is good from the start, so that there is something to lose."""
    start, tokenizer = load_model(), make_tokenizer()

    @torch.no_grad()
    def likely(prompts, completion_ids, **_):
        logits = start(**tokenizer(prompts, return_tensors="pt", padding=True)).logits[:, -1]
        return [row[ids[0]].item() for row, ids in zip(logits.softmax(-1), completion_ids, strict=True)]

    return likely


def test_a_win_rate_learns_though_its_mean_cannot_move(replay):
    def wins(completion_ids, **_):
        groups = torch.tensor(starts_early(completion_ids)).reshape(-1, 8, 1)
        return ((groups - groups.mT).sign().mean(2) / 2 + 0.5).flatten().tolist()

    ranked = replay(
        "win rate", lambda: TASK | {"reward_funcs": wins, "max_steps": 70, "learning_rate": 3e-3}, true_gain
    )
    assert ranked.truth > 0.6 and ranked.verdict.is_healthy and "by the gradients" in ranked.verdict.headline
    assert "The mean reward cannot tell" in finding(ranked, "signal.weak").summary


def test_what_cannot_be_measured_is_not_checked(tmp_path):
    trainer = train(tmp_path, use_adaptive_entropy=True, **small(2))
    assert "gradients were not checked" in trainer.verdict.headline and not logged(trainer, "guard/learning/gain")
    with pytest.raises(ValueError, match="adaptive_learning_rate needs the gradients"):
        train(tmp_path, use_adaptive_entropy=True, adaptive_learning_rate=True)


def test_a_resume_keeps_the_evidence(tmp_path, crawl_with):
    name = "clipped, warming up and accumulated"
    whole, _ = crawl_with(name)
    resumed = make_trainer(tmp_path, reward_funcs=starts_early, **SLOW | small(3) | SETTINGS[name])
    resumed.train(f"{whole.args.output_dir}/checkpoint-12")
    assert problems(resumed) == {"progress.slow"}
    assert logged(resumed, "guard/learning/gain")[-1] == pytest.approx(
        logged(whole, "guard/learning/gain")[-1], rel=0.2
    )


def agreement_of(model, optimizer, steps=3, scale=1.0):
    """The meter's reading of the latest update, and the truth from whole copies."""
    meter, noise = gradients.GradientMeter(optimizer), torch.Generator().manual_seed(0)
    pull = [torch.randn(each.shape, generator=noise) for each in model.parameters()]
    then = []
    for _ in range(steps):
        meter.step_begins(is_fresh=True)
        for each, towards in zip(model.parameters(), pull, strict=True):
            each.grad = (scale * (towards + torch.randn(each.shape, generator=noise))).to(each.dtype)
        now = [each.detach().double().clone() for each in model.parameters()]
        read = gradients.agreement(meter.before_update().read(), meter.pending())
        if read:
            truth = -sum(
                (p.grad * (new - old)).sum() for p, new, old in zip(model.parameters(), now, then, strict=True)
            )
        optimizer.step()
        changed, then = gradients.changed_share(meter.after_update().read(), 1, 1), now
        optimizer.zero_grad()
    return SimpleNamespace(drop=read[0].drop, truth=float(truth), changed=changed, meter=meter)


def test_a_sample_of_bounded_size_stands_for_all_weights(monkeypatch):
    monkeypatch.setattr(gradients, "_FEWEST", 4096)
    monkeypatch.setattr(gradients, "_MOST", 4096)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    found = agreement_of(model, torch.optim.AdamW(model.parameters(), 1e-4))
    assert found.drop == pytest.approx(found.truth, rel=0.1)
    assert max(each.numel() for each in vars(found.meter).values() if isinstance(each, torch.Tensor)) <= 4096


def test_what_kahan_summation_holds_back_is_not_lost():
    class Kahan(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                rest = self.state[each].setdefault("kahan_comp", torch.zeros_like(each))
                rest -= self.defaults["lr"] * each.grad
                before = each.clone()
                each += rest
                rest += before - each

    plain, kahan = (torch.nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(2))
    assert agreement_of(plain, torch.optim.SGD(plain.parameters(), 1e-6)).changed < 0.05
    found = agreement_of(kahan, Kahan(kahan.parameters(), 1e-6))
    assert found.changed > 0.9 and found.drop == pytest.approx(65 * 64 * 1e-6, rel=0.2)


def test_updates_that_bf16_mostly_rounds_away_are_named(tmp_path):
    trainer = train(tmp_path, model=load_model(dtype=torch.bfloat16), learning_rate=1e-4, max_steps=1)
    assert 0.05 < finding(trainer, "update.no_effect").evidence["changed_share"] < 0.3
    assert link(trainer, "updates").status != "ok"


STEERED = TASK | {"adaptive_learning_rate": True, "max_steps": 50, "per_device_train_batch_size": 32}


@pytest.mark.parametrize(
    "options",
    [
        {
            "learning_rate": 0.1,
            "lr_scheduler_type": "cosine",
            "warmup_steps": 5,
            "adaptive_beta": True,
            "kl_target": 2.0,
        },
        {"learning_rate": 1e-6, "group_routing": True, "prompt_selection": "uniform"},
    ],
)
def test_the_steering_finds_a_rate_that_learns(tmp_path, options):
    trainer, gain = run(tmp_path, **STEERED | options)
    found = float(str(trainer.verdict).rpartition("learning_rate=")[2].rstrip("."))
    assert gain > 0.5 and 1e-4 < found < 2e-2
    assert problems(trainer) == set()
    if "warmup_steps" in options:
        assert logged(trainer, "learning_rate")[-1] < logged(trainer, "guard/learning/rate")[-1] / 50


def test_the_steering_climbs_out_of_rounding(tmp_path):
    options = STEERED | small(1) | {"model": load_model(dtype=torch.bfloat16, num_hidden_layers=1)}
    _, gain = run(tmp_path, **options, learning_rate=1e-9)
    assert gain > 0.2


@pytest.mark.parametrize("given", [1e-6, 1e-4])
def test_with_nothing_to_learn_the_rate_is_the_users_own(replay, given):
    options = STEERED | {"max_steps": 25, "reward_funcs": coin, "learning_rate": given}
    steered = replay(f"a steered coin at {given}", lambda: options)
    assert replayed(steered, "learning/rate")[5:] == pytest.approx([given] * 19)
    assert "found no rate" in str(steered.verdict)


@pytest.mark.parametrize(
    "options", [{"optim": "adafactor"}, {"group_routing": True, "prompt_selection": "uniform", "refill_rounds": 0}]
)
def test_a_tie_is_not_taken_for_rounding_and_the_next_batch_judges_in_its_place(tmp_path, options):
    def is_odd(completion_ids, earns, **_):
        return [float(ids[0] % 2) * each for ids, each in zip(completion_ids, earns, strict=True)]

    rows = {"train_dataset": prompts(earns=lambda row: row % 4 == 0), "shuffle_dataset": False}
    options = STEERED | rows | options | {"per_device_train_batch_size": 8, "max_steps": 22, "learning_rate": 1e-4}
    rates = logged(train(tmp_path, **options | small(1), reward_funcs=is_odd), "guard/learning/rate")
    assert rates[:3] == pytest.approx([1e-4 / 32] * 3)
    assert max(rates) == rates[-1] == pytest.approx(1e-4)


def good_rate(momentum, distances):
    """After batches that each judge an update of 1 at a rate of 1. Ties come between them, with the other distances."""
    run, agreements = facts(), []
    for sign in (1, -1) * 4:
        agreements += [Agreement(0.0, distance, 1.0, 1.0, momentum=momentum) for distance in distances[:-1]]
        agreements += [Agreement(sign * distances[-1], distances[-1], 1.0, 1.0, momentum=momentum)]
    records = (full(run, step, [[1.0, 0.0] * 2] * 4, agreements=[each]) for step, each in enumerate(agreements, 1))
    return judge(run, records).history.meter.good_rate


def test_the_good_rate_goes_by_all_that_a_batch_moves():
    usual = good_rate(0.9, [1.0])
    assert good_rate(0.0, [1.0]) / usual == pytest.approx(19**0.5)
    assert good_rate(0.9, [4.0, 2.0, 2.0, 1.0]) / usual == pytest.approx(1 / 5)


@pytest.mark.parametrize(("given", "reached"), [(0.5, 0.5), (1.9, 1.9), (2.5, 1.6), (100, 1)])
def test_until_batches_agree_a_sound_rate_is_kept_and_a_wild_one_gives_way(given, reached):
    history = History(facts())
    history.meter = Meter(peak=1.0, movements=Running(weight=1, squares=0.07**2 / 2))  # Its good rate is 1.
    history.notes[keys.GIVEN_RATE] = given
    assert next_rate(history, lowered=1.0) == pytest.approx(reached)


def sparse(optim):
    options = TASK | {"train_dataset": prompts(earns=lambda row: row % 4 == 0), "reward_funcs": one_row_in_four}
    options |= {"per_device_train_batch_size": 8, "max_completion_length": 1, "max_steps": 40}
    return options | {"optim": optim, "adaptive_learning_rate": True}


def test_on_a_sparse_reward_steering_does_not_cut_a_sound_rate(tmp_path, replay):
    with_no_momentum = train(tmp_path / "adafactor", **sparse("adafactor"))
    assert logged(with_no_momentum, "guard/learning/rate")[-8:] == pytest.approx([1e-3] * 8)
    with_adam = replay("steered on a sparse reward", lambda: sparse("adamw_torch"))
    assert replayed(with_adam, "learning/rate")[-8:] == pytest.approx([1e-3] * 8)


def test_a_steered_run_resumes_to_the_same_weights(tmp_path):
    options = STEERED | small(1) | {"reward_funcs": starts_early}
    options |= {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    whole, resumed = train(tmp_path, **options), make_trainer(tmp_path, **options)
    resumed.train(str(tmp_path / "run/checkpoint-3"))
    assert torch.equal(weights(resumed), weights(whole))


def test_a_steered_run_that_collapses_is_given_one_rate_to_try(replay):
    options = SAVING | {"max_steps": 32, "adaptive_learning_rate": True, "callbacks": [Accidents(23)]}
    collapsed = replay("a steered collapse", lambda: options, lambda trainer: max(logged(trainer, "learning_rate")))
    fix = finding(collapsed, "progress.collapse").fix
    assert float(re.search(r"learning_rate=(\S+) and adaptive_learning_rate=False", fix)[1]) < collapsed.truth / 2
    assert "for the next run" not in str(collapsed.verdict)


SCHEDULES = {
    "one cycle": lambda optimizer, peak: lr_scheduler.OneCycleLR(optimizer, peak, total_steps=300),
    "cyclic": lambda optimizer, peak: lr_scheduler.CyclicLR(optimizer, peak / 100, peak, step_size_up=300),
}


def scheduled(name, peak):
    model = load_model()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizers = optimizer, SCHEDULES[name](optimizer, peak)
    return TASK | {"max_steps": 14, "model": model, "optimizers": optimizers, "reward_funcs": starts_early}


def early_advice(watcher):
    return [each.fix for each in watcher.findings if each.code == "progress.slow" and each.step < 14]


def test_a_schedule_of_the_users_own_is_judged_by_its_peak(tmp_path):
    (fix,) = early_advice(train(tmp_path, **scheduled("one cycle", 1e-5) | {"max_completion_length": 1}))
    assert "(now 1e-5)" in fix


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_low_start_of_a_sound_schedule_is_no_crawl(replay, name):
    assert early_advice(replay(f"a {name} schedule", lambda: scheduled(name, 1e-3))) == []


def test_the_steered_rate_outlasts_a_resume_and_stays_down_after_a_rollback(tmp_path):
    options = QUICK | small(3) | {"adaptive_learning_rate": True, "max_rollbacks": 1, "rollback_lr_factor": 0.01}
    trainer = train(tmp_path, **options | {"max_steps": 28}, callbacks=[Accidents(17)])
    rates = logged(trainer, "guard/learning/rate")
    assert len(rollbacks(trainer)) == 1 and max(rates[17:]) < max(rates[:14]) / 10
    assert "resume.ignored" not in {each.code for each in trainer.findings}
