import math
import sys

import pytest
from torch.utils.tensorboard import SummaryWriter

from trl_grpo_guard.runs.reading import read_log


def write_events(folder, scalars, **options):
    with SummaryWriter(folder) as writer:
        writer.add_text("args", '{"max_steps": 8}')
        for step, tag, value in scalars:
            writer.add_scalar(tag, value, step, **options)
    return next(folder.iterdir())


@pytest.mark.parametrize("new_style", [False, True])
def test_the_totals_leave_the_last_step_whole(tmp_path, new_style):
    scalars = [
        (2, "train/reward", 0.5),
        (2, "train/kl", math.inf),
        (2, "eval/reward", 1),
        (2, "train/train_runtime", 3),
    ]
    path = write_events(tmp_path, scalars, new_style=new_style).rename(tmp_path / "renamed")
    log = read_log(path)
    assert log.rows == [{"step": 2, "reward": 0.5, "kl": math.inf, "eval_reward": 1}]
    assert (log.max_steps, log.finished) == (8, True)


def test_files_are_joined_in_the_order_of_their_writing(tmp_path):
    write_events(tmp_path / "runs/Nov30", [(step, "train/reward", 0) for step in (1, 2, 3, 4, 5)])
    resumed = write_events(tmp_path / "runs/Dec01", [(step, "train/reward", 1) for step in (2, 3, 4)])
    resumed.write_bytes(resumed.read_bytes()[:-9])
    (tmp_path / "runs/Dec01/events.out.tfevents.0").write_bytes(b"junk" * 9)
    log = read_log(tmp_path)
    assert log.rows == [{"step": 1, "reward": 0}, {"step": 2, "reward": 1}, {"step": 3, "reward": 1}]
    assert (log.finished, log.damaged) == (False, ["runs/Dec01/events.out.tfevents.0"])


@pytest.mark.parametrize(
    ("share", "junk", "kept"),
    [
        (0.34, b"\0" * 200, 95),
        (0.34, b"junk" * 50, 95),
        (0.5, None, 99),
        (0, b"\0" * 50, 100),
        (0.98, b"j" * 500, 97),
    ],
    ids=["zeros", "junk", "one byte", "the start", "the end"],
)
def test_a_damaged_block_is_passed_over_and_named(tmp_path, share, junk, kept):
    path = write_events(tmp_path, [(step, "train/reward", step / 128) for step in range(1, 101)])
    whole = path.read_bytes()
    assert read_log(path).remarks == []
    start = int(share * len(whole))
    junk = junk or bytes([whole[start] ^ 0xFF])  # Times and checksums differ from run to run, so no fixed byte will do.
    path.write_bytes(whole[:start] + junk + whole[start + len(junk) :])
    log = read_log(path)
    assert len(log.rows) >= kept and all(row["reward"] == row["step"] / 128 for row in log.rows)
    assert log.remarks == ["Part of the TensorBoard events is damaged, and was passed over."]


def test_a_folder_of_several_runs_is_refused(tmp_path):
    for name in ("a", "b"):
        write_events(tmp_path / name / "runs/Dec01", [(1, "train/reward", 0)])
    with pytest.raises(ValueError, match=r"several runs \(a, b\)"):
        read_log(tmp_path)


def test_without_the_extra_the_error_says_how_to_install_it(tmp_path, monkeypatch):
    path = write_events(tmp_path, [(1, "train/reward", 0)])
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    for given in (tmp_path, path):
        with pytest.raises(ValueError, match=r"pip install 'trl-grpo-guard\[tensorboard\]'"):
            read_log(given)
