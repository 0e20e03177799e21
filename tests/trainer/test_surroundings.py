"""What others do to a run's folder, streams and arguments. Stock TRL finishes through all of it."""

import errno
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TrainerCallback

from tests.support.routing import Script, kinds
from tests.support.tiny import EOS, early_letters, logged, make_trainer, problems, train, weights
from trl_grpo_guard import GuardCallback, Watch, read_run, steps_by_delimiter
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.checkpoints import checkpoints_in, why_not_whole
from trl_grpo_guard.rewards import resilient
from trl_grpo_guard.trainer.weights import bytes_to_save

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)
SAVING = {"save_strategy": "steps", "save_steps": 1, "top_p": 0.8, "max_steps": 3}
FOREIGN_FILES = {
    "curriculum.bin": pickle.dumps({"level": 2}),
    "samples.json": b'{"a": 1}\n{"a": 2}\n',
    "._config.json": b"\x00\x05\x16\x07",
    "._model.safetensors": b"\x00\x05\x16\x07",
    "ema.safetensors": b"",
    "optimizer_notes.pt": b"notes",
    "eval/scores.npz": b"",
    "eval/config.json": b"",
}
FOREIGN_LINES = [b'{"note": "restarted"}', b"[1]", b"7", b'{"format_version": 1, "step": "two"}', b"\xff", b"[" * 10**5]


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder / "run", weights(train(folder, **SAVING))


