"""Notebooks, other trainers' keys, and logs as people save them."""

import gzip
import json

import pandas
import pytest

from tests.logs.test_readers import ROWS, bar, column, has_own_steps, lines, state, write
from tests.reporting.stored_runs import store_settings
from trl_grpo_guard import read_run
from trl_grpo_guard.runs import folders
from trl_grpo_guard.runs.reading import LogReader, read_log

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n'


@pytest.fixture
def read(tmp_path):
    return lambda content, name="log", **options: read_log(write(tmp_path / name, content), **options)


@pytest.fixture
def read_all(tmp_path):
    return lambda content, name="log": LogReader().read(write(tmp_path / name, content))


def shown(table, done, total):
    drawn = pandas.DataFrame(table[1:], columns=table[0]).to_html(index=False)
    page = f"<div><progress value='{done}' max='{total}'></progress></div>{drawn}<p>"
    return {"output_type": "display_data", "data": {"text/html": page.splitlines(True)}}


def notebook(*cells):
    return json.dumps({"nbformat": 4, "cells": [{"source": "# notes"}, *({"outputs": cell} for cell in cells)]})


def test_a_notebooks_table(read):
    table = [["Step", "Training Loss", "reward", "rewards / Exact / mean"], [1, 0.5, 0.25, 1.0], [2, "No log", 0.75, 0]]
    log = read(notebook([shown(table, 3, 9), {"ename": "KeyboardInterrupt"}], [{"ename": "NameError"}]))
    assert log.rows == [
        {"step": 1, "loss": 0.5, "reward": 0.25, "rewards/Exact/mean": 1},
        {"step": 2, "reward": 0.75, "rewards/Exact/mean": 0},
    ]
    assert (log.state, log.max_steps) == ("interrupted", 9)
    exported = read("<html>" + "".join(shown(table, 9, 9)["data"]["text/html"]))
    assert (exported.rows, exported.state) == (log.rows, "finished")


def test_the_columns_that_an_evaluation_adds_are_not_of_training(read):
    table = [["Step", "Training Loss", "Validation Loss", "Reward", "Reward Std"], [5, 1, 2, 3, 4]]
    (row,) = read(notebook([shown(table, 5, 5)])).rows
    assert row == {"step": 5, "loss": 1, "eval_loss": 2, "eval_reward": 3, "eval_reward_std": 4}


def test_a_notebook_that_printed_its_rows_or_shows_only_the_loss(read, tmp_path):
    only_loss = shown([["Step", "Training Loss"], [5, 0.5], [10, 0.25]], 10, 10)
    assert read(notebook([only_loss, {"text": [f"{row}\n" for row in ROWS]}])).rows == ROWS
    with pytest.raises(ValueError, match="notebook shows only the loss"):
        read_run(write(tmp_path / "a.ipynb", notebook([only_loss])))


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[36m(TaskRunner pid=1)\x1b[0m step:7 - actor/lr:0.000 - critic/score/mean:np.float64(0.5) - "
        "actor/kl_loss:0.25 - response_length/mean:80.0\nstep:8 - critic/score/mean:0.1",
        '{"step": 7, "data": {"critic/score/mean": 0.5, "actor/kl_loss": 0.25, "response_length/mean": 80}}',
        "(Trainer pid=1) INFO ✨ Global step 7: {'reward': 0.5, 'kl': 0.25, 'response_length': 80.0}",
        '{"reward": 0.5, "kl": 0.25, "completions/mean_length": 80, "global_step/max_steps": "7/9"}',
        "{'reward': 0.5, 'kl': 0.25, 'completions/mean_length': 80, 'iteration': '7/9', 'elapsed_time': '3m 12s'}",
        "Iteration,reward,kl,completions/mean_length\n7/9,0.5,0.25,80\n",
    ],
    ids=["verl", "verl's file", "OpenRLHF", "ms-swift", "Megatron-SWIFT", "its table"],
)
def test_other_trainers_give_the_same_row(read, text):
    assert read(text).rows == [{"step": 7, "reward": 0.5, "kl": 0.25, "completions/mean_length": 80}]


