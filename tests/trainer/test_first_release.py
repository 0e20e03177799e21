"""A program written against commit fe9accb runs, and resumes the checkpoint that it wrote there."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from trl import GRPOConfig

from trl_grpo_guard import read_run

STORED = Path(__file__).parents[1] / "fixtures/first-release"
pytestmark = pytest.mark.skipif(
    not hasattr(GRPOConfig, "activation_checkpointing"), reason="that release needed a later transformers than this"
)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(STORED / "program.py"))["main"]


def test_it_runs_from_the_start(program):
    result = program(steps=9)
    assert (result["step"], result["stopped by"]) == (4, "mine.enough")
    assert {"ratio.truncated_sampling", "mine.started", "guard.stopped"} <= set(result["heard"])
    assert list(result["links"])[1:8] == ["path", "signal", "tokens", "sampler", "reference", "updates", "hacking"]
    assert result["audit"] == pytest.approx([0.5, 0.5, -0.5, 0.148721, 1.718282, 1.0], abs=1e-6)


def test_it_resumes_the_stored_checkpoint_with_all_that_the_guard_knew(program):
    shutil.copytree(STORED / "run", "run")
    assert torch.load("run/checkpoint-2/training_args.bin", weights_only=False).task_column == "prompt"
    result = program(steps=9, resume=True)

    # The user's check stops at the fourth step that it has seen, so it must remember the first two.
    assert (result["step"], result["stopped by"]) == (4, "mine.enough")
    earlier = [
        ("ratio.truncated_sampling", "warning", 1),
        ("objective.no_effect", "info", 1),
        ("mine.started", "info", 1),
    ]
    assert result["findings"][:3] == earlier
    assert not {code for code, _, _ in earlier} & set(result["heard"])
    assert not {"checkpoint.damaged", "guard.internal_error"} & {code for code, _, _ in result["findings"]}
    assert len(result["tasks"]) == 4 and sum(result["tasks"].values()) >= 8
    before, after = result["history"][1:3]
    assert after["guard/kl/beta"] == pytest.approx(0.05 / 1.5**2)
    assert after["guard/tokens/generated"] > before["guard/tokens/generated"]
    assert {key for key in result["history"][3] if key.startswith("guard/")} >= {
        key for key in before if key.startswith("guard/")
    }
    run = read_run("run")
    assert run.metrics.step.tolist() == [1, 2, 3, 4]
    assert next(found for found in run.findings if found.code == "mine.started").samples
