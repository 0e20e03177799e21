"""Each fault is planted in a real run, by several routes, and must be named with no wrong cause."""

from contextlib import nullcontext

import pytest

from tests.support.faults import FAULTS, KEEP_DROPOUT, KEEP_PADDING, NEVER, constant, noise, with_generation_config
from tests.support.fixes import as_told, assert_fixes_are_accepted
from tests.support.healthy import HEALTHY
from tests.support.samplers import Rollout
from tests.support.sharing import always_sharing
from tests.support.tiny import finding, logged, make_trainer, model_folder, problems, run, train, weights

pytestmark = pytest.mark.tiny(num_hidden_layers=1)

# The routes that a setting cures. The others need a change to the user's code.
CURED_BY_A_SETTING = {
    "ratio.dropout": ["residual", "attention", "lora", "black box"],
    "ratio.padding": ["unequal prompts", "black box", "bf16"],
    "ratio.temperature": ["generation_kwargs", "black box", "black box ignores it"],
    "ratio.truncated_sampling": ["top_p", "min_p", "the model's own"],
    "ratio.logits_processor": ["repetition_penalty", "min_new_tokens", "the model's own"],
    "ratio.stale_sampler": ["synced now and then"],
    "reference.mismatch": ["policy changed in memory"],
    "mask.empty": ["all truncated"],
}
# These take an update to show.
LATE = ["lora", "overflow in the loss"]


@pytest.mark.parametrize(("code", "route"), [(code, route) for code, routes in FAULTS.items() for route in routes])
def test_a_fault_gets_its_name_and_no_other_and_its_fix_cures_it(tmp_path, code, route):
    """Each code's first route shares prefixes. So do those in bf16, where that decides whether experiments run."""
    is_first = route == next(iter(FAULTS[code]))

    def options():
        usual = {"max_steps": 2 if is_first or route in LATE else 1, "share_prefixes": is_first or "bf16" in route}
        return usual | FAULTS[code][route]()

    with always_sharing() if is_first else nullcontext():
        trainer = run(tmp_path / "before", options())
    # Only its units could tell a reward that is never earned from an idle penalty, so that is a note.
    assert problems(trainer) == {code} - {"reward.constant"}, "\n".join(map(str, trainer.findings))
    found = finding(trainer, code)
    assert found.summary and found.fix
    assert weights(trainer).isfinite().all()
    assert_fixes_are_accepted(trainer)
    if route in CURED_BY_A_SETTING.get(code, []):
        # That route suppresses the stop token, which shows as a gap once its tokens are trained.
        left = {"ratio.logits_processor"} if route == "all truncated" else set()
        assert problems(run(tmp_path / "after", as_told(options(), found))) == left


# These try the checks on other numbers. The rest try what the trainer measures, and so need a real run.
REPLAYED = [
    "two solved tasks",
    "multi-task",
    "rewards up to 1000",
    "rewards up to 0.001",
    "negative rewards",
    "a solved task",
    "a mastered format and an idle penalty",
    "truncation",
    "routing",
    "500 steps",
]
NOTES = {
    "bf16 weights": "ratio.precision",
    "a bf16 sampler as the policy sharpens": "ratio.precision",
    "gspo": "ratio.reused_batch",
    "a mastered format and an idle penalty": "reward.constant",
}


def assert_is_quiet(watcher, name):
    assert not problems(watcher), "\n".join(map(str, watcher.findings))
    if name in NOTES:
        assert finding(watcher, NOTES[name]).severity == "info"


@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in REPLAYED])
def test_a_healthy_run_raises_no_warning(tmp_path, name):
    assert_is_quiet(run(tmp_path, {"max_steps": 2} | HEALTHY[name]()), name)


@pytest.mark.parametrize("name", REPLAYED)
def test_healthy_rewards_raise_no_warning_in_as_many_steps_as_a_faulty_one_gets(replay, name):
    assert_is_quiet(replay(f"healthy {name}", lambda: {"max_steps": 20} | HEALTHY[name]()), name)


def test_full_marks_from_the_start_are_only_a_note_in_a_run_of_under_32_groups(tmp_path):
    trainer = train(tmp_path, reward_funcs=constant(1.0), beta=0.04, max_steps=6, share_prefixes=False)
    assert [(found.code, found.severity) for found in trainer.findings] == [("reward.saturated", "info")]


