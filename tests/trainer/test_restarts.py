import errno
import json
import math
import shutil
import signal
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests.support.everything import everything, rows
from tests.support.faults import nan_gradient
from tests.support.routing import Script, kinds
from tests.support.tiny import finding, logged, make_trainer, problems, train, weights
from trl_grpo_guard import Finding
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.checkpoints import log_history
from trl_grpo_guard.monitor.upgrades import stored_snapshot

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
SAVING = {"save_strategy": "steps", "save_steps": 1}
ROUTED = SAVING | {"group_routing": True, "success_threshold": 0.5, "max_steps": 2}
MANY_END = {"max_completion_length": 8}  # With shorter completions, a note says that most are cut off.
FIXTURES = Path(__file__).parent.parent / "fixtures"


def stored_findings(folder):
    return [Finding(**line) for line in storage.read_lines(folder / "run/guard/findings.jsonl")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


EIGHT_STEPS = {
    "reused batches": lambda: {},
    "a stream": lambda: {"kl_mode": "reward", "num_iterations": 1, "train_dataset": rows().to_iterable_dataset()},
}


@pytest.fixture(scope="module")
def eight_steps(tmp_path_factory):
    """The finished trainers, by case."""
    trainers = {}
    for case, options in EIGHT_STEPS.items():
        trainers[case] = everything(tmp_path_factory.mktemp("eight"), share_prefixes=True, **options())
        trainers[case].train()
    return trainers


@pytest.mark.parametrize("case", EIGHT_STEPS)
def test_four_and_four_steps_equal_eight(tmp_path, eight_steps, case):
    whole = eight_steps[case]
    shutil.copytree(whole.args.output_dir, tmp_path / "run")
    resumed = everything(tmp_path, share_prefixes=True, **EIGHT_STEPS[case]())
    resumed.train(str(tmp_path / "run/checkpoint-4"))

    assert torch.equal(weights(whole), weights(resumed))
    assert list(whole.ledger) == list(resumed.ledger)
    assert {"mastered", "staged"} <= {task.status for task in whole.ledger}
    for key in ("guard/kl/beta", "guard/shadow/score", "guard/shadow/train_score", "guard/tokens/generated"):
        assert logged(whole, key) == logged(resumed, key)
    assert len(set(logged(whole, "guard/kl/beta")[4:])) > 1
    assert stored_findings(tmp_path) == resumed.findings == whole.findings != []
    steps = [line["step"] for line in storage.read_lines(tmp_path / "run/guard/metrics.jsonl") if "loss" in line]
    assert steps == list(range(1, 9))


def test_rows_that_json_cannot_hold_survive_the_ledger_and_a_restart(tmp_path):
    def run(resume, steps):
        def reward(picture, **columns):
            seen.extend((row, image.getpixel((0, 0))) for row, image in zip(columns["id"], picture, strict=True))
            return Script()(**columns)

        plain = kinds("right", "mixed", "mixed", "mixed", count=64)
        pictures = Dataset.from_list(
            [row | {"picture": Image.new("L", (2, 2), row["id"]), "raw": b"\xff"} for row in plain]
        )
        options = {"group_routing": True, "replay_fraction": 0.5, "shuffle_dataset": False, "max_steps": steps}
        stream = pictures.to_iterable_dataset()
        make_trainer(tmp_path, train_dataset=stream, reward_funcs=reward, **options | SAVING).train(resume)

    seen = []
    run(None, 2)
    seen.clear()
    run(True, 5)
    assert (0, 0) in seen and (1, 1) not in seen


@pytest.mark.parametrize("stock_first", [True, False])
def test_stock_and_guarded_checkpoints_resume_each_other(tmp_path, stock_first):
    options = SAVING | {"beta": 0.1, "save_steps": 2, "restore_callback_states_from_checkpoint": True}
    first = train(tmp_path, stock=stock_first, **options)
    second = make_trainer(tmp_path, stock=not stock_first, **options)
    second.train(str(tmp_path / "run/checkpoint-2"))
    assert torch.equal(weights(first), weights(second))
    assert not stock_first or not problems(second)


def cut(name):
    return lambda checkpoint: (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-40])


def remove(*names):
    return lambda checkpoint: [(checkpoint / name).unlink() for name in names]


def edit_the_schedule(checkpoint):
    torch.save(torch.load(checkpoint / "scheduler.pt") | {"base_lrs": [5e-4, 5e-4]}, checkpoint / "scheduler.pt")


