"""`GuardCallback` on stock trainers."""

import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import PrinterCallback, TrainerControl, TrainerState, TrainingArguments
from trl import RLOOConfig, RLOOTrainer

from tests.reporting.offline_wandb import Logged, private_wandb
from tests.support.collapse import checkpoints
from tests.support.faults import constant
from tests.support.outcomes import LEARNING, from_step
from tests.support.tiny import (
    early_letters,
    finding,
    make_tokenizer,
    make_trainer,
    model_folder,
    problems,
    prompts,
    weights,
)
from trl_grpo_guard import Finding, GuardCallback, GuardedGRPOTrainer, read_run
from trl_grpo_guard.demo.run import cpu_settings
from trl_grpo_guard.trainer import callback as callback_module

pytestmark = pytest.mark.tiny(num_hidden_layers=1)
RISING = LEARNING | {"max_completion_length": 3}
COLLAPSE = RISING | {"reward_funcs": from_step(13, constant(0.0)), "learning_rate": 5e-3, "max_steps": 21}
SAVING = {"save_strategy": "steps", "save_steps": 8}


def grpo(tmp_path, callbacks, **options):
    return make_trainer(tmp_path, stock=True, callbacks=callbacks, **options)


def rloo_config(tmp_path, **options):
    settings = {key: value for key, value in cpu_settings().items() if key in RLOOConfig.__dataclass_fields__}
    return RLOOConfig(str(tmp_path / "run"), **settings | {"num_generations": 4, "max_completion_length": 3} | options)


