"""The tracker's rules, on events given by hand. test_wandb_training.py has the real trainer."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import wandb

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.reporting.stored_runs import HOSTILE, make_finding, make_snapshot
from trl_grpo_guard.monitor.snapshot import WorstToken
from trl_grpo_guard.report import wandb_tracker
from trl_grpo_guard.report.trackers import Trackers


def trackers(log_completions=False):
    return Trackers(SimpleNamespace(report_to=["wandb"], log_completions=log_completions))


@pytest.fixture(autouse=True)
def offline(tmp_path, caplog):
    with private_wandb(tmp_path / "wandb"):
        yield
    assert not [record for record in caplog.get_records("call") if "wandb failed" in record.getMessage()]


def test_a_code_alerts_once_and_no_run_is_started():
    trackers().findings(4, [make_finding()], 0)
    trackers().snapshot(make_snapshot(), list)
    assert wandb.run is None

    wandb.init()
    send = trackers()
    findings = [make_finding("kl.drift", step=2)]
    send.findings(4, findings, 1)
    findings.append(make_finding("checkpoint.damaged", step=4, message="<!channel> was here"))
    for code, severity in [
        ("kl.drift", "warning"),
        ("ratio.precision", "info"),
        ("ratio.unexplained", "warning"),
        ("ratio.unexplained", "warning"),
        ("ratio.unexplained", "error"),
        ("mine." + "x" * 90, "error"),
    ]:
        findings.append(make_finding(code, severity, step=5))
    send.findings(5, findings, 1)

    logged = Logged()
    assert [(alert["level"], alert["title"]) for alert in logged.alerts] == [
        ("WARN", "Guard warning: checkpoint.damaged"),
        ("WARN", "Guard warning: ratio.unexplained"),
        ("ERROR", "Guard error: ratio.unexplained"),
        ("ERROR", "Guard error: mine." + "x" * 45),
    ]
    assert "< !channel> was here" in logged.alerts[0]["text"]
    resumed, final = logged.tables("guard/findings")
    assert [row["code"] for row in resumed] == ["kl.drift"]
    assert len(final) == 8


def test_tables_go_out_when_changed_and_due(monkeypatch):
    def snapshot(groups, state="running"):
        send.snapshot(make_snapshot(state=state, routes={"train": groups}, failing={"path": ("error", "")}), list)

    wandb.init()
    send = trackers()
    send.findings(0, [], 0)
    snapshot(1)
    snapshot(2)
    send.findings(2, [make_finding()], 0)
    snapshot(3)
    snapshot(4)
    monkeypatch.setattr(wandb_tracker, "TABLE_INTERVAL_SECONDS", 0)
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
def test_text_needs_log_completions_and_stays_text(log_completions):
    send = trackers(log_completions)
    text = f"confidential \ud83d {HOSTILE}"
    worst = WorstToken(0, 3, text, text, -math.inf, -0.5)
    wandb.init()
    send.findings(1, [make_finding(text=text)], 0)
    send.snapshot(replace(make_snapshot(text), worst_tokens=[worst]), list)

    logged = Logged()
    [heat_map], [[row]] = logged.media("guard/token_heat_map"), logged.tables("guard/worst_tokens")
    assert '<span class="up3"' in heat_map and "<img" not in heat_map
    assert (row["position"], row["sampler_logp"], row["trainer_logp"]) == (3, None, -0.5)
    assert ("context" in row, "token" in row) == (log_completions, log_completions)
    assert (b"confidential" in logged.everything()) == log_completions
    if log_completions:
        assert "&lt;img" in heat_map and HOSTILE in row["token"]
        assert logged.tables("guard/finding_samples")[0][0]["completion"].endswith(HOSTILE)