@pytest.mark.parametrize(
    "evaluation",
    [
        "global_step 2, eval_metrics: {'eval_math_pass4': 0.9, 'eval_math_pass1': 0.75}",
        "global_step 2, eval_metrics: {'eval/eval_math_pass1': 0.75, 'eval/global_step': 2}",
        "eval_metrics: {'eval_math_pass1': 0.75}",
    ],
)
def test_openrlhfs_evaluations_are_read_from_its_console(read, evaluation):
    first, second, third = (f"INFO ✨ Global step {step}: {{'reward': 0.5}}\n" for step in (1, 2, 3))
    log = read(f"{first}{second}INFO ✨ Evaluation completed in 0:01:02, {evaluation}\n{third}")
    assert (column(log, "step"), column(log, "eval_reward")) == ([1, 2, 3], [None, 0.75, None])


@pytest.mark.parametrize("name", ["reward/mean", "rewards/mean", "reward_mean", "Mean Reward", "avg_reward"])
def test_the_usual_names_of_a_mean_reward(read, name):
    (row,) = read(f"step,train/{name},reward/std,eval/{name}\n5,0.25,0.5,0.75\n").rows
    assert row == {"step": 5, "reward": 0.25, "reward_std": 0.5, "eval_reward": 0.75}


def test_a_mean_reward_that_a_script_logs_beside_trls_is_left_alone(read):
    log = read(lines([{"step": 1, "reward": 0.5}, {"step": 1, "mean_reward": 9}, {"step": 2, "reward": 0.75}]))
    assert (column(log, "reward"), column(log, "mean_reward")) == ([0.5, 0.75], [9, None])


@pytest.mark.parametrize("case", [str.upper, str.title])
def test_the_case_of_a_heading_changes_no_link(tmp_path, case):
    headings = "step,reward,rewards/X/mean,completion_length,completions/clipped_ratio,frac_reward_zero_std,kl"
    body = "".join(f"\n{step},{step / 30},{step / 30},80,0.25,0.25,1" for step in range(1, 31))
    plain, other = (read_run(write(tmp_path / "log.csv", text + body)) for text in (headings, case(headings)))
    assert other.log.rows == plain.log.rows and "75% of completions end by themselves" in str(other.verdict.links)


@pytest.mark.parametrize(
    ("length", "cap", "status", "detail"),
    [
        (250, 256, "not checked", "the mean length is 250 of 256 tokens, and the share that is cut off is not logged"),
        (100, 256, "ok", "the mean length is 100 of 256 tokens, so most completions end by themselves"),
        (250, None, "not checked", "the share of truncated completions is not logged"),
        (700, 256, "not checked", "the share of truncated completions is not logged"),
    ],
    ids=["at the cap", "far below it", "no cap is known", "several turns"],
)
def test_a_share_of_truncation_that_was_not_logged_is_not_made_up(tmp_path, length, cap, status, detail):
    rows = [{"step": step, "reward": step / 30, "completion_length": length + step / 100} for step in range(1, 31)]
    write(tmp_path / "trainer_state.json", state(rows))
    run = read_run(store_settings(tmp_path, max_completion_length=cap))
    (tokens,) = [link for link in run.verdict.links if link.name == "tokens"]
    assert (tokens.status, tokens.detail.partition(";")[0]) == (status, detail)
    is_at_the_cap = (length, cap) == (250, 256)
    assert [each.message for each in run.findings] == [
        "Most completions seem to be cut off at the length limit."
    ] * is_at_the_cap


@pytest.mark.parametrize("ending", ["", "{'train_runtime': 9}\n"])
def test_an_error_after_the_last_step_is_mentioned(read, ending):
    trained = f"{bar(499)}{{'loss': 1}}\n{bar(500)}{{'loss': 2}}\n{ending}"
    log = read(f"{trained}{TRACEBACK}OSError: full\n")
    assert log.finished and "the script ended with OSError, so check that the model was saved" in log.remarks[-1]
    assert read(trained).remarks == read(f"{TRACEBACK}OSError: full\n{trained}").remarks == []


