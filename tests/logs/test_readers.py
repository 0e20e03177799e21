import json
import math
import subprocess
import sys

import pytest

from tests.reporting.stored_runs import make_snapshot, store_run
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.runs import folders
from trl_grpo_guard.runs.reading import read_log

ROWS = [{"step": 5, "loss": 0.5, "reward": 0.25}, {"step": 10, "loss": 0.25, "reward": 0.75}]
TOTALS = {"step": 10, "train_runtime": 3.0, "train_loss": 0.4}
WIPE = "\r" + " " * 45 + "\r"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def state(rows, **fields):
    return json.dumps({"log_history": rows, **fields}, indent=2)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def bar(count, total=500):
    return f"\r{100 * count // total:3}%|█▋   | {count}/{total} [00:10<02:00,  1.2it/s]"


def has_own_steps(log):
    return not any("has no step numbers" in remark for remark in log.remarks)


def column(log, key):
    return [row.get(key) for row in log.rows]


@pytest.fixture
def read(tmp_path):
    return lambda content, name="log": read_log(write(tmp_path / name, content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        state(ROWS),
        json.dumps(ROWS),
        json.dumps({"tags": ["a"], "history": ROWS}),
        lines(ROWS) + '{"step": 15, "lo',
        "".join(f"{row}\r\n" for row in ROWS) + "{'step': 15, 'loss': 0.1",
        "step,loss,reward\r\n5,0.5,0.25\r\n10,0.25,0.75\r\n15,0.",
    ],
    ids=["state", "list", "wrapped", "jsonl", "console", "csv"],
)
def test_a_format_is_known_by_its_content(read, tmp_path, text, encoding):
    log = read(text.encode(encoding))
    assert (log.rows, log.folder, log.source) == (ROWS, tmp_path, tmp_path / "log")
    assert (has_own_steps(log), log.finished, log.max_steps, log.damaged) == (True, False, None, [])
    assert type(log.rows[0]["step"]) is int


def test_only_numbers_are_kept_and_old_names_stay(read):
    row = {"step": "2", "completion_length": "7.5", "kl": math.inf, "loss": math.nan, "huge": 10**400}
    log = read(json.dumps([row | {"a": None, "b": "text", "c": "", "d": [1], "e": True}, 3, {"step": -1, "kl": 1}]))
    assert repr(log.rows) == "[{'step': 2, 'completion_length': 7.5, 'kl': inf, 'loss': nan}]"


@pytest.mark.parametrize(
    ("text", "finished"),
    [
        (state([*ROWS, TOTALS], max_steps=20, global_step=10), True),
        (state(ROWS, max_steps=12, global_step=12), True),
        (state(ROWS, max_steps=12, global_step=10), False),
        (state([ROWS[0], TOTALS | {"step": 5}, ROWS[1]], max_steps=12, global_step=10), False),
    ],
)
def test_finished(read, text, finished):
    log = read(text)
    assert (log.rows, log.finished) == (ROWS, finished)


def test_a_resume_undoes_later_steps_and_a_late_evaluation_does_not(read):
    first = [{"step": step, "reward": 0} for step in (1, 2, 3, 4)] + [{"step": 4, "eval_reward": 0}]
    log = read(lines([*first, {"step": 2, "reward": 1}, {"step": 3, "reward": 1}, {"step": 1, "eval_reward": 2}]))
    assert log.rows == [{"step": 1, "reward": 0, "eval_reward": 2}, {"step": 2, "reward": 1}, {"step": 3, "reward": 1}]


def test_console_values(read):
    log = read(
        b"\xff noise {'learning_rate': 0.1, 'max_steps': 9}\n{'reward': 9.0, 'answer': 4}\n"
        b"[rank0]: 2025-01-02 10:00:00 \x1b[32m{'loss': '-1e-05', 'grad_norm': nan, 'kl': -inf, 'a': np.float64(0.5), "
        b"'b': tensor(2., device='cuda:0'), 'c': None, 'd': \"x, 'kl': 3\", 'e': {'loss': 7}, 'f': [1, 2], "
        b"'reward': \x1b[1m1\x1b[0m}\n"
    )
    assert repr(log.rows) == (
        "[{'loss': -1e-05, 'grad_norm': nan, 'kl': -inf, 'a': 0.5, 'b': 2.0, 'reward': 1.0, 'step': 1}]"
    )
    assert (has_own_steps(log), log.max_steps) == (False, None)


