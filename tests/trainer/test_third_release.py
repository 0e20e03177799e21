"""A program written against commit 35707d3 runs, and what it stored there opens and resumes."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from trl import GRPOConfig

from tests.support.tiny import logged, problems
from trl_grpo_guard import read_run
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.config import is_given
from trl_grpo_guard.settings import RunSettings

STORED = Path(__file__).parents[1] / "fixtures/third-release"
pytestmark = pytest.mark.skipif(
    not hasattr(GRPOConfig, "activation_checkpointing"), reason="it was stored with a later transformers than this"
)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    return runpy.run_path("program.py")


def names_a_customer(checkpoint):
    return any(b"Acme" in path.read_bytes() for path in Path(checkpoint).iterdir())


def test_its_runs_open(program):
    for folder, steps in {"sliced": 16, "routed": 8, "callback": 8}.items():
        run = read_run(folder)
        assert (run.verdict.step, run.best_checkpoint.name) == (steps, f"checkpoint-{steps}")
    assert problems(read_run("sliced")) >= {"ratio.padding", "reward.constant"}
    assert "Acme Holdings" in read_run("sliced").report().read_text()


def test_what_its_config_left_unset_is_still_unset(program):
    args = torch.load("sliced/checkpoint-16/training_args.bin", weights_only=False)
    assert (args.beta, is_given(args.beta), args.refill_rounds) == (0, False, None)
    assert not RunSettings.of(
        torch.load("routed/checkpoint-8/training_args.bin", weights_only=False)
    ).kl_target_is_meant


def test_the_run_with_padding_resumes_mended_and_its_next_checkpoint_names_no_customer(program):
    stored = read_run("sliced").findings
    assert names_a_customer("sliced/checkpoint-16")
    trainer = program["sliced"](steps=18, resume=True)
    assert [(each.code, each.step) for each in trainer.findings[: len(stored)]] == [(f.code, f.step) for f in stored]
    assert (trainer.findings[len(stored)].code, trainer.findings[len(stored)].severity) == ("ratio.padding", "info")
    assert max(logged(trainer, "guard/ratio/sampler_gap")[16:]) < 1e-4
    assert not names_a_customer("sliced/checkpoint-18")
    assert not {"checkpoint.damaged", "guard.internal_error"} & problems(trainer)


def test_the_run_with_predicted_prompts_resumes_with_its_ledger_and_beta(program):
    trainer = program["routed"](steps=10, resume=True)
    assert trainer.ledger["Acme Holdings"].status == "blocked" and len(trainer.ledger) == 3
    assert len(logged(trainer, "guard/kl/beta")) == 10 and not names_a_customer("routed/checkpoint-10")
    assert not {"checkpoint.damaged", "guard.internal_error"} & problems(trainer)


def test_the_run_with_a_callback_resumes(program):
    callback = program["with_a_callback"](steps=10, resume=True)
    assert callback.verdict.step == 10 and read_run("callback").metrics["step"].tolist() == list(range(1, 11))
    assert not problems(callback) & {"guard.internal_error"}


def test_its_recipe_trains(program, monkeypatch):
    monkeypatch.syspath_prepend(".")
    program["save_model"]()
    assert not main(["train", "--config", "recipe.yaml"])
    assert read_run("recipe").verdict.step == 2
