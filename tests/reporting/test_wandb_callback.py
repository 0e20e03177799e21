"""The callback's rules, on events given by hand. test_wandb_training.py has the real trainer."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import wandb
from transformers import TrainerControl, TrainerState

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.reporting.stored_runs import HOSTILE, make_finding, make_snapshot, store_run
from trl_grpo_guard.monitor.snapshot import WorstToken
from trl_grpo_guard.report import wandb_callback


class Events:
    def __init__(self, folder):
        self.callback = wandb_callback.GuardWandbCallback()
        self.args = SimpleNamespace(output_dir=str(folder), log_completions=False)
        self.state = TrainerState()

    def __call__(self, event, **kwargs):
        getattr(self.callback, f"on_{event}")(self.args, self.state, TrainerControl(), **kwargs)


@pytest.fixture
def send(tmp_path, caplog):
    with private_wandb(tmp_path / "wandb"):
        yield Events(tmp_path / "run")
    assert not [record for record in caplog.get_records("call") if "W&B failed" in record.getMessage()]


def test_findings_wait_for_the_users_run_and_alert_once(send, tmp_path):
    store_run(tmp_path / "run", findings=[make_finding("kl.drift", step=2), make_finding("kl.spike", step=9)])
    send.state.global_step = 4
    send("finding", finding=make_finding("checkpoint.damaged", step=4, message="<!channel> was here"))
    send("snapshot", snapshot=make_snapshot())
    assert wandb.run is None

    wandb.init()
    send("train_begin")
    for code, severity in [
        ("kl.drift", "warning"),
        ("ratio.precision", "info"),
        ("ratio.unexplained", "warning"),
        ("ratio.unexplained", "warning"),
        ("ratio.unexplained", "error"),
        ("mine." + "x" * 90, "error"),
    ]:
        send("finding", finding=make_finding(code, severity, step=5))
    send("train_end")

    logged = Logged()
    assert [(alert["level"], alert["title"]) for alert in logged.alerts] == [
        ("WARN", "Guard warning: checkpoint.damaged"),
        ("WARN", "Guard warning: ratio.unexplained"),
        ("ERROR", "Guard error: ratio.unexplained"),
        ("ERROR", "Guard error: mine." + "x" * 45),
    ]
    assert "< !channel> was here" in logged.alerts[0]["text"]
    resumed, final = logged.tables("guard/findings")
    assert [row["code"] for row in resumed] == ["kl.drift", "checkpoint.damaged"]
    assert len(final) == 8


def test_tables_go_out_when_changed_and_due(send, monkeypatch):
    def snapshot(groups, state="running"):
        send.state.global_step += 1
        send("snapshot", snapshot=make_snapshot(state=state, routes={"train": groups}, failing={"path": ("error", "")}))

    wandb.init()
    send("train_begin")
    snapshot(1)
    snapshot(2)
    send("finding", finding=make_finding())
    snapshot(3)
    snapshot(4)
    monkeypatch.setattr(wandb_callback, "TABLE_INTERVAL_SECONDS", 0)
    snapshot(5, "stopped")
    snapshot(6)
    snapshot(6)

    logged = Logged()
    assert [table[0]["groups"] for table in logged.tables("guard/routes")] == [1, 3, 5, 6]
    assert [len(table) for table in logged.tables("guard/findings")] == [0, 1]
    assert len(logged.tables("guard/ledger")) == len(logged.media("guard/token_heat_map")) == 1
    assert logged.values("guard/log10_gap_histogram.bins") == [[-6, -3, 0]] * 7
    assert logged.values("guard/ratio_histogram.values") == [[1, 3]] * 7
    assert all("train/global_step" in row for row in logged.history)
    assert (logged.summary["guard/status"], logged.summary["guard/verdict"]) == ("error", "the stored headline.")


@pytest.mark.parametrize("log_completions", [False, True])
def test_text_needs_log_completions_and_stays_text(send, log_completions):
    send.args.log_completions = log_completions
    text = f"confidential \ud83d {HOSTILE}"
    worst = WorstToken(0, 3, text, text, -math.inf, -0.5)
    wandb.init()
    send("finding", finding=make_finding(text=text))
    send("snapshot", snapshot=replace(make_snapshot(text), tasks=[], worst_tokens=[worst]))

    logged = Logged()
    [heat_map], [[row]] = logged.media("guard/token_heat_map"), logged.tables("guard/worst_tokens")
    assert '<span class="up3"' in heat_map and "<img" not in heat_map
    assert (row["position"], row["sampler_logp"], row["trainer_logp"]) == (3, None, -0.5)
    assert (b"confidential" in logged.everything()) == log_completions
    if log_completions:
        assert "&lt;img" in heat_map and HOSTILE in row["token"]
        assert logged.tables("guard/finding_samples")[0][0]["completion"].endswith(HOSTILE)


def test_other_ranks_log_nothing(send):
    send.state.is_world_process_zero = False
    wandb.init()
    send("train_begin")
    send("finding", finding=make_finding())
    send("snapshot", snapshot=make_snapshot())
    send("train_end")
    logged = Logged()
    assert logged.history == logged.alerts == []