def test_console_steps_come_from_the_training_bar(read):
    log = read(
        f"Loading{bar(2, 2)}\n{bar(35)}{{'loss': 1}}\n{bar(36)}{bar(70)}\n{{'loss': 2}}\n"
        f"{bar(3, 8)}\n{{'eval_loss': 3}}\n{bar(500)}{{'loss': 4}}\n"
    )
    assert log.rows == [{"loss": 1, "step": 35}, {"loss": 2, "eval_loss": 3, "step": 70}, {"loss": 4, "step": 500}]
    assert (has_own_steps(log), log.max_steps, log.finished) == (True, 500, True)


def test_the_redrawn_bar_is_trusted_over_a_stale_one(read):
    log = read(f"{bar(1)}{WIPE}{{'loss': 1}}\n{bar(2)}{WIPE}{{'loss': 2}}\n{bar(4)}")
    assert column(log, "step") == [2, 4]


def test_rows_that_came_in_bursts_are_spread_over_the_bars_steps(read):
    log = read(f"{bar(20)}{{'loss': 1}}\n{{'loss': 2}}\n{bar(40)}{{'loss': 3}}\n{{'loss': 4}}\n")
    assert (column(log, "step"), has_own_steps(log), log.max_steps) == ([10, 20, 30, 40], False, 500)
    assert "a row every 10 steps" in log.remarks[0]


def test_a_logged_step_is_trusted_over_a_bar(read):
    log = read(f"{bar(3)}{{'loss': 1, 'global_step': 7}}\n{bar(4)}{{'loss': 1, 'global_step/max_steps': '8/90'}}")
    assert (log.rows, log.max_steps) == ([{"step": 7, "loss": 1}, {"step": 8, "loss": 1}], 90)


def test_a_line_that_several_ranks_printed_counts_once(read):
    log = read("[rank0]:{'loss': nan, 'step_time': 1}{'loss': nan, 'step_time': 2}\n" + "{'loss': 2}\n" * 3)
    assert column(log, "step") == [1, 2]


def test_equal_rows_of_different_steps_both_count(read):
    assert column(read(f"{bar(1)}{{'loss': 0}}\n{bar(2)}{{'loss': 0}}\n"), "step") == [1, 2]


def test_without_steps_the_epoch_shows_a_resume(read):
    rows = [{"loss": loss, "epoch": epoch} for loss, epoch in enumerate([0.1, 0.3, 0.4, 0.2])]
    log = read("\n".join(map(str, [*rows, {"eval_loss": 5}, {"train_runtime": "9"}])))
    assert (column(log, "loss"), column(log, "eval_loss"), log.finished) == ([0, 3], [None, 5], True)


def test_wandb_history(read):
    log = read(
        ",_step,_runtime,profiling/Time taken: GRPOTrainer.f,train/global_step,train/reward,eval/reward,train/kl,note\n"
        "0,0,1.0,0.2,,,,,\n1,1,1.1,,10.0,0.5,,Infinity,hi\n2,2,1.2,0.3,10.0,,,,\n3,3,1.3,,10.0,,0.25,,\n"
        f"4,4,1.4,,20.0,0.75,,,\n5,5,1.5,,,,,,{'x' * 200_000}\n6,6,1.6,,30.0,1,,,\n"
    )
    assert log.rows == [
        {"step": 10, "reward": 0.5, "kl": math.inf, "eval_reward": 0.25},
        {"step": 20, "reward": 0.75},
        {"step": 30, "reward": 1},
    ]


@pytest.mark.parametrize(("axis", "steps", "known"), [("train/global_step", [7, 14], True), ("Step", [1, 2], False)])
def test_wandb_panel(read, axis, steps, known):
    names = [axis, "a - b - _step", *(f"a - b - train/reward{end}" for end in ("", "__MIN", "__MAX"))]
    log = read(",".join(f'"{name}"' for name in names) + '\n"7","70","0.5","0","1"\n"14","140","1","0","1"')
    assert (log.rows, has_own_steps(log)) == (
        [{"step": steps[0], "reward": 0.5}, {"step": steps[1], "reward": 1}],
        known,
    )


@pytest.mark.parametrize(
    "text", ["Step,red - train/reward,blue - train/reward\n1,2,3\n", "Name,train/reward\nred,1\nblue,2\n"]
)
def test_several_runs_in_an_export_are_named(read, text):
    with pytest.raises(ValueError, match=r"several runs \(log red, log blue\)"):
        read(text)