NOT_WHOLE = {
    "weights": cut("model.safetensors"),
    "optimizer": cut("optimizer.pt"),
    "trainer state": cut("trainer_state.json"),
    "killed while saving": remove("trainer_state.json", "rng_state.pth"),
    "killed while rotating": remove("model.safetensors"),
}
GOOD_ENOUGH_FOR_STOCK = {
    "no optimizer": remove("optimizer.pt"),
    "no random state": remove("rng_state.pth"),
    "only the model": remove("optimizer.pt", "scheduler.pt", "rng_state.pth", "guard_state.json", "guard_arrays.npz"),
    "an edited schedule": edit_the_schedule,
    "no guard state": remove("guard_state.json"),
    "guard state cut short": cut("guard_state.json"),
    "arrays cut short": cut("guard_arrays.npz"),
}


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, weights(train(folder, **ROUTED))


@pytest.mark.parametrize("damage", NOT_WHOLE)
def test_a_checkpoint_that_is_not_whole_is_passed_over(tmp_path, saved_run, damage):
    shutil.copytree(saved_run[0] / "run", tmp_path / "run")
    NOT_WHOLE[damage](tmp_path / "run/checkpoint-2")
    trainer = make_trainer(tmp_path, stop_on="warning", **ROUTED)
    trainer.train(True)
    assert torch.equal(weights(trainer), saved_run[1])
    assert finding(trainer, "checkpoint.damaged").message.endswith("the run resumes from checkpoint-1.")
    assert trainer.stopped_by is None and trainer.verdict.headline.startswith("no problem now")


@pytest.mark.parametrize("change", GOOD_ENOUGH_FOR_STOCK)
def test_what_stock_resumes_from_is_resumed_from(tmp_path, saved_run, change):
    def resumed(name, **options):
        shutil.copytree(saved_run[0] / "run", tmp_path / name / "run")
        GOOD_ENOUGH_FOR_STOCK[change](tmp_path / name / "run/checkpoint-2")
        trainer = make_trainer(tmp_path / name, max_steps=3, **options)
        trainer.train(True)
        return trainer

    guarded = resumed("guarded")
    assert torch.equal(weights(guarded), weights(resumed("stock", stock=True)))
    assert problems(guarded) == ({"checkpoint.damaged"} if "cut short" in change else set())


@pytest.mark.parametrize(("asked", "plain_config"), [(True, False), ("true", True), ("run/checkpoint-1", False)])
def test_a_resume_that_is_given_on_the_config_is_made(tmp_path, saved_run, capsys, asked, plain_config):
    shutil.copytree(saved_run[0] / "run", tmp_path / "run")
    asked = str(tmp_path / asked) if "/" in str(asked) else asked
    trainer = train(tmp_path, resume_from_checkpoint=asked, plain_config=plain_config)
    assert trainer.state.log_history[0] == log_history(tmp_path / "run/checkpoint-1")[0]
    assert capsys.readouterr().err.count("is set on the config, so this resumes") == 1 and not problems(trainer)


def test_a_resume_on_the_config_serves_the_first_start_and_gives_way_to_the_call(tmp_path):
    first = train(tmp_path, resume_from_checkpoint=True, max_steps=1, **SAVING)
    again = make_trainer(tmp_path, resume_from_checkpoint=True, max_steps=1, **SAVING)
    again.train(resume_from_checkpoint=False)
    assert logged(again, "step_time") != logged(first, "step_time") and torch.equal(weights(again), weights(first))
    with pytest.raises(ValueError, match="there is no folder"):
        train(tmp_path, resume_from_checkpoint=str(tmp_path / "run/checkpoint-9"))


def test_a_first_save_that_was_cut_off_does_not_block_a_restart(tmp_path):
    train(tmp_path, max_steps=1, **SAVING)
    (tmp_path / "run/checkpoint-1/trainer_state.json").unlink()
    assert len(logged(train(tmp_path, resume_from_checkpoint=True, max_steps=2), "loss")) == 2


def test_a_resume_goes_on_with_the_run_that_saved_last_and_never_splices_two_logs(tmp_path):
    trial = train(tmp_path, max_steps=4, seed=1, save_strategy="steps", save_steps=4)
    latest = train(tmp_path, max_steps=2, **SAVING)
    resumed = make_trainer(tmp_path)
    resumed.train(True)
    assert logged(resumed, "reward")[:2] == logged(latest, "reward") != logged(trial, "reward")[:2]
    assert "of an earlier run" in finding(resumed, "checkpoint.damaged").summary

    make_trainer(tmp_path, max_steps=5).train(str(tmp_path / "run/checkpoint-4"))
    assert [line["step"] for line in storage.read_lines(tmp_path / "run/guard/metrics.jsonl") if "loss" in line] == [5]


def test_state_from_a_newer_format_is_refused_and_left_alone(tmp_path, saved_run):
    shutil.copytree(saved_run[0] / "run", tmp_path / "run")
    path = tmp_path / "run/checkpoint-2/guard_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match="format version 99"):
        make_trainer(tmp_path).train(True)
    assert contents(tmp_path / "run") == before


