"""Stored runs that have failed, or not, though a first look says otherwise."""

import json
import math
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.collapse import QUICK, SAVING, Accidents
from tests.support.faults import small
from tests.support.outcomes import from_step
from tests.support.records import ramp, sampled
from tests.support.tiny import early_letters, make_trainer, problems, prompts, train
from trl_grpo_guard import GuardCallback, read_run
from trl_grpo_guard.monitor.storage import write_lines

pytestmark = pytest.mark.tiny(share_prefixes=False)
RISE = ramp(0.2, 0.8, 100)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9\ntorch.OutOfMemoryError: CUDA\n'


def rows(chances, **more):
    return [{"step": step, "loss": 0.1, **row, **more} for step, row in enumerate(sampled(chances, groups=8), 1)]


def judged(tmp_path, lines, name="log.jsonl"):
    (tmp_path / name).write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return read_run(tmp_path / name)


def test_a_console_log_that_ends_in_a_traceback_crashed(tmp_path):
    printed = list(map(str, rows(RISE)))
    crashed = judged(tmp_path, [*printed, TRACEBACK], "out.log").verdict
    assert crashed.headline == "fix guard.crashed first. The run ended with torch.OutOfMemoryError."
    for survived in ([*printed[:50], TRACEBACK, *printed[50:]], [*printed, "{'train_runtime': 9}", TRACEBACK]):
        assert judged(tmp_path, survived, "out.log").verdict.status == "ok"


def test_rows_may_come_newest_first(tmp_path):
    assert "progress.collapse" in problems(judged(tmp_path, rows(RISE + [0.1] * 30)[::-1]))


@pytest.mark.parametrize("lost", [math.nan, None, -math.inf])
def test_a_rise_is_no_proof_once_the_reward_is_lost(tmp_path, lost):
    log = [row | ({"reward": lost} if row["step"] > 100 else {}) for row in rows(RISE + [0.8] * 50)]
    assert "no finite reward has been logged since step 100" in judged(tmp_path, log).verdict.headline


@pytest.mark.parametrize("falling", [0, 1])
def test_each_evaluation_set_is_followed_by_itself(tmp_path, falling):
    log = []
    for row in rows(RISE):
        scores = [0.9 * (number != falling or row["step"] < 60) + number / 20 for number in range(2)]
        log += [row, *({"step": row["step"], "eval_reward": score} for score in scores if row["step"] % 10 == 0)]
    (collapse,) = [found for found in judged(tmp_path, log).findings if found.is_problem]
    assert (collapse.code, collapse.subject) == ("progress.collapse", ["evaluation", "evaluation set 2"][falling])


@pytest.mark.parametrize("name", ["accuracy", "length_penalty", "length_cost"])
def test_a_reward_that_never_moves_is_named_whatever_it_is_called(tmp_path, name):
    run = judged(
        tmp_path, [row | {f"rewards/{name}/mean": 0, "rewards/format/mean": row["reward"]} for row in rows(RISE)]
    )
    assert [(each.code, each.subject, each.severity) for each in run.findings] == [("reward.constant", name, "info")]
    assert run.verdict.is_healthy and f"(format rose; {name} did not)" in run.verdict.headline


def test_a_later_run_without_the_guard_outdates_its_files(tmp_path):
    """It may be a resume, or a new run."""
    train(tmp_path, **SAVING | {"max_steps": 20})
    os.utime(tmp_path / "run/guard/metrics.jsonl", (0, 0))
    assert read_run(tmp_path / "run").verdict.status == "ok"
    anew = shutil.copytree(tmp_path / "run", tmp_path / "anew")
    (anew / "trainer_state.json").write_text(json.dumps({"log_history": rows([0.8] * 20 + [0.1] * 15)}))
    make_trainer(tmp_path, stock=True, callbacks=[Accidents(21)], **SAVING | {"max_steps": 30}).train(True)
    for folder in (anew, tmp_path / "run"):
        assert "progress.collapse" in problems(read_run(folder))


@pytest.mark.parametrize("log", ["guard/metrics.jsonl", "checkpoint-35/trainer_state.json"])
def test_a_later_state_with_only_an_evaluation_does_not_hide_the_run(tmp_path, log):
    history = rows([0.8] * 20 + [0.1] * 15)
    (tmp_path / log).parent.mkdir()
    write_lines(tmp_path / log, history if "guard" in log else [{"log_history": history}])
    os.utime(tmp_path / log, (0, 0))
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 0, "eval_reward": 0.1}]}))
    assert "progress.collapse" in problems(read_run(tmp_path))


def test_a_named_checkpoint_of_another_run_does_not_get_the_folders_verdict(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures/third-release"
    folder = shutil.copytree(fixtures / "sliced", tmp_path / "run")
    foreign = shutil.copytree(fixtures / "callback/checkpoint-8", folder / "checkpoint-8", dirs_exist_ok=True)
    os.utime(foreign / "trainer_state.json", (0, 0))  # It is of the earlier run.
    assert "ratio.padding" in problems(read_run(folder))
    run = read_run(foreign)
    assert (run.verdict.step, problems(run)) == (8, set())


def test_a_guarded_run_keeps_what_its_reader_has_to_say(tmp_path):
    (tmp_path / "out.log").write_text("{'loss': 0.1, 'reward': 0.5}\n" * 5)
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard/findings.jsonl").touch()
    assert "The log has no step numbers" in str(read_run(tmp_path).verdict)


def test_a_checkpoint_is_judged_by_its_own_settings_and_not_those_of_a_further_one(tmp_path):
    for step, cap in ((100, 1024), (60, 64)):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows(RISE[:step])}))
        torch.save(SimpleNamespace(max_completion_length=cap), folder / "training_args.bin")
    assert read_run(tmp_path / "checkpoint-60").log.settings["max_completion_length"] == 64


def test_a_console_log_that_ends_in_ctrl_c_is_interrupted_on_the_page_too(tmp_path):
    ending = TRACEBACK.rpartition("torch")[0] + "KeyboardInterrupt\n"
    (tmp_path / "out.log").write_text("".join(f"{row}\n" for row in rows(RISE[:5])) + ending)
    assert "Interrupted at step" in read_run(tmp_path / "out.log").report().read_text()


def test_rows_after_the_last_stored_verdict_count(tmp_path):
    judge = from_step(24, lambda **_: 1 / 0)
    trainer = make_trainer(
        tmp_path, stock=True, reward_funcs=judge, callbacks=[GuardCallback(), Accidents(18)], **QUICK
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    verdict = read_run(tmp_path / "run").verdict
    assert verdict.step == 23 and verdict.status != "ok"


def test_an_evaluations_completions_are_not_taken_for_training(tmp_path):
    def judge(held_out, **columns):
        return [score * (not held) for score, held in zip(early_letters(**columns), held_out, strict=True)]

    data = {"train_dataset": prompts(held_out=lambda row: False), "eval_dataset": prompts(8, held_out=lambda row: True)}
    options = {"eval_strategy": "steps", "eval_steps": 4, "logging_steps": 2, "log_completions": True}
    options |= small(3) | {"max_steps": 16, "save_steps": 16}
    train(tmp_path, stock=True, reward_funcs=judge, num_completions_to_print=0, **QUICK | data | options)
    run = read_run(tmp_path / "run")
    assert not problems(run) and sorted(set(run.rollouts["step"])) == [2, 6, 10, 14]