@pytest.mark.parametrize("part", ["", "guard", "guard/metrics.jsonl", "guard/snapshot.json"])
def test_guarded_folder(tmp_path, part):
    write(tmp_path / "trainer_state.json", state(ROWS[:1]))
    store_run(tmp_path, make_snapshot(max_steps=40))
    ours = lines({"format_version": 1} | row for row in [*ROWS, TOTALS])
    metrics = write(tmp_path / "guard/metrics.jsonl", '{"step": 1, "loss": 9}\n[1]\n' + ours + '{"format_v')
    log = read_log(tmp_path / part)
    assert (log.folder, log.source, log.rows, log.max_steps, log.finished) == (tmp_path, metrics, ROWS, 40, True)


def test_a_later_format_is_refused(tmp_path):
    write(tmp_path / "guard/metrics.jsonl", '{"format_version": 99, "step": 1}\n')
    with pytest.raises(storage.NewerFormatError):
        read_log(tmp_path)


@pytest.mark.parametrize(("content", "damaged"), [("", []), ("junk", ["guard/metrics.jsonl"])])
def test_a_guarded_folder_may_have_no_rows(tmp_path, content, damaged):
    write(tmp_path / "guard/metrics.jsonl", content)
    log = read_log(tmp_path)
    assert (log.rows, log.source, log.damaged) == ([], None, damaged)


def test_the_newest_readable_checkpoint_is_read_unless_one_is_named(tmp_path):
    write(tmp_path / "checkpoint-5/trainer_state.json", state(ROWS[:1]))
    write(tmp_path / "checkpoint-10/trainer_state.json", state(ROWS))
    write(tmp_path / "checkpoint-15/trainer_state.json", state(ROWS)[:-20])
    log = read_log(tmp_path)
    assert (log.rows, log.damaged) == (ROWS, ["checkpoint-15/trainer_state.json"])
    for part in ("checkpoint-5", "checkpoint-5/trainer_state.json"):
        log = read_log(tmp_path / part)
        assert (log.folder, log.rows) == (tmp_path, ROWS[:1])


def test_a_folder_with_one_log_among_other_files(tmp_path):
    folder = tmp_path / "guard"
    write(folder / "vocab.json", '{"loss": 1, "step": 2}')
    write(folder / "data.jsonl", '{"question": "a", "answer": 3}\n')
    source = write(folder / "train.log", lines(ROWS))
    log = read_log(folder)
    assert (log.folder, log.source, log.rows) == (folder, source, ROWS)
    write(folder / "other.log", lines(ROWS))
    with pytest.raises(ValueError, match=r"several runs \(other.log, train.log\)"):
        read_log(folder)


BAD_FILES = {
    "empty": "",
    "binary": bytes(range(256)) * 20,
    "prose": "The loss, and the reward\nare not here.",
    "other table": "width,height\n1,2\n",
    "other rows": '[{"width": 1}]',
    "deep list": "[" * 100_000,
    "deep object": '{"a":' * 100_000,
    "huge int": '[{"loss": ' + "9" * 5000 + "x}]",
    "wrong shape": '{"log_history": {"a": 3}}',
    "only totals": state([TOTALS]),
    "open quotes": "{'" + ", 'a': \"" * 50_000,
}


@pytest.mark.parametrize("name", ["log", "log.json", "log.csv"])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_file_that_is_no_log(read, kind, name):
    with pytest.raises(ValueError, match="holds no training log"):
        read(BAD_FILES[kind], name)


def test_a_missing_path_and_a_folder_with_no_run(tmp_path):
    with pytest.raises(ValueError, match="There is no file or folder at"):
        read_log(tmp_path / "missing")
    write(tmp_path / "trainer_state.json", "[")
    with pytest.raises(ValueError, match=r"holds no run.*could not read trainer_state.json"):
        read_log(tmp_path)


@pytest.mark.parametrize("name", ["train.log", "trainer_state.json", "guard/metrics.jsonl"])
def test_a_file_past_the_limit(tmp_path, name):
    with write(tmp_path / name, "").open("wb") as file:
        file.truncate(folders.MAX_FILE_BYTES + 1)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match="more than 256 MiB"):
            read_log(path)


def test_reading_text_imports_nothing_heavy(tmp_path):
    write(tmp_path / "trainer_state.json", state(ROWS))
    code = (
        "import pathlib, sys; from trl_grpo_guard.runs import reading;"
        "reading.read_log(pathlib.Path(sys.argv[1]));"
        "print({'torch', 'trl', 'transformers', 'wandb', 'pandas', 'pyarrow', 'tensorboard'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
