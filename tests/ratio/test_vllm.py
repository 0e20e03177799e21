"""vLLM's settings are read, and then tested against its log-probs. The engine here is a stand-in."""

import pytest
import torch

from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import finding, load_model, make_trainer, problems
from tests.support.vllm_cases import (
    BY_TOKEN,
    CUT,
    ON_A_RAW_SERVER,
    PROCESSOR,
    RESTART,
    SETTINGS,
    TEMPERATURE,
    UNCORRECTED,
    assert_says,
    never_right,
    sent,
)
from trl_grpo_guard.ratio import causes
from trl_grpo_guard.trainer.compat import installed_trl
from trl_grpo_guard.trainer.observer import Observer

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(**options):
        trainer = vllm_trainer(tmp_path, monkeypatch, **{"max_steps": 2} | options)
        trainer.train()
        return trainer

    return run


@pytest.fixture
def no_experiments(monkeypatch):
    monkeypatch.setattr(Observer, "_obstacle", lambda _: "the weights have moved on")


# Rounding must hide no cause, and be taken for none.
ALSO_IN_BF16 = ["defaults", "another temperature", "top_p", "top_k", "repetition_penalty", "three at once"]


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, torch.float32) for name in SETTINGS] + [(name, torch.bfloat16) for name in ALSO_IN_BF16]
)
def test_a_setting_is_quoted_with_its_place(run, monkeypatch, name, dtype):
    if dtype == torch.float32:
        monkeypatch.setattr(causes, "fit_sampler", None)
    options, expected = SETTINGS[name]
    assert_says(run(dtype=dtype, max_steps=1 if expected else 2, **options), expected)


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize("name", ON_A_RAW_SERVER)
def test_a_server_on_raw_logprobs_is_told_to_restart(run, name, tells):
    options, expected = ON_A_RAW_SERVER[name]
    assert_says(
        run(
            server="raw_logprobs",
            tells=tells,
            max_steps=1 if expected else 2,
            **options | ({} if tells else UNCORRECTED),
        ),
        expected,
    )


def test_a_server_that_will_not_tell_its_mode_is_not_blamed_for_it(run):
    trainer = run(server="processed_logprobs", tells=False, max_steps=1, top_p=0.8, **UNCORRECTED)
    assert problems(trainer) == {CUT} and RESTART not in finding(trainer, CUT).fix


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 5, "candidates": True}, {}),
        ({"top_k": 5, "candidates": True, "sampling": {"temperature": 0.6}}, {TEMPERATURE: "temperature 0.6 but"}),
        (sent(presence_penalty=1.0) | {"sampling": {"top_k": 4}}, {PROCESSOR: "presence", CUT: "(from the sampler)"}),
        (sent(temperature=0.5) | {"sampling": {"temperature": 0.4}}, {TEMPERATURE: "temperature 0.4 but"}),
        (sent(top_k=3) | {"sampling": {"top_k": 0}}, {}),
        (sent(top_k=2) | {"sampling": {"top_k": 0, "temperature": 0.9}}, {TEMPERATURE: "temperature 0.9 but"}),
        (sent(presence_penalty=1.0) | {"syncs": False, "max_steps": 6}, {PROCESSOR: "", "ratio.stale_sampler": ""}),
    ],
)
def test_what_the_engine_really_does_wins_over_what_it_was_asked(run, options, expected):
    if options.get("candidates") and installed_trl() < (1, 17):
        pytest.skip("TRL takes candidate sets from 1.17 on")
    assert_says(run(**BY_TOKEN | {"max_steps": 1 if expected else 2} | options), expected)


def test_rollout_code_is_not_taken_to_send_the_trainers_settings(run):
    assert_says(run(rollout_func=Rollout(dtype=torch.bfloat16, sync_every=1), top_p=0.95, **UNCORRECTED), {})


def test_rollout_code_on_a_raw_server_is_told_to_restart_it(run):
    trainer = run(rollout_func=Rollout(raw=True, temperature=0.7), temperature=0.7, server="raw_logprobs", **BY_TOKEN)
    assert_says(trainer, {TEMPERATURE: RESTART})


def test_the_sampler_is_checked_when_routing_drops_every_group(tmp_path, monkeypatch):
    routing = {"group_routing": True, "reward_funcs": never_right, "max_steps": 2}
    trainer = vllm_trainer(tmp_path, monkeypatch, syncs=False, **routing)
    trainer.vllm_generation.model = load_model(initializer_range=0.3, num_hidden_layers=1)
    trainer.train()
    assert problems(trainer) == {"path.none", "signal.weak", "ratio.unexplained"}
    assert trainer.verdict.headline.startswith("fix ratio.unexplained first")


@pytest.mark.parametrize("name", ["another temperature", "top_p", "min_tokens", "a regex"])
def test_where_no_experiment_can_run_the_settings_name_the_cause(run, no_experiments, name):
    options, expected = SETTINGS[name]
    trainer = run(dtype=torch.bfloat16, max_steps=1, **options)
    assert_says(trainer, expected)
    assert "no experiment confirmed it, as the weights have moved on" in finding(trainer, *expected).summary


def test_the_same_holds_for_a_raw_server_and_for_generate(tmp_path, run, no_experiments):
    assert_says(run(server="raw_logprobs", top_p=0.8, **UNCORRECTED), {CUT: RESTART})
    trainer = make_trainer(tmp_path, generation_kwargs={"temperature": 0.9}, bf16=True, max_steps=1)
    trainer.train()
    assert_says(trainer, {TEMPERATURE: "set temperature=0.9 and remove it from generation_kwargs"})


@pytest.mark.parametrize(("sampling", "status"), [({"temperature": 0.97}, "not checked"), ({"top_p": 0.95}, "warning")])
def test_with_neither_experiments_nor_settings_a_small_gap_is_never_ok(tmp_path, no_experiments, sampling, status):
    trainer = make_trainer(tmp_path, rollout_func=Rollout(sync_every=1, dtype=torch.bfloat16, **sampling), max_steps=1)
    trainer.train()
    assert next(link.status for link in trainer.verdict.links if link.name == "sampler") == status