@pytest.fixture
def run(tmp_path, saved_run):
    """It was cut off after its second checkpoint."""
    return shutil.copytree(saved_run[0], tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-3"))


def resume(run, asked=True, **options):
    trainer = make_trainer(run.parent, **SAVING | options)
    trainer.train(asked)
    return trainer


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_files_that_others_add_change_or_remove_do_not_damage_a_checkpoint(run, saved_run):
    checkpoint = run / "checkpoint-2"
    (checkpoint / "eval").mkdir()
    for name, content in FOREIGN_FILES.items():
        (checkpoint / name).write_bytes(content)
    (checkpoint / "tokenizer.json").unlink()
    trainer = resume(run)
    assert problems(trainer) == {"ratio.truncated_sampling"} and torch.equal(weights(trainer), saved_run[1])
    (checkpoint / "model.safetensors").unlink()
    assert why_not_whole(checkpoint, True) == "it lacks the weights"


@pytest.mark.parametrize("asked", [None, True], ids=["anew", "resumed"])
def test_foreign_lines_are_passed_over_and_kept(run, asked):
    for name in ("metrics.jsonl", "findings.jsonl"):
        with (run / "guard" / name).open("ab") as file:
            file.write(b"\n".join([*FOREIGN_LINES, b'{"format_version": 1, "code": "x", "step": []}']))
    assert [found.code for found in read_run(run).findings] == ["ratio.truncated_sampling"]
    trainer = resume(run, asked)
    assert problems(trainer) == {"ratio.truncated_sampling"}
    assert read_run(run).metrics.step.tolist() == [1, 2, 3]
    assert all(
        FOREIGN_LINES[0] in (run / "guard/earlier/1" / name).read_bytes()
        for name in ("metrics.jsonl", "findings.jsonl")
    )


WRONG_STATES = {
    "empty": lambda state: {"format_version": 2},
    "monitor": lambda state: state | {"monitor": []},
    "findings": lambda state: state | {"monitor": state["monitor"] | {"log": {"findings": [{"code": 1}], "cases": []}}},
    "experiments": lambda state: state | {"experiments": {"schedule": {"other": 1}}},
}


@pytest.mark.parametrize("wrong", WRONG_STATES)
def test_state_of_the_wrong_shape_costs_no_checkpoint(run, saved_run, wrong):
    edit(run / "checkpoint-2/guard_state.json", WRONG_STATES[wrong])
    callback = GuardCallback()
    assert (
        resume(shutil.copytree(run, run.parent / "copy/run"), stock=True, callbacks=[callback]).state.global_step == 3
    )
    assert "guard.internal_error" not in problems(callback)
    trainer = resume(run)
    assert [found.code for found in trainer.findings] == ["checkpoint.damaged", "ratio.truncated_sampling"]
    assert "resumes from checkpoint-2" in trainer.findings[0].message
    assert torch.equal(weights(trainer), saved_run[1])


def test_rollbacks_and_a_snapshot_of_the_wrong_shape(run, saved_run):
    storage.write_json(run / "guard/rollbacks.json", {"rollbacks": [{"to_step": "one"}]})
    edit(run / "guard/snapshot.json", lambda snapshot: snapshot | {"step": "three"})
    assert "snapshot.json" in read_run(run).report().read_text()
    trainer = resume(run)
    assert [found.code for found in trainer.findings].count("checkpoint.damaged") == 1
    assert (run / "guard/unreadable-rollbacks.json").is_file() and torch.equal(weights(trainer), saved_run[1])


def test_a_reward_that_leaves_the_model_in_eval_mode(tmp_path):
    def trained(score=early_letters, **options):
        def judge(**kwargs):
            trainer.model.eval()
            return score(**kwargs)

        trainer = make_trainer(
            tmp_path,
            reward_funcs=judge,
            **{"num_generations_eval": 2, "beta": 0.1, "max_completion_length": 3} | options,
        )
        trainer.train()
        return trainer

    guarded = trained()
    assert torch.equal(weights(guarded), weights(trained(stock=True))) and not problems(guarded)
    rows = kinds("mixed", "mixed", "mixed", "right", count=64)  # A refill of one group is no multiple of 3 rows.
    routed = trained(Script(), train_dataset=rows, group_routing=True, kl_mode="reward", num_generations_eval=3)
    assert max(logged(routed, "guard/routing/refill_rounds")) > 0 and len(logged(routed, "reward")) == 3


def test_a_reward_that_changes_its_arguments_in_place(tmp_path):
    def strips(completion_ids, completions, **kwargs):
        scores = early_letters(completion_ids)
        for ids in completion_ids:
            if ids[-1] == EOS:
                ids.pop()
        completions[:] = [text.upper() for text in completions]
        return scores

    options = {"max_steps": 2, "max_completion_length": 6}
    guarded = train(tmp_path, reward_funcs=strips, **options)
    assert torch.equal(weights(guarded), weights(train(tmp_path, stock=True, reward_funcs=strips, **options)))
    assert not problems(guarded)
    steps = {"step_reward_funcs": steps_by_delimiter(lambda step, earlier, **row: len(step), "j")} | options
    assert torch.equal(weights(train(tmp_path, reward_funcs=strips, **steps)), weights(train(tmp_path, **steps)))


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "missing"])
def test_a_stderr_that_cannot_be_written(tmp_path, monkeypatch, is_closed):
    def flaky(**kwargs):
        calls.append(None)
        return early_letters(**kwargs) if len(calls) > 1 else 1 / 0

    calls, trainer = [], make_trainer(tmp_path, top_p=0.8, reward_funcs=resilient(flaky), max_steps=1)
    (closed := io.StringIO()).close()
    with monkeypatch.context() as patch:
        patch.setattr("trl_grpo_guard.rewards.logger.propagate", False)  # pytest's handler would take the line
        patch.setattr(sys, "stderr", closed if is_closed else None)
        trainer.train()
    assert problems(trainer) == problems(read_run(tmp_path / "run")) == {"ratio.truncated_sampling"}


def test_a_pipe_whose_reader_has_left_does_not_change_the_exit_code():
    reading, writing = os.pipe()
    os.close(reading)
    script = "from trl_grpo_guard.report.console import show; show('a'); show('b')"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    assert subprocess.run([sys.executable, "-c", script], stderr=writing, env=environment).returncode == 0
    os.close(writing)


def test_two_writers_of_one_file_never_meet(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: storage.write_json(tmp_path / "shared.json", {"n": [n] * n}), range(100)))
    assert [path.name for path in tmp_path.iterdir()] == ["shared.json"] and storage.read_json(tmp_path / "shared.json")


