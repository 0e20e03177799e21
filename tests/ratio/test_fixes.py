"""Doing what a finding says ends its warning. The settings are read from the text that the user sees.

The faults of `support/faults.py` are cured in `test_planted_faults.py`.
"""

import pytest

from tests.support.faults import KEEP_REFERENCE, NEVER, lora
from tests.support.fixes import as_told, assert_fixes_are_accepted, settings_in
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import finding, problems, run
from tests.support.vllm_cases import BY_TOKEN, ON_A_RAW_SERVER, SETTINGS, UNCORRECTED, assert_says

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


def under_vllm(tmp_path, monkeypatch, options):
    trainer = vllm_trainer(tmp_path, monkeypatch, **{"max_steps": 1} | options)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        SETTINGS["three at once"][0],
        SETTINGS["a regex"][0],
        {"syncs": False, "max_steps": 2} | UNCORRECTED,
        {"rollout_func": Rollout(sync_every=NEVER), "max_steps": 2} | BY_TOKEN,
        {"sampling": {"temperature": 0.5}, "max_completion_length": 40},
    ],
)
def test_the_fixes_cure_under_vllm(tmp_path, monkeypatch, options):
    warnings = [found for found in under_vllm(tmp_path / "before", monkeypatch, options).findings if found.is_problem]
    for found in warnings:
        options = as_told(options, found)
    assert warnings and not problems(under_vllm(tmp_path / "after", monkeypatch, options))


def test_an_engine_that_is_never_synced_is_named_and_cured(tmp_path, monkeypatch):
    options = {"syncs": False, "max_steps": 2} | BY_TOKEN
    trainer = under_vllm(tmp_path / "before", monkeypatch, options)
    assert_says(trainer, {"ratio.stale_sampler": "sync_weights()"})
    options = as_told(options, finding(trainer, "ratio.stale_sampler"))
    assert not problems(under_vllm(tmp_path / "after", monkeypatch, options))


def test_restarting_a_server_as_told_cures(tmp_path, monkeypatch):
    options, (code,) = ON_A_RAW_SERVER["temperature"]
    fix = finding(under_vllm(tmp_path / "before", monkeypatch, options | {"server": "raw_logprobs"}), code).fix
    mode = fix.partition("--logprobs-mode ")[2].rstrip(".")
    assert not settings_in(fix) and not problems(
        under_vllm(tmp_path / "after", monkeypatch, options | {"server": mode})
    )


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("ratio.stale_sampler", {"rollout_func": Rollout(sync_every=NEVER), "loss_type": "vespo", "max_steps": 2}),
        ("reference.mismatch", KEEP_REFERENCE | {"beta": 0.1, "peft_config": lora(init_lora_weights=False)}),
    ],
)
def test_no_setting_is_offered_that_the_run_would_refuse(tmp_path, code, options):
    trainer = run(tmp_path, {"max_steps": 1} | options)
    assert finding(trainer, code).fix and not settings_in(finding(trainer, code).fix)
    assert_fixes_are_accepted(trainer)
