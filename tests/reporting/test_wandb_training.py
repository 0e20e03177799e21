"""Real training runs, with W&B offline and read back."""

import multiprocessing
import re
import threading
import time

import psutil
import pytest
import wandb
from transformers import TrainerCallback

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.reporting.test_report import Page
from tests.support.tiny import early_letters, give_up, look, make_trainer, problems, prompts, train
from trl_grpo_guard.report import shield
from trl_grpo_guard.report.wandb_media import STEPS_RUN
from trl_grpo_guard.report.workspace import build_workspace, describe

WRONG_TEMPERATURE = {"generation_kwargs": {"temperature": 0.5}}


@pytest.fixture(autouse=True)
def offline(tmp_path):
    with private_wandb(tmp_path / "wandb"):
        yield


def failures(caplog):
    return [record.getMessage() for record in caplog.records if "Logging to W&B failed" in record.getMessage()]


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
    assert len(wanted) > 60
    assert set(logged.values(STEPS_RUN)) == set(range(1, 13))
    assert [
        key for key in wanted if not any(re.fullmatch(key, found) for found in {*logged.keys, *logged.summary})
    ] == []
    assert failures(caplog) == []


@pytest.mark.parametrize("log_completions", [False, True])
def test_a_fault_reaches_the_users_run_and_the_report(tmp_path, caplog, log_completions):
    run = wandb.init()
    log = wandb.log
    secret = "j i h g j i h"
    dataset = prompts().map(lambda row: {"prompt": f"{secret} {row['prompt']}"})
    trainer = train(
        tmp_path, report_to="wandb", log_completions=log_completions, train_dataset=dataset, **WRONG_TEMPERATURE
    )
    assert wandb.run is run and wandb.log is log

    logged = Logged()
    assert [alert["title"] for alert in logged.alerts] == ["Guard warning: ratio.temperature"]
    assert [row["code"] for row in logged.tables("guard/findings")[-1]] == [found.code for found in trainer.findings]
    assert (logged.summary["guard/status"], logged.summary["guard/verdict"]) == ("warning", trainer.verdict.headline)
    [*_, tokens] = logged.values("guard/ratio_histogram.values")
    assert sum(tokens) == 16 * logged.values("train/completions/mean_length")[-1] and max(tokens) < sum(tokens) / 2
    assert (secret.encode() in logged.everything()) == log_completions
    assert failures(caplog) == []

    page = Page(tmp_path / "run")
    assert "Finished at step 3 Needs attention Fix ratio.temperature first." in page.verdict
    assert "If not, why? ratio.temperature Fix: " in page.verdict
    assert secret in page.text and "Gap by position" in page.text
    gaps = logged.values("train/guard/ratio/sampler_gap")
    assert page.lines("Sampler gap")["mean"]["y"] == pytest.approx(gaps, rel=1e-4)


def test_a_forked_reward_logs_through_wandbs_own_function(tmp_path):
    wandb.init()
    log, seen = wandb.log, []

    def forking(**columns):
        seen.append(wandb.log is log)
        child = multiprocessing.get_context("fork").Process(target=lambda: wandb.log({"judge/calls": 1}))
        child.start()
        child.join()
        return early_letters(**columns)

    train(tmp_path, report_to="wandb", reward_funcs=forking, max_steps=2)
    assert seen == [True, True] and Logged().values("judge/calls") == [1, 1]


def end_the_service():
    [service] = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
    service.kill()
    service.wait()


@pytest.mark.parametrize("disaster", [end_the_service, wandb.finish])
def test_training_outlives_wandb_and_says_so_once(tmp_path, caplog, disaster):
    class Strike(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                disaster()

    trainer = make_trainer(tmp_path, report_to="wandb", log_completions=True, callbacks=[Strike()], **WRONG_TEMPERATURE)
    assert trainer.train().global_step == 3
    assert problems(trainer) == {"ratio.temperature"}
    goes_unnoticed = disaster is end_the_service and wandb.__version__.startswith("0.22.")  # That one raises nothing.
    assert len(failures(caplog)) == (not goes_unnoticed)


@pytest.mark.parametrize("hangs_in", ["wandb.Run._log", "wandb.sdk.wandb_summary.SummaryDict.__setitem__"])
def test_a_call_that_hangs_does_not_hold_up_training(tmp_path, monkeypatch, caplog, hangs_in):
    monkeypatch.setattr(shield, "PATIENCE", 0.01)
    monkeypatch.setattr(shield, "_LONGEST_SILENCE", 0.2)
    released, returned = threading.Event(), []
    wandb.init()
    monkeypatch.setattr(hangs_in, lambda *args, **kwargs: returned.append(released.wait(20)))
    options = {"log_completions": True, "save_strategy": "steps", "save_steps": 2}
    assert train(tmp_path, report_to="wandb", **options).state.global_step == 3
    assert returned == [] and caplog.text.count("does not answer") == 1
    released.set()


@pytest.mark.parametrize("uploads", ["checkpoint", "end"])
def test_an_upload_of_the_model_that_hangs_does_not_hold_up_training(tmp_path, monkeypatch, uploads):
    class Hang(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            monkeypatch.setattr(wandb.Run, "_log_artifact", hang)

    def hang(run, artifact, *args, **kwargs):
        if artifact.type == "model":
            begun.append(len(artifact.manifest.entries))
            returned.append(released.wait(20))

    monkeypatch.setattr(shield, "PATIENCE", 0.2)
    monkeypatch.setattr(shield, "_LONGEST_SILENCE", 2)
    monkeypatch.setenv("WANDB_LOG_MODEL", uploads)
    released, begun, returned = threading.Event(), [], []
    wandb.init()
    trainer = train(tmp_path, report_to="wandb", save_strategy="steps", save_steps=2, callbacks=[Hang()])
    assert (trainer.state.global_step, returned) == (3, []) and begun[0] > 1
    released.set()


def test_a_slow_wandb_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(shield, "PATIENCE", 0.001)
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    wandb.init()
    log, uploaded = wandb.Run._log, []
    monkeypatch.setattr(wandb.Run, "_log", lambda *args, **kwargs: (time.sleep(0.03), log(*args, **kwargs)))
    monkeypatch.setattr(wandb, "log_artifact", lambda artifact, aliases, **_: uploaded.append(aliases[-1]))
    monkeypatch.setattr("transformers.integrations.WandbCallback.on_train_end", lambda *_, **__: uploaded.append("end"))
    trainer = train(tmp_path, report_to="wandb", save_strategy="steps", save_steps=2)
    logged = Logged()
    assert [row["train/global_step"] for row in logged.history if "train/loss" in row] == [1, 2, 3]
    assert logged.summary["guard/verdict"] == trainer.verdict.headline
    assert uploaded[-3:] == ["checkpoint_global_step_2", "checkpoint_global_step_3", "end"]
