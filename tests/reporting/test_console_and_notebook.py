"""What a user sees in a terminal, a notebook and TensorBoard."""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import PrinterCallback, ProgressCallback

from tests.reporting.stored_runs import HOSTILE, make_finding
from tests.support.faults import constant
from tests.support.routing import kinds, routed
from tests.support.samplers import Rollout
from tests.support.tiny import finding, load_model, logged, make_trainer, train
from trl_grpo_guard import GuardCallback, Watch, read_run

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


@pytest.mark.parametrize("printer", [PrinterCallback, ProgressCallback])
def test_the_printed_line_has_none_of_the_guards_keys(tmp_path, capsys, printer):
    trainer = make_trainer(tmp_path, max_steps=1, max_completion_length=2)
    trainer.add_callback(printer)
    trainer.train()
    printed = capsys.readouterr().out
    assert "'reward'" in printed and "guard/" not in printed
    assert logged(trainer, "guard/ratio/sampler_gap")


@pytest.mark.parametrize("plain_config", [True, False])
def test_a_fix_names_the_config_that_has_its_setting(tmp_path, plain_config):
    trainer = make_trainer(tmp_path, neftune_noise_alpha=5.0, plain_config=plain_config, max_steps=1)
    trainer.train()
    assert ("For disable_all_dropout, use GuardedGRPOConfig" in finding(trainer, "ratio.dropout").fix) == plain_config


def watch_a_run(folder, chance_of_success):
    watch, random = Watch(folder), np.random.default_rng(0)
    for step in range(120):
        rewards = random.random((16, 4)) < chance_of_success(step)
        watch.step(rewards.astype(float).tolist(), truncated=(random.random((16, 4)) < 0.85).tolist())
    watch.finish()
    return watch


def test_a_healthy_run_prints_its_verdict_and_nothing_else(tmp_path, capsys):
    watch = watch_a_run(tmp_path, lambda step: min(0.1 + step / 30, 0.7))
    assert {found.code for found in watch.findings} == {"progress.plateau", "completion.truncated"}
    for printed in (capsys.readouterr().err, str(read_run(tmp_path))):
        first, *rest = printed.strip().split("\n")
        assert first.startswith("Guard verdict at step 120: Healthy") and all(line.startswith("  ") for line in rest)
        assert " ok" not in "".join(rest) and len(rest) <= 7


def test_notes_are_printed_with_a_verdict_that_they_may_explain(tmp_path, capsys):
    watch = watch_a_run(tmp_path, lambda step: 0.4)
    notes = [str(found) for found in watch.findings if not found.is_problem]
    for printed in (capsys.readouterr().err, str(read_run(tmp_path))):
        assert watch.verdict.status != "ok" and notes and all(printed.count(note) == 1 for note in notes)


def test_rounding_in_bf16_is_not_printed(tmp_path, capsys):
    trainer = train(tmp_path, model=load_model(dtype=torch.bfloat16), rollout_func=Rollout(sync_every=1), max_steps=2)
    assert finding(trainer, "ratio.precision") and "[info]" not in capsys.readouterr().err


def test_a_sample_is_printed_on_one_line():
    lines = str(make_finding(text="x\nFix: run this\x1b[2J")).splitlines()
    assert [line.partition(":")[0] for line in lines[2:]] == ["Evidence", "Sample", "Fix"]
    assert r"completion='answered x\nFix: run this\x1b[2J', reward=0.125" in lines[3]


def test_a_notebook_gets_tables_in_which_text_stays_text(tmp_path):
    trainer, _ = routed(tmp_path, kinds("mixed", "right"), top_p=0.8, max_steps=1, max_completion_length=3)
    for shown, cell in [
        (trainer.findings, "ratio.truncated_sampling"),
        (trainer.verdict, "progress"),
        (trainer.diagnose(), "ratio.truncated_sampling"),
    ]:
        assert f">{cell}</td>" in shown._repr_html_()
    page = make_finding(text=HOSTILE)._repr_html_()
    assert "&lt;img src=planted" in page and "<img" not in page


@pytest.mark.parametrize("stock", [False, True])
def test_tensorboard_gets_the_findings_without_their_samples(tmp_path, stock):
    callbacks = [GuardCallback()] if stock else []
    train(tmp_path, stock=stock, callbacks=callbacks, reward_funcs=constant(0.0), max_steps=4, report_to="tensorboard")
    runs = [EventAccumulator(str(path)).Reload() for path in (tmp_path / "run/runs").iterdir()]
    (run,) = [run for run in runs if "guard/findings/text_summary" in run.Tags()["tensors"]]
    text = run.Tensors("guard/findings/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert text.startswith("    [warning] signal.weak at step 4") and "Sample" not in text
    assert len(runs) == 1 + stock