def test_a_new_run_in_the_same_folder_keeps_the_earlier_findings(tmp_path):
    train(tmp_path, top_p=0.8, max_steps=1)
    train(tmp_path, max_steps=1, **MANY_END)
    assert stored_findings(tmp_path) == []
    assert "ratio.truncated_sampling" in (tmp_path / "run/guard/earlier/1/findings.jsonl").read_text()


def test_a_full_disk_neither_ends_the_run_nor_loses_a_finding(tmp_path, monkeypatch):
    trainer, real_open = make_trainer(tmp_path, top_p=0.8, max_steps=4, **MANY_END), Path.open

    def open_on_a_full_disk(path, mode="r", *args, **kwargs):
        if path.parent.name == "guard" and "r" not in mode and trainer.state.global_step in (1, 2):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
    trainer.train()
    assert trainer.state.global_step == 4
    assert [found.code for found in stored_findings(tmp_path)] == ["ratio.truncated_sampling", "guard.write_failed"]


def test_a_non_finite_update_leaves_weights_and_optimizer_untouched(tmp_path):
    before = train(tmp_path, max_steps=1, weight_decay=0.1)
    trainer = make_trainer(tmp_path, max_steps=2, weight_decay=0.1)
    nan_gradient(2)(trainer)
    trainer.train()
    assert torch.equal(weights(trainer), weights(before))
    torch.testing.assert_close(
        trainer.optimizer.state_dict()["state"], before.optimizer.state_dict()["state"], rtol=0, atol=0
    )
    batch = load_file(Path(finding(trainer, "update.non_finite").evidence["batch"], "rank-0.safetensors"))
    assert len(batch["0/completion_ids"]) == len(batch["0/advantages"]) == 16


def test_a_run_of_non_finite_updates_ends_in_a_checkpoint_and_a_stop(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=20, max_skipped_updates=3, **MANY_END)
    nan_gradient(1, 3, 4, 5, 6, value=math.inf)(trainer)
    trainer.train()
    assert [(found.code, found.severity, found.step) for found in trainer.findings] == [
        ("update.non_finite", "warning", 1),
        ("update.non_finite", "warning", 3),
        ("update.non_finite", "error", 5),
        ("guard.stopped", "info", 5),
    ]
    assert all(
        tensor.isfinite().all() for tensor in load_file(tmp_path / "run/checkpoint-5/model.safetensors").values()
    )
    assert trainer.state.global_step == trainer.stopped_by.step == 5


def test_stop_on_keeps_and_names_the_last_checkpoint_before_the_trouble(tmp_path):
    trainer = make_trainer(
        tmp_path, max_steps=20, stop_on="warning", save_strategy="steps", save_steps=2, save_total_limit=1, **MANY_END
    )
    nan_gradient(5)(trainer)
    trainer.train()
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-5"]
    assert finding(trainer, "guard.stopped").evidence["last_good_checkpoint"] == str(tmp_path / "run/checkpoint-4")


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_what_earlier_releases_stored_still_opens(tmp_path, eight_steps, stored):
    """These files are never regenerated. A new format adds a folder, and a migration for the old ones."""
    # The stored releases have the guard's files, and no weights.
    shutil.copytree(Path(eight_steps["reused batches"].args.output_dir, "checkpoint-4"), tmp_path / "run/checkpoint-4")
    shutil.copytree(stored / "checkpoint", tmp_path / "run/checkpoint-4", dirs_exist_ok=True)
    shutil.copytree(stored / "guard", tmp_path / "run/guard", dirs_exist_ok=True)
    resumed = everything(tmp_path, max_steps=4)
    resumed.train(True)
    snapshot = stored_snapshot(storage.read_json(stored / "guard/snapshot.json"), [])
    assert resumed.findings == [Finding(**line) for line in storage.read_lines(stored / "guard/findings.jsonl")] != []
    assert resumed.ledger.most_urgent(200) == snapshot.tasks != []
    further = everything(tmp_path, max_steps=5, max_completion_length=3)
    further.train(True)
    assert logged(further, "guard/kl/beta")[4] == storage.read_json(stored / "checkpoint/guard_state.json")["beta"]


def test_a_checkpoint_saved_on_sigterm_resumes(tmp_path):
    class Preempt(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            next(
                c for c in first.callback_handler.callbacks if hasattr(c, "jit_manager")
            ).jit_manager.is_checkpoint_requested = True

    handler = signal.getsignal(signal.SIGTERM)
    first = make_trainer(tmp_path, enable_jit_checkpoint=True, callbacks=[Preempt()], **MANY_END)
    first.train()
    signal.signal(signal.SIGTERM, handler)
    second = make_trainer(tmp_path, **MANY_END)
    second.train(True)
    assert first.state.global_step < second.state.global_step == 3
    assert second.findings == []