def test_two_runs_at_once_in_one_folder_mix_nothing(tmp_path, capsys):
    class Neighbour(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 2:
                self.trainer = train(tmp_path, **SAVING | {"max_steps": 2, "save_total_limit": 1, "top_p": 1.0})

    neighbour = Neighbour()
    first = train(tmp_path, callbacks=[neighbour], **SAVING | {"max_steps": 4})
    assert "Another run is at work" in capsys.readouterr().err
    for trainer, folder, saved in [(first, "run", [1, 2, 3, 4]), (neighbour.trainer, "run/concurrent-1", [2])]:
        run = read_run(tmp_path / folder)
        assert run.metrics["reward"].tolist() == pytest.approx(logged(trainer, "reward"))
        assert problems(run) == problems(trainer)
        assert list(checkpoints_in(tmp_path / folder)) == saved
    assert problems(first) == {"ratio.truncated_sampling"} and not problems(neighbour.trainer)


def test_a_run_that_resumes_beside_a_live_one_writes_nothing_over_it(tmp_path):
    class Neighbour(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 1:
                second = train(tmp_path, resume_from_checkpoint=True, **SAVING)
                self.found = sorted(path.name for path in (tmp_path / "run").iterdir() if path.name[0] in "cm")
                kwargs["model"].save_pretrained(tmp_path / "run")
                first_model = (tmp_path / "run/model.safetensors").read_bytes()
                second.save_model(str(tmp_path / "run"))
                assert (tmp_path / "run/model.safetensors").read_bytes() == first_model
                assert "checkpoint.wrong_model" not in problems(second)

    neighbour = Neighbour()
    train(tmp_path, callbacks=[neighbour], resume_from_checkpoint=True, **SAVING)
    assert neighbour.found == ["checkpoint-1", "concurrent-1"]
    assert list(checkpoints_in(tmp_path / "run/concurrent-1")) == [2, 3]
    assert (tmp_path / "run/concurrent-1/model.safetensors").is_file()


def test_a_run_in_another_process_keeps_its_folder(tmp_path):
    script = (
        "import sys; from trl_grpo_guard import Watch; watch = Watch(sys.argv[1]); watch.step([[0, 1]]); "
        "print(flush=True); input(); watch.step([[0, 1]]); watch.finish()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    other = subprocess.Popen([sys.executable, "-c", script, tmp_path / "run"], **pipes)
    other.stdout.readline()
    train(tmp_path, stock=True, callbacks=[GuardCallback()], max_completion_length=2)
    other.communicate(b"\n", timeout=60)
    assert [len(read_run(tmp_path / name).metrics) for name in ("run", "run/concurrent-1")] == [2, 3]


@pytest.mark.parametrize("asked", [None, True], ids=["anew", "resumed"])
def test_files_of_the_users_in_the_guards_folder_are_never_lost(run, asked):
    names = ["notes.txt", "settings.json", "snapshot.json", "rollouts/mine.jsonl", "earlier/1/mine.json"]
    for name in names:
        (run / "guard" / name).parent.mkdir(parents=True, exist_ok=True)
        (run / "guard" / name).write_text(f'{{"mine": "{name}"}}')
    resume(run, asked)
    for _ in range(12):  # More starts than are kept.
        Watch(run).finish()
    kept = {path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert [name for name in names if f'{{"mine": "{name}"}}'.encode() not in kept] == []


def test_earlier_starts_are_bounded(tmp_path):
    for _ in range(14):
        watch = Watch(tmp_path)
        watch.step([[0, 1]], prompts=["a"], completions=[["b", "c"]])
        watch.finish()
    earlier = tmp_path / "guard/earlier"
    assert sorted(int(path.name) for path in earlier.iterdir()) == list(range(4, 14))
    assert {path.parts[-3] for path in earlier.glob("*/rollouts/*")} == {"13"}


def test_the_rollout_log_leaves_room_for_the_saves(tmp_path, monkeypatch):
    """The disk has room for a checkpoint, the last model and the rollouts of a few steps."""
    usage = shutil.disk_usage(tmp_path)

    def rollout_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob("run/guard/rollouts/*"))

    trainer = make_trainer(tmp_path, max_steps=6, save_strategy="steps", save_steps=6, max_completion_length=3)
    for_the_saves = bytes_to_save(trainer.model, with_optimizer=True) + bytes_to_save(trainer.model, False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=for_the_saves + 15_000 - rollout_bytes()))
    trainer.train()
    assert 0 < rollout_bytes() <= 15_000


def test_a_save_that_runs_out_of_room_is_made_again_without_the_rollouts(tmp_path, monkeypatch):
    """As under a quota, which no figure of free space shows."""
    save = torch.save

    def save_under_a_quota(*args, **kwargs):
        if list(tmp_path.glob("run/guard/rollouts/*")):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        save(*args, **kwargs)

    monkeypatch.setattr(torch, "save", save_under_a_quota)
    trainer = train(tmp_path, save_strategy="steps", save_steps=3, max_completion_length=3)
    assert why_not_whole(tmp_path / "run/checkpoint-3", with_optimizer=True) is None and not problems(trainer)