def rloo(tmp_path, callbacks, reward_funcs=early_letters, **options):
    args = rloo_config(tmp_path, beta=0.0, **options)
    trainer = RLOOTrainer(
        model_folder(num_hidden_layers=1),
        reward_funcs,
        args,
        prompts(),
        processing_class=make_tokenizer(),
        callbacks=callbacks,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


@pytest.mark.parametrize("build", [grpo, rloo])
def test_a_collapse_is_named_and_stops_the_run(tmp_path, capsys, build):
    guard = GuardCallback(stop_on="error")
    trainer = build(tmp_path, [guard], **COLLAPSE | SAVING)
    trainer.train()
    assert guard.stopped_by.code == "progress.collapse" and trainer.state.global_step == guard.stopped_by.step == 19
    assert finding(guard, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-8")
    saved = tmp_path / "run/stopped-checkpoint-19"
    assert checkpoints(tmp_path) == [8, 16] and finding(guard, "guard.stopped").evidence["checkpoint"] == str(saved)
    assert torch.equal(load_file(saved / "model.safetensors")["lm_head.weight"], trainer.model.lm_head.weight)
    stored = read_run(tmp_path / "run")
    assert (stored.findings, stored.verdict) == (guard.findings, guard.verdict)
    console = capsys.readouterr().err
    assert console.count("[error] progress.collapse") == 1
    assert console.rstrip().endswith(f"grpo-guard report {tmp_path / 'run'}")


@pytest.mark.parametrize("build", [grpo, rloo])
def test_it_changes_no_weight_and_calls_a_learning_run_healthy(tmp_path, build):
    def restless(record):
        torch.rand(3), random.random()

    options, guard = RISING | {"max_steps": 20}, GuardCallback(checks=restless)
    trained = []
    for callbacks in ([], [guard]):
        trained.append(build(tmp_path, callbacks, **options))
        trained[-1].train()
    assert torch.equal(*map(weights, trained))
    assert not problems(guard) and guard.verdict.headline.startswith("Healthy")
    assert {link.name for link in guard.verdict.links if link.status == "not checked"} >= {"sampler", "reference"}


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory):
    """A whole run's folder, and its callback."""
    folder, guard = tmp_path_factory.mktemp("collapsed"), GuardCallback()
    grpo(folder, [guard], **COLLAPSE | SAVING).train()
    return folder, guard


@pytest.mark.parametrize("where", ["in its folder", "elsewhere", "saved without the callback", "damaged"])
def test_a_resumed_run_finds_what_the_whole_run_does(tmp_path, collapsed, where):
    folder, whole = collapsed
    resumed = GuardCallback()
    shutil.copytree(folder / "run", tmp_path / "run")
    checkpoint = tmp_path / "run/checkpoint-16"
    if where == "elsewhere":
        checkpoint = Path(shutil.move(checkpoint, tmp_path / "moved"))
    if where == "saved without the callback":
        (checkpoint / "guard_state.json").unlink()
    if where == "damaged":
        (checkpoint / "guard_state.json").write_text('{"format_version": 5, "monitor": {')
    grpo(tmp_path, [resumed], **COLLAPSE | SAVING).train(str(checkpoint))
    assert [(found.code, found.step) for found in resumed.findings] == [
        (found.code, found.step) for found in whole.findings
    ]
    assert read_run(tmp_path / "run").metrics.step.tolist() == list(range(1, 22))


def test_the_subclass_and_the_callback_resume_each_other(tmp_path, collapsed):
    shutil.copytree(collapsed[0] / "run/checkpoint-8", tmp_path / "run/checkpoint-8")
    make_trainer(tmp_path, **COLLAPSE | SAVING | {"max_steps": 16}).train(True)
    grpo(tmp_path, [guard := GuardCallback()], **COLLAPSE).train(True)
    assert finding(guard, "progress.collapse").evidence["since_step"] == 13


def test_on_the_guarded_trainer_it_says_nothing_twice_and_keeps_its_checks_and_stops(tmp_path, capsys):
    def alarm(record):
        return Finding("mine.alarm", "warning", record.step, "Alarm.") if record.step == 2 else None

    guard = GuardCallback(stop_on=["mine.alarm"], checks=[alarm])
    trainer = make_trainer(tmp_path, callbacks=[guard], top_p=0.8, max_steps=5)
    trainer.train()
    assert [found.code for found in trainer.findings] == ["ratio.truncated_sampling", "mine.alarm", "guard.stopped"]
    assert (guard.findings, guard.verdict) == (trainer.findings, trainer.verdict)
    assert capsys.readouterr().err.count("Guard verdict at step 2") == 1
    assert len((tmp_path / "run/guard/findings.jsonl").read_text().splitlines()) == 3


def test_findings_and_a_checks_metrics_reach_wandb(tmp_path):
    def count(record):
        record.metrics["mine/length"] = record.metrics["completions/mean_length"]

    with private_wandb(tmp_path / "wandb"):
        grpo(
            tmp_path, [guard := GuardCallback(checks=count)], reward_funcs=constant(0.0), max_steps=4, report_to="wandb"
        ).train()
        logged = Logged()
    assert [alert["title"] for alert in logged.alerts] == ["Guard warning: signal.weak"]
    assert (logged.summary["guard/status"], logged.summary["guard/verdict"]) == ("warning", guard.verdict.headline)
    assert logged.values("train/guard/mine/length") == logged.values("train/completions/mean_length")
    assert logged.values("train/guard/findings/warnings") == [0, 0, 0, 1]


def test_it_reads_the_keys_of_the_async_trainer(tmp_path):
    """That trainer needs a vLLM server, so these rows stand in for it."""
    guard, state, control = GuardCallback(), TrainerState(max_steps=40), TrainerControl()
    args = TrainingArguments(str(tmp_path), use_cpu=True, report_to="none")
    guard.on_train_begin(args, state, control)
    for state.global_step in range(1, 41):
        logs = {"loss": 0.0, "reward": 0.0, "frac_zero_std_groups": 1.0, "sampling/sampling_logp_difference/mean": 0.4}
        guard.on_log(args, state, control, logs=logs | {"tools/call_frequency": 2.0, "tools/failure_frequency": 1.0})
    guard.on_train_end(args, state, control)
    assert problems(guard) == {"signal.weak", "ratio.unexplained", "tool.failing"}


def test_it_uses_no_private_name_of_a_trainer():
    source = Path(callback_module.__file__).read_text()
    assert set(re.findall(r"(\w+)\._[a-z]", source)) == {"self"}


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean 'progress\.collapse'"):
        GuardCallback(stop_on=["progress.colapse"])
    with pytest.raises(ValueError, match="checks takes a function"):
        GuardCallback(checks="none")
    with pytest.raises(ValueError, match=r"not RLOOConfig.*GuardCallback"):
        GuardedGRPOTrainer(model_folder(), early_letters, rloo_config(tmp_path))


@pytest.mark.parametrize(("limit", "count"), [(1, 1), (2, 2)])
def test_a_stop_does_not_rotate_out_the_checkpoint_that_it_names(tmp_path, limit, count):
    callback = GuardCallback(stop_on="error")
    grpo(tmp_path, [callback], **COLLAPSE | SAVING | {"save_steps": 11, "save_total_limit": limit}).train()
    assert Path(finding(callback, "guard.stopped").evidence["last_good_checkpoint"]).is_dir()
    assert len(list(tmp_path.glob("run/*checkpoint-*"))) == count