def test_reward_key(read, tmp_path):
    rows = [{"step": 1, "train/my_score": 0.5, "train/my_score_std": 9, "eval/my_score": 1, "acc": 0.25}]
    log = read(lines(rows), reward_key="train/my_score")
    assert (column(log, "reward"), column(log, "eval_reward")) == ([0.5], [1])
    with pytest.raises(ValueError, match=r"--reward_key.*Likely columns: my_score, acc\."):
        read_run(tmp_path / "log")
    with pytest.raises(ValueError, match=r"no column 'score'\..*Likely columns: my_score"):
        read_run(tmp_path / "log", reward_key="score")


@pytest.mark.parametrize(
    "others", [("reward", "reward_std", "eval_reward"), ("reward/mean", "reward/std", "val/reward")]
)
def test_reward_key_replaces_the_reward_its_spread_and_its_evaluation(read, others):
    (row,) = read(lines([{"step": 1, "acc": 0.5} | dict.fromkeys(others, 5)]), reward_key="acc").rows
    row.pop("reward/mean", None)
    assert row == {"step": 1, "acc": 0.5, "reward": 0.5}


@pytest.mark.parametrize(
    "text",
    [
        "step\tloss\treward\n5\t0.5\t0.25\n10\t0.25\t0.75",
        "Step;Loss;Reward\r\n5;0,500;0,250\r\n10;0,250;0,750\r\n;;\r\n",
        'step,loss,reward\n5,"0,5","0,25"\n10,"0,25","0,75"\n',
        "My run, Tuesday\n\nstep, loss, reward\n10, 0.25, 0.75\n5, 0.5, 0.25\n",
        "| Step | Training Loss | reward |\n|---|---|---|\n| 5 | 0.5 | 0.25 |\n| 10 | 0.25 | 0.75 |\n",
        "step,loss,reward\n5,0.5,0.25\nstep,loss,reward\n10,0.25,0.75\n",
    ],
    ids=["tabs", "semicolons", "quoted commas", "title and newest first", "markdown", "appended"],
)
def test_a_table_as_people_save_it(read, text):
    assert read(text).rows == read(gzip.compress(text.encode()), "log.gz").rows == ROWS


def test_headings_may_be_written_as_words(read):
    (row,) = read("Global Step,Reward,Learning Rate,Eval Reward,rewards/My Judge\n5,1,2,3,4\n").rows
    assert row == {"step": 5, "reward": 1, "learning_rate": 2, "eval_reward": 3, "rewards/My Judge": 4}


@pytest.mark.parametrize("text", ['step,reward\n"1,000",0.5\n', "step;reward\n1.000;0,5\n"])
def test_marks_of_thousands(read, text):
    assert read(text).rows == [{"step": 1000, "reward": 0.5}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,reward\n1,0.5\n2,50%\n", "'50%' under 'reward', in row 2"),
        ("step,reward\n1,0,5\n", "not a well-formed table"),
        ("step,reward,reward\n1,0,5\n", "more than one column named 'reward'"),
        (gzip.compress(state(ROWS).encode())[:-20], "damaged or unfinished gzip"),
    ],
    ids=["cell", "too many cells", "two columns", "cut gzip"],
)
def test_what_cannot_be_read_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_invalid_json_is_named(read):
    with pytest.raises(ValueError, match=r"not valid JSON: .* line 1"):
        read("// saved\n" + state(ROWS), "state.json")


def test_a_bad_file_beside_the_only_log_is_named(tmp_path):
    write(tmp_path / "a.jsonl", lines(ROWS).replace("\n", "\r"))
    write(tmp_path / "b.csv", "step,reward\n1,high\n")
    log = read_log(tmp_path)
    assert (log.rows, log.damaged) == (ROWS, ["b.csv"])


def test_a_broken_line_is_named(read):
    assert read(lines(ROWS[:1]) + '{"step": 7, "rew\n' + lines(ROWS[1:])).remarks == [
        "Some lines are not valid JSON, and were passed over."
    ]


def test_the_limit_is_on_the_unpacked_size(read, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ValueError, match="more than 1 MiB"):
        read(gzip.compress(b" " * 2**20) + gzip.compress(lines(ROWS).encode()))


