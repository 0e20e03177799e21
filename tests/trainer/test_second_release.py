"""A program written against commit a075a49 runs, and what it stored there opens and resumes."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from trl import GRPOConfig

from trl_grpo_guard.cli.main import main
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.records import RunFacts
from trl_grpo_guard.monitor.upgrades import from_format_3

STORED = Path(__file__).parents[1] / "fixtures/second-release"
LINKS = ["progress", "path", "signal", "tokens", "sampler", "reference", "updates", "hacking"]
pytestmark = pytest.mark.skipif(
    not hasattr(GRPOConfig, "activation_checkpointing"), reason="it was stored with a later transformers than this"
)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(STORED / "program.py"))


@pytest.fixture
def stored(program):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def codes(result):
    return [code for code, _, _ in result["findings"]]


def test_it_runs_from_the_start(program):
    guarded, callback, loop = program["store"]()
    found, healthy, *rows = guarded["audit"]
    assert {"ratio.truncated_sampling", "reward.gameable"} <= set(found) and (healthy, rows) == (False, [6, 6])
    assert {"ratio.truncated_sampling", "mine.counted", "guard.rolled_back"} <= set(guarded["heard"])
    assert [row["learning_rate"] for row in guarded["history"]] == [0.01] * 4 + [0.005] * 4
    assert (guarded["status"], guarded["stopped by"], list(guarded["links"])) == ("warning", None, LINKS)
    assert (callback["step"], callback["stopped by"]) == (8, None) and "mine.counted" in codes(callback)
    assert 41 <= loop["stopped at"] <= 50 and loop["status"] == "error"
    assert program["read"]("loop")["steps"][-1] == loop["stopped at"]


def test_its_runs_open(program, stored, capsys):
    guarded, callback, loop = (program["read"](folder) for folder in ("guarded", "callback", "loop"))
    assert guarded["findings"] == [
        ("ratio.truncated_sampling", "warning", 1),
        ("mine.counted", "info", 2),
        ("update.non_finite", "error", 6),
        ("guard.rolled_back", "info", 4),
    ]
    assert (guarded["status"], guarded["links"]["sampler"][0]) == ("warning", "warning")
    assert guarded["steps"] == callback["steps"] == guarded["rollouts"].step.unique().tolist() == list(range(1, 9))
    assert "abandoned by rollback 1" in guarded["page"].read_text()
    assert callback["findings"] == [("mine.counted", "info", 2)]
    assert ("progress.collapse", "error", 47) in loop["findings"] and loop["status"] == "error"
    main(["report", "guarded/guard/audits/1"])
    assert "reward.gameable" in capsys.readouterr().out


def test_the_guarded_run_resumes_with_its_rollback_ledger_and_own_check(program, stored):
    assert torch.load("guarded/checkpoint-8/training_args.bin", weights_only=False).max_rollbacks == 2
    result = program["guarded"](steps=10, resume=True)
    assert [row["learning_rate"] for row in result["history"][8:]] == [0.005] * 2
    assert [row["guard/rollback/steps_run"] for row in result["history"][8:]] == [11, 12]
    assert ("mine.counted", "info", 10) in result["findings"] and codes(result).count("guard.rolled_back") == 1
    assert not {"checkpoint.damaged", "guard.internal_error"} & set(codes(result))
    assert not {"ratio.truncated_sampling", "guard.rolled_back"} & set(result["heard"])
    assert len(result["tasks"]) == 6 and sum(result["tasks"].values()) > 36
    assert program["read"]("guarded")["steps"] == list(range(1, 11))


def test_the_run_with_a_callback_resumes_with_its_own_check(program, stored):
    result = program["with_a_callback"](steps=14, resume=True)
    assert (result["step"], result["stopped by"].subject) == (10, "10")
    assert result["findings"][0] == ("mine.counted", "info", 2)


def test_its_reward_curve_carries_over_into_the_history():
    state = json.loads((STORED / "guarded/checkpoint-8/guard_state.json").read_text())["monitor"]
    history = Monitor(RunFacts()).history
    from_format_3(state, history)
    assert list(history["training"].steps) == list(range(1, 9))
    assert history["training"].tail(2) == pytest.approx(state["checks"]["progress"]["training"]["curve"]["latest"])