def test_several_updates_from_one_generation_count_as_reuse(tmp_path):
    trainer = train(tmp_path, steps_per_generation=2, max_steps=2, share_prefixes=False)
    assert [found.code for found in trainer.findings] == ["ratio.reused_batch"]


TOGETHER = {
    "dropout padding": lambda: {"model": model_folder("gpt2", resid_pdrop=0.1)},
    "dropout temperature": lambda: {
        "model": model_folder(attention_dropout=0.1),
        "generation_kwargs": {"temperature": 0.5},
    },
    "logits_processor padding truncated_sampling": lambda: {
        "model": model_folder("gpt2"),
        "top_k": 6,
        "repetition_penalty": 1.4,
    },
    "temperature truncated_sampling": lambda: {"rollout_func": Rollout(temperature=0.7, top_k=8, top_p=0.9)},
    "logits_processor temperature": lambda: {"rollout_func": Rollout(temperature=0.7, repetition_penalty=1.3)},
    "padding temperature": lambda: {"model": model_folder("gpt2"), "rollout_func": Rollout(temperature=0.6)},
    "temperature unexplained": lambda: {"rollout_func": Rollout(noise(0.1), temperature=0.5)},
    "stale_sampler temperature": lambda: {"rollout_func": Rollout(sync_every=NEVER, temperature=0.8), "max_steps": 12},
}


@pytest.mark.parametrize("causes", TOGETHER)
def test_several_causes_can_hold_at_once(tmp_path, causes):
    trainer = run(
        tmp_path, {"max_steps": 1, "share_prefixes": False} | KEEP_DROPOUT | KEEP_PADDING | TOGETHER[causes]()
    )
    assert problems(trainer) == {f"ratio.{cause}" for cause in causes.split()}, "\n".join(map(str, trainer.findings))
    at_first = [found for found in trainer.findings if found.code.startswith("ratio.") and found.step == 1]
    assert sum(found.evidence["share"] for found in at_first) == pytest.approx(1)


def test_a_finding_proves_its_cause_and_its_source_in_one_round_of_experiments(tmp_path):
    model = with_generation_config(typical_p=0.7)
    trainer = make_trainer(tmp_path, model=model, max_steps=12, learning_rate=1e-4, share_prefixes=False)
    alone = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: alone.append(len(inputs["input_ids"]) == 1), with_kwargs=True
    )
    trainer.train()
    assert sum(alone) == 8
    (found,) = trainer.findings
    assert "typical_p=0.7 (from the model's generation_config)" in found.message
    assert found.evidence["gap"] == logged(trainer, "guard/ratio/sampler_gap")[0] > 0.1
    assert found.evidence["gap_after"] < 1e-5
    assert 0.7 < found.evidence["kept_mass"] < 0.85
    worst = found.evidence["worst_tokens"][0]
    assert worst["sampler_logp"] - worst["trainer_logp"] == pytest.approx(
        logged(trainer, "guard/ratio/sampler_gap_max")[0]
    )
    assert worst["context"] and list(found.evidence["gap_by_turn"]) == ["1"]


def test_a_large_unexplained_gap_is_an_error_that_lists_what_was_ruled_out(tmp_path):
    trainer = train(tmp_path, rollout_func=Rollout(noise(1.0)), max_steps=1, share_prefixes=False)
    found = finding(trainer, "ratio.unexplained")
    assert found.severity == "error"
    assert {"dropout", "padding", "temperature"} <= set(found.evidence["ruled_out"])
    assert "a stale sampler" not in found.evidence["ruled_out"]


def test_flagged_tokens_are_left_out_of_the_gap(tmp_path):
    trainer = run(tmp_path, FAULTS["mask.foreign_tokens"]["missing"]() | {"max_steps": 1, "share_prefixes": False})
    assert max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-5
    assert finding(trainer, "mask.foreign_tokens").evidence["tokens"] == 16 * 4


@pytest.mark.parametrize(("correction", "severity"), [(None, "warning"), ("token_truncate", "info")])
def test_a_sampler_that_lags_by_design_is_not_reported_after_each_sync(tmp_path, correction, severity):
    options = {"rollout_func": Rollout(sync_every=2), "sampler_correction": correction, "learning_rate": 1e-4}
    trainer = train(tmp_path, max_steps=4, share_prefixes=False, **options)
    assert [(found.code, found.severity) for found in trainer.findings] == [("ratio.stale_sampler", severity)]