@pytest.mark.parametrize("axis", ["step", "epoch", "_step"])
@pytest.mark.parametrize("order", [lambda n: -n, str, lambda n: n * 7 % 60], ids=["newest first", "as text", "mixed"])
def test_a_sorted_table_is_put_back_in_order(read, axis, order):
    text = f"{axis},train/reward\n" + "".join(f"{n},{n}\n" for n in sorted(range(1, 61), key=order))
    assert column(read(text), "reward") == list(range(1, 61))


@pytest.mark.parametrize(("clock", "unit"), [("step", 1), ("step", 10), ("epoch", 0.01)])
def test_a_run_that_starts_again_is_another_run(read_all, clock, unit):
    rows = [{clock: n * unit, "loss": 0, "reward": run} for run, last in ((0, 9), (1, 5)) for n in range(1, last + 1)]
    first, second = read_all("\n".join(map(str, rows)))
    assert (first.name, column(first, "reward"), second.name, column(second, "reward")) == (
        *("log #1", [0] * 9),
        *("log #2", [1] * 5),
    )


def test_each_of_several_runs_keeps_its_own_ending_and_first_evaluation(read_all):
    run = "step:0 - val/test_score/a:{0}\nstep:1 - critic/score/mean:{0}\nstep:2 - critic/score/mean:{0}\n"
    logs = read_all(f"{run.format(1)}{TRACEBACK}OSError: full\n{run.format(2)}{TRACEBACK}KeyboardInterrupt\n")
    assert [(log.state, log.error, column(log, "eval_reward")[0]) for log in logs] == [
        ("crashed", "OSError", 1),
        ("interrupted", "", 2),
    ]


def test_runs_with_neither_steps_nor_epochs_are_parted_by_their_totals(read_all):
    logs = read_all("{'loss': 1}\n{'loss': 2}\n{'train_runtime': 1}\n{'loss': 3}\n")
    assert [column(log, "loss") for log in logs] == [[1, 2], [3]]


def test_rows_of_named_runs_may_be_mixed(read_all):
    logs = read_all(lines({"run": name, "step": n, "reward": ord(name)} for n in (1, 2) for name in "ab"))
    assert {log.name: column(log, "reward") for log in logs} == {"log a": [97, 97], "log b": [98, 98]}


def test_several_rows_for_each_step_are_averaged_and_it_says_so(read):
    log = read(lines({"step": step, "reward": step + half} for step in (1, 2) for half in (0, 0.5)))
    assert column(log, "reward") == [1.25, 2.25] and "averaged" in log.remarks[0]


def test_buffered_rows_take_the_steps_at_which_the_bar_was_redrawn(read):
    drawn = "".join(bar(n) * (1 + (n % 10 == 0 or n == 25)) for n in range(41))
    log = read(f"Map: 50%|█| 3/6 [00:01]\n{drawn}" + "".join(f"{{'loss': {n}}}\n" for n in range(3)))
    assert (column(log, "step"), has_own_steps(log), log.max_steps) == ([10, 20, 30], True, 500)


def test_the_totals_and_the_epoch_show_the_steps_of_a_log_with_no_bar(read):
    rows = [{"loss": 0, "epoch": round(step / 109, 2)} for step in range(10, 101, 10)]
    log = read("\n".join(map(str, [*rows, {"train_runtime": 218, "train_steps_per_second": 0.5, "epoch": 1}])))
    assert column(log, "step") == list(range(10, 101, 10))


def test_a_traceback_that_the_bar_outlived_is_no_crash(read):
    assert read(f"{bar(1)}{{'loss': 1}}\n{TRACEBACK}TimeoutError\n{bar(2)}").state == "running"


@pytest.mark.parametrize("text", [lines(ROWS), f"{bar(5)}{ROWS[0]}\n{bar(10)}{ROWS[1]}\n"], ids=["jsonl", "console"])
def test_a_growing_log_is_read_on_and_a_rewritten_one_anew(tmp_path, text):
    reader, path = LogReader(), tmp_path / "log"
    for size in range(len(text) // 2, len(text) + 1):
        found = reader.read(write(path, text[:size]))
    assert found[0].rows == ROWS
    assert column(reader.read(write(path, text.replace("0.75", "0.875")))[0], "reward") == [0.25, 0.875]
