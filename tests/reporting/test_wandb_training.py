"""Real training runs, with W&B offline and read back."""

import re

import pytest
import wandb

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.reporting.test_report import Page
from tests.support.tiny import early_letters, give_up, look, make_trainer, problems, prompts, train
from trl_grpo_guard.report.wandb_tracker import STEPS_RUN
from trl_grpo_guard.report.workspace import build_workspace, describe

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
WRONG_TEMPERATURE = {"generation_kwargs": {"temperature": 0.5}}


@pytest.fixture(autouse=True)
def offline(tmp_path):
    with private_wandb(tmp_path / "wandb"):
        yield


def failures(caplog):
    return [record.getMessage() for record in caplog.records if "to wandb failed" in record.getMessage()]


def kind(row):
    return ("easy", "hard", "varied")[row % 3]


def by_kind(completion_ids, kind, **kwargs):
    """Easy tasks come up for review, and hard ones are staged."""
    varied = early_letters(completion_ids)
    return [{"easy": 1.0, "hard": 0.0}.get(name, share) for name, share in zip(kind, varied, strict=True)]


def test_every_panel_reads_a_key_that_a_real_run_logs(tmp_path, caplog):
    train(
        tmp_path,
        report_to="wandb",
        max_steps=12,
        max_completion_length=16,
        reward_funcs=by_kind,
        train_dataset=prompts(6, chat=True, kind=kind),
        stage_func=lambda row: [{"kind": "varied"}],
        eval_dataset=prompts(4, chat=True, kind=kind),
        eval_strategy="steps",
        eval_steps=12,
        shadow_dataset=prompts(40, chat=True, kind=kind).select(range(32, 40)),
        tools=[look, give_up],
        behavior_funcs=[early_letters],
        group_routing=True,
        replay_fraction=0.25,
        refill_rounds=0,
        beta=0.05,
        sampler_correction="token_truncate",
        max_rollbacks=1,
        save_strategy="steps",
        save_steps=6,
        swap_steps=6,
        adaptive_learning_rate=True,
    )
    logged = Logged()
    panels = [line.rpartition(": ")[2] for line in describe(build_workspace("a", "b")).splitlines() if line[:2] == "  "]
    wanted = [key for panel in panels for key in panel.split(", ")]
    wanted.remove("completions")  # TRL's own table, which W&B refuses for conversations with tools.
    wanted.remove("guard/learned")  # It needs a text that changes, and has a test of its own.
    wanted.remove("train/guard/learning/gain")  # A run with stages has none.
    assert len(wanted) > 60
    assert set(logged.values(STEPS_RUN)) == set(range(1, 13))
    assert [
        key for key in wanted if not any(re.fullmatch(key, found) for found in {*logged.keys, *logged.summary})
    ] == []
    assert failures(caplog) == []


def test_a_fault_reaches_the_users_run_and_the_report(tmp_path, caplog):
    """tests/trainer/test_privacy.py has the run without `log_completions`."""
    run = wandb.init()
    log = wandb.log
    secret = "j i h g j i h"
    dataset = prompts().map(lambda row: {"prompt": f"{secret} {row['prompt']}"})
    trainer = train(
        tmp_path,
        report_to="wandb",
        log_completions=True,
        train_dataset=dataset,
        max_completion_length=8,
        **WRONG_TEMPERATURE,
    )
    assert wandb.run is run and wandb.log is log

    logged = Logged()
    assert [alert["title"] for alert in logged.alerts] == ["Guard warning: ratio.temperature"]
    assert [row["code"] for row in logged.tables("guard/findings")[-1]] == [found.code for found in trainer.findings]
    assert (logged.summary["guard/status"], logged.summary["guard/verdict"]) == ("warning", trainer.verdict.headline)
    [*_, tokens] = logged.values("guard/ratio_histogram.values")
    assert sum(tokens) == 16 * logged.values("train/completions/mean_length")[-1] and max(tokens) < sum(tokens) / 2
    assert secret.encode() in logged.everything()
    assert failures(caplog) == []

    page = Page(tmp_path / "run")
    assert "Finished at step 3 Needs attention Fix ratio.temperature first." in page.verdict
    assert "If not, why? ratio.temperature Fix: " in page.verdict
    assert secret in page.text and "Gap by position" in page.text
    gaps = logged.values("train/guard/ratio/sampler_gap")
    assert page.lines("Sampler gap")["mean"]["y"] == pytest.approx(gaps, rel=1e-4)


def test_training_outlives_a_tracker_that_refuses_the_guards_tables_and_says_so_once(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(wandb, "Table", lambda **_: 1 / 0)
    trainer = make_trainer(tmp_path, report_to="wandb", **WRONG_TEMPERATURE)
    assert trainer.train().global_step == 3
    assert problems(trainer) == {"ratio.temperature"} and len(failures(caplog)) == 1
    assert len(Logged().values("train/loss")) == 3
