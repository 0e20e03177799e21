"""Doing what a finding says ends its warning. The settings are read from the text that the user sees."""

import pytest

from tests.support.faults import FAULTS, KEEP_REFERENCE, NEVER, lora
from tests.support.fixes import assert_fixes_are_accepted, settings_in
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import finding, problems, run
from tests.support.vllm_cases import BY_TOKEN, ON_A_RAW_SERVER, SETTINGS, UNCORRECTED

BY_A_SETTING = [
    *(("ratio.dropout", route) for route in FAULTS["ratio.dropout"]),
    ("ratio.padding", "unequal prompts"),
    ("ratio.padding", "black box"),
    ("ratio.padding", "bf16"),
    ("ratio.temperature", "black box"),
    ("ratio.temperature", "black box ignores it"),
    ("ratio.stale_sampler", "synced now and then"),
    ("reference.mismatch", "policy changed in memory"),
    ("mask.empty", "all truncated"),
]


def as_told(options, found):
    """Remove each setting that it names from the place that it names, and set what it says to set."""
    options = dict(options)
    for setting, place in found.evidence.get("settings", {}).items():
        name = setting.partition("=")[0]
        if place == "generation_kwargs":
            options[place] = {key: value for key, value in options[place].items() if key != name}
        elif place == "the training arguments":
            del options[name]
        elif place == "the model's generation_config":
            setattr(options["model"].generation_config, name, None)
    return options | next(iter(settings_in(found.fix)), {})


@pytest.mark.parametrize(
    ("code", "route"),
    [
        *BY_A_SETTING,
        ("ratio.temperature", "generation_kwargs"),
        *(("ratio.truncated_sampling", route) for route in ("top_p", "min_p", "the model's own")),
        *(("ratio.logits_processor", route) for route in ("repetition_penalty", "min_new_tokens", "the model's own")),
    ],
)
def test_a_fix_cures(tmp_path, code, route):
    found = finding(run(tmp_path / "before", FAULTS[code][route]()), code)
    assert code not in problems(run(tmp_path / "after", as_told(FAULTS[code][route](), found)))


def under_vllm(tmp_path, monkeypatch, options):
    trainer = vllm_trainer(tmp_path, monkeypatch, **options)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        SETTINGS["three at once"][0],
        SETTINGS["a regex"][0],
        {"syncs": False} | BY_TOKEN,
        {"syncs": False} | UNCORRECTED,
        {"rollout_func": Rollout(sync_every=NEVER)} | BY_TOKEN,
        {"sampling": {"temperature": 0.5}, "max_completion_length": 40, "max_steps": 4},
    ],
)
def test_the_fixes_cure_under_vllm(tmp_path, monkeypatch, options):
    warnings = [found for found in under_vllm(tmp_path / "before", monkeypatch, options).findings if found.is_problem]
    for found in warnings:
        options = as_told(options, found)
    assert warnings and not problems(under_vllm(tmp_path / "after", monkeypatch, options))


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
        ("ratio.stale_sampler", {"rollout_func": Rollout(sync_every=NEVER), "loss_type": "vespo"}),
        ("reference.mismatch", KEEP_REFERENCE | {"beta": 0.1, "peft_config": lora(init_lora_weights=False)}),
    ],
)
def test_no_setting_is_offered_that_the_run_would_refuse(tmp_path, code, options):
    trainer = run(tmp_path, options)
    assert finding(trainer, code).fix and not settings_in(finding(trainer, code).fix)
    assert_fixes_are_accepted(trainer)
