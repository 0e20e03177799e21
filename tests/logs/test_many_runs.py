"""`read_runs`, the checkpoint to ship, `--fail_on` and `--follow`."""

import json
import os
import random
import re
import time
from dataclasses import replace

import pytest

from tests.logs.test_readers import lines, state, write
from tests.reporting.stored_runs import HOSTILE, make_finding, make_snapshot, store_run, store_settings
from tests.support.records import ramp
from trl_grpo_guard import Finding, read_run, read_runs
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.snapshot import Best
from trl_grpo_guard.monitor.storage import load_json
from trl_grpo_guard.monitor.watch import Watch
from trl_grpo_guard.runs import from_tables

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n'
RISE = ramp(0.2, 0.8, 60) + [0.8] * 140
COLLAPSE = RISE[:124] + [0.05] * 76


def rows(curve, seed=0, reward="accuracy", **held_out):
    """Each of `held_out` is a curve that is measured at every 10th step."""
    noise, made = random.Random(seed).gauss, []
    for step, mean in enumerate(curve, 1):
        value = noise(mean, 0.03)
        made.append({"step": step, "loss": 0, "reward": value, "reward_std": 0.3, f"rewards/{reward}/mean": value})
        made[-1] |= {key: noise(each[step - 1], 0.01) for key, each in held_out.items() if step % 10 == 0}
    return made


def save_checkpoint(folder, history, step):
    write(folder / f"checkpoint-{step}/pytorch_model.bin", "weights")
    return write(folder / f"checkpoint-{step}/trainer_state.json", state(history[:step], max_steps=len(history)))


def killed_run(folder, history, best=None):
    """Its last verdict is ten steps old."""
    step = len(history) - 10
    verdict = replace(make_snapshot().verdict, step=step, best=best)
    return store_run(folder, make_snapshot(state="running", step=step, max_steps=500, verdict=verdict), [], history)


def stock_run(folder, history, saved=(), **settings):
    write(folder / "trainer_state.json", state(history, max_steps=len(history)))
    for step in saved:
        save_checkpoint(folder, history, step)
    return store_settings(folder, **settings) if settings else folder


@pytest.fixture
def sweep(tmp_path):
    curves = {"a": RISE, "b": COLLAPSE, "c": RISE, "d": ramp(0.2, 0.5, 200)}
    for seed, (name, curve) in enumerate(curves.items()):
        stock_run(tmp_path / name, rows(curve, seed), seed=seed, beta=0.04, output_dir=name, hub_token=f"secret{seed}")
    write(tmp_path / "e/trainer_state.json", "{")
    return tmp_path


def test_a_sweep_is_ranked_and_one_unreadable_run_does_not_stop_the_rest(sweep):
    runs = read_runs(sweep)
    table = runs.table
    assert list(table) == ["run", "status", "headline", "score", "best_step", "seed"]
    assert (sorted(table.run[:2]), list(table.run[2:]), list(table.seed[2:4])) == (["a", "c"], ["d", "b", "e"], [3, 1])
    assert list(table.status) == ["ok", "ok", "ok", "error", "unreadable"]
    assert list(table.score[:4]) == pytest.approx([0.8, 0.8, 0.47, 0.05], abs=0.015)
    assert 60 <= table.best_step[3] <= 123 and [run.verdict.headline for run in runs] == list(table.headline[:4])
    assert f"cannot be told apart: {table.run[0]}, {table.run[1]}." in str(runs) and "Could not read e:" in str(runs)
    assert (
        runs.report() == sweep / "guard/runs.html"
        and "secret" not in runs.report().read_text().partition("<script>")[0]
    )
    assert list(read_runs([sweep / "d", sweep / "b"], str(sweep / "a")).table.run) == ["a", "d", "b"]


def test_unlike_rewards_are_not_ranked_against_each_other(tmp_path):
    for name, level, reward in (("a", 0.3, "accuracy"), ("b", 9, "length"), ("c", 0.6, "accuracy")):
        stock_run(tmp_path / name, rows([level] * 50, reward=reward))
    stock_run(tmp_path / "d", rows([2] * 50), reward_weights=[4])
    runs = read_runs(tmp_path)
    assert list(runs.table.run) == ["c", "a", "b", "d"] and "not ranked against each other" in str(runs)
    assert list(runs.table.rewards) == ["accuracy", "accuracy", "length", "accuracy, with weights [4]"]


def test_an_audit_is_no_run_though_a_run_may_be_named_guard(tmp_path):
    stock_run(tmp_path / "stock", rows([0.3] * 50))
    stock_run(tmp_path / "guard", rows([0.6] * 50))
    (audit := tmp_path / "audited/guard/audits/1").mkdir(parents=True)
    (audit / "rows.csv").write_text("row,prompt,reward\n1,a,0\n")
    assert list(read_runs(tmp_path).table.run) == ["guard", "stock"]


def test_a_held_out_score_outranks_the_reward(tmp_path):
    stock_run(tmp_path / "overfit", rows(RISE, eval_reward=[0.3] * 200))
    stock_run(tmp_path / "sound", rows([0.5] * 200, eval_reward=[0.5] * 200))
    stock_run(tmp_path / "unmeasured", rows([0.9] * 200))
    runs = read_runs(tmp_path)
    assert list(runs.table.run) == [
        "sound",
        "overfit",
        "unmeasured",
    ] and "unmeasured is not ranked: it has no evaluation reward" in str(runs)


def test_with_no_readable_run_it_raises(tmp_path):
    with pytest.raises(ValueError, match=r"no file or folder.*None of the 1 others"):
        read_runs(tmp_path / "a", tmp_path / "b")


def test_the_command_on_a_log_of_two_runs_and_on_two_paths(sweep, capsys):
    log = write(sweep / "both.jsonl", lines(rows(COLLAPSE) + rows(RISE)))
    assert main(["report", str(log), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(run["run"], run["healthy"]) for run in result["runs"]] == [
        ("both.jsonl #2", True),
        ("both.jsonl #1", False),
    ]
    assert not result["healthy"]
    assert main(["report", str(sweep / "a"), str(sweep / "b")]) == 0
    first, second = capsys.readouterr().out.split("=== 'b'")
    assert "Healthy" in first and "progress.collapse" in second and f"Report: {sweep}/a/guard/report.html" in second


def test_a_name_stays_on_its_line(tmp_path, capsys):
    log = lines(row | {"run": name} for name in (f"x\n1 fake\x1b[2J{HOSTILE}", "y") for row in rows(RISE[:20]))
    assert main(["report", str(write(tmp_path / "log", log))]) == 0
    out = capsys.readouterr().out
    assert "x\\n1 fake\\x1b[2J" in out and "\n1 fake" not in out


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("b", 0),
        ("b --fail_on error", 1),
        ("b --fail_on warning", 1),
        ("b --fail_on ['progress.collapse']", 1),
        ("b --fail_on kl.spike,progress.collapse", 1),
        ("b --fail_on kl.spike mine.own", 0),
        ("a --fail_on warning unproven", 0),
        ("short --fail_on warning", 0),
        ("short --fail_on unproven", 1),
        ("recovered --fail_on progress.collapse", 0),
        ("a --fail_on error --json b", 1),
        ("a c e --fail_on error", 1),
    ],
)
def test_fail_on(sweep, monkeypatch, capsys, words, code):
    stock_run(sweep / "short", rows([0.5] * 5))
    stock_run(sweep / "recovered", rows(COLLAPSE[:150] + [0.8] * 60))
    monkeypatch.chdir(sweep)
    assert main(["report", *words.split()]) == code
    assert ("grpo-guard: failed on" in capsys.readouterr().err) == bool(code)


PEAK = ramp(0.2, 0.6, 80) + ramp(0.6, 0.5, 120)


@pytest.mark.parametrize(
    ("curve", "held_out", "saved", "best"),
    [
        (ramp(0.2, 0.8, 200), {}, range(40, 201, 40), 200),
        (COLLAPSE, {}, range(40, 201, 40), 120),
        (COLLAPSE, {}, [124, 160], None),
        (COLLAPSE[:150] + [0.8] * 50, {}, [120, 200], 120),
        (COLLAPSE[:140] + [1.2] * 60, {}, [120, 200], 200),
        (ramp(0.2, 0.8, 200), {"eval_reward": PEAK}, range(40, 201, 40), 80),
        (RISE, {"eval_reward": ramp(0.2, 0.8, 200), "guard/shadow/score": PEAK}, range(40, 201, 40), 80),
        (RISE, {}, [], None),
    ],
    ids=["rise", "collapse", "only later ones", "back", "far above", "evaluation", "shadow", "none saved"],
)
def test_the_best_checkpoint(tmp_path, curve, held_out, saved, best):
    (tmp_path / "checkpoint-121").mkdir()  # Its save was cut short.
    run = read_run(stock_run(tmp_path, rows(curve, **held_out), saved))
    assert run.best_checkpoint == (best and tmp_path / f"checkpoint-{best}")
    assert (f"Best checkpoint: checkpoint-{best}" if best else "No checkpoint") in str(run.verdict)


def test_one_lucky_step_does_not_choose_the_checkpoint(tmp_path):
    history = rows(ramp(0.2, 0.5, 200))
    history[119]["reward"] = 0.7
    assert read_run(stock_run(tmp_path, history, [120, 200])).best_checkpoint.name == "checkpoint-200"


def test_it_says_when_the_run_could_have_stopped(tmp_path):
    assert 50 <= read_run(stock_run(tmp_path, rows(RISE))).verdict.best.enough_at <= 75
    assert "could have stopped" not in str(read_run(stock_run(tmp_path, rows(ramp(0.2, 0.8, 200)))))


def test_a_log_gets_only_the_checkpoints_of_its_own_run(tmp_path):
    stock_run(tmp_path, rows(RISE), [200])
    ours, other = (write(tmp_path / f"{seed}.jsonl", lines(rows(RISE, seed))) for seed in (0, 1))
    assert (read_run(ours).best_checkpoint, read_run(other).best_checkpoint) == (tmp_path / "checkpoint-200", None)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_the_checkpoint_of_an_earlier_trial_in_the_folder_is_not_shipped(tmp_path, is_guarded):
    save_checkpoint(tmp_path, rows(RISE, seed=1), 120)
    history = rows(COLLAPSE)
    save_checkpoint(tmp_path, history, 200)
    if is_guarded:
        verdict = replace(make_snapshot().verdict, step=200, best=Best("training", 120, 0.8, "checkpoint-120", 0.8))
        collapse = make_finding("progress.collapse", "error", 130, evidence={"since_step": 125})
        store_run(tmp_path, make_snapshot(step=200, verdict=verdict), [collapse], history)
    assert read_run(tmp_path).best_checkpoint is None
    save_checkpoint(tmp_path, history, 40)
    assert read_run(tmp_path).best_checkpoint == tmp_path / "checkpoint-40"


@pytest.mark.parametrize(
    ("seconds", "best"), [(None, 10), (2.5, 10), (1.5, 5)], ids=["trial", "evaluated trial", "its own"]
)
def test_a_checkpoint_from_before_the_first_logged_step_needs_an_evaluation_of_this_run(tmp_path, seconds, best):
    """The evaluation is best at step 5, and training is logged at every tenth step."""
    evaluations = [{"step": step, "eval_reward": 1 - step / 50, "eval_runtime": 1.5} for step in range(5, 41, 5)]
    history = sorted(rows([0.5] * 40)[9::10] + evaluations, key=lambda row: row["step"])
    saved = {5: [history[0] | {"eval_runtime": seconds}] if seconds else [], 10: history[:3]}
    for step, logged in saved.items():
        save_checkpoint(tmp_path, logged, step)
    assert read_run(stock_run(tmp_path, history)).best_checkpoint == tmp_path / f"checkpoint-{best}"


def test_a_trial_that_ended_before_it_logged_is_not_shipped_for_a_later_run(tmp_path):
    save_checkpoint(tmp_path, [], 5)
    assert read_run(stock_run(tmp_path, rows(COLLAPSE)[9::10])).best_checkpoint is None


def test_a_trial_that_went_further_does_not_stand_for_a_later_stock_run(tmp_path):
    os.utime(save_checkpoint(tmp_path, rows(RISE, seed=1), 120), (0, 0))
    save_checkpoint(tmp_path, rows(RISE), 40)
    run = read_run(tmp_path)
    assert (run.verdict.step, run.best_checkpoint) == (40, tmp_path / "checkpoint-40")


def test_after_a_kill_the_best_checkpoint_that_is_whole_is_named(tmp_path):
    history = rows(ramp(0.2, 0.8, 60))
    for step in (20, 40, 60):
        save_checkpoint(tmp_path, history, step)
    killed_run(tmp_path, history, Best("training", 50, 0.7, "checkpoint-40", 0.6))
    assert read_run(tmp_path).best_checkpoint == tmp_path / "checkpoint-60"
    (tmp_path / "checkpoint-60/pytorch_model.bin").write_bytes(b"")
    (tmp_path / "checkpoint-40/pytorch_model.bin").unlink()
    run = read_run(tmp_path)
    assert run.best_checkpoint == tmp_path / "checkpoint-20" and "Best checkpoint: checkpoint-20" in str(run)


def test_the_guards_choice_from_before_its_log_began_stands(tmp_path):
    history = rows(COLLAPSE)
    save_checkpoint(tmp_path, history, 120)
    verdict = replace(make_snapshot().verdict, step=200, best=Best("training", 120, 0.8, "checkpoint-120", 0.8))
    store_run(tmp_path, make_snapshot(step=200, verdict=verdict), [], history[120:])
    assert read_run(tmp_path).best_checkpoint == tmp_path / "checkpoint-120"


@pytest.mark.parametrize("ending", ["killed", "killed under stock", "interrupted", "crashed"])
def test_a_run_that_has_not_ended_is_unproven(tmp_path, capsys, ending):
    history = rows(ramp(0.2, 0.8, 60))
    if ending == "killed":
        killed_run(tmp_path, history)
    elif ending == "killed under stock":
        save_checkpoint(tmp_path, history + [{}] * 440, 60)
    else:
        error = "KeyboardInterrupt" if ending == "interrupted" else "OSError: full"
        write(tmp_path / "out.log", "".join(f"{row}\n" for row in history) + f"{TRACEBACK}{error}\n")
    assert main(["report", str(tmp_path), "--fail_on", "unproven"]) == 1
    printed = capsys.readouterr()
    assert "the reward rose" in printed.out and "failed on unproven" in printed.err


@pytest.mark.parametrize("subjects", [("a", "b"), ("a", "a")], ids=["other subject", "same subject"])
def test_a_cleared_error_does_not_fail_beside_an_open_warning_of_its_code(tmp_path, subjects):
    def check(record):
        if record.step == 1:
            return Finding("mine.odd", "error", 1, "It is very odd.", subject=subjects[0])
        return Finding("mine.odd", "warning", record.step, "It is odd.", subject=subjects[1])

    watch = Watch(tmp_path, checks=check)
    for _ in range(3):
        watch.step([[0.0, 1.0]])
    watch.finish()
    assert [finding.severity for finding in read_run(tmp_path).findings] == ["error", "warning"]
    assert [main(["report", str(tmp_path), "--fail_on", name]) for name in ("error", "warning")] == [0, 1]


@pytest.mark.parametrize(("chances", "code"), [(RISE, 0), (COLLAPSE, 1)], ids=["healthy", "collapsed"])
def test_a_page_that_cannot_be_written_changes_no_exit_code(tmp_path, capsys, chances, code):
    (tmp_path / "guard").touch()
    assert main(["report", str(write(tmp_path / "log.jsonl", lines(rows(chances)))), "--fail_on", "error"]) == code
    printed = capsys.readouterr()
    assert "Guard verdict" in printed.out and "There is no page. Could not write" in printed.err


@pytest.fixture
def growing(tmp_path, monkeypatch):
    """Each pause of `--follow` adds the next part to the log."""

    def start(*parts):
        path, rest, pages = write(tmp_path / "log.jsonl", ""), iter(parts), []

        def grow(seconds):
            pages.extend(page.read_text() for page in tmp_path.glob("guard/log.jsonl.html"))
            with path.open("a") as file:
                file.write(next(rest))

        monkeypatch.setattr(time, "sleep", grow)
        return path, pages

    return start


def test_follow_reads_only_new_lines_and_ends_with_the_run(growing, monkeypatch, capsys):
    text, parsed = lines([*rows(COLLAPSE), {"step": 200, "train_runtime": 1}]), []
    half = len(text) // 2
    path, pages = growing(text[:half], "", text[half:])
    monkeypatch.setattr(from_tables, "load_json", lambda line: parsed.append(line) or load_json(line))
    begun, begin = [], Monitor.begin
    monkeypatch.setattr(Monitor, "begin", lambda *given: begun.append(1) or begin(*given))
    assert main(["report", str(path), "--follow", "--json"]) == 0
    during, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert set(text.splitlines()) <= set(parsed) and len(parsed) <= 202
    assert len(begun) == 2  # The log was read three times, and had once not grown.
    assert during["verdict"]["step"] < 110 and "its last step is" in during["verdict"]["notes"][-1]
    assert after["verdict"]["headline"] == read_run(path).verdict.headline and after["verdict"]["status"] == "error"
    assert (
        'http-equiv="refresh"' in pages[0]
        and 'http-equiv="refresh"' not in path.with_name("guard").joinpath("log.jsonl.html").read_text()
    )


def test_follow_says_again_how_old_a_killed_run_is(tmp_path, monkeypatch, capsys):
    path = write(tmp_path / "log.jsonl", lines(rows(RISE[:5])))
    start, hours = path.stat().st_mtime, [0]

    def wait(seconds):
        hours[0] += 3
        if hours[0] > 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(time, "time", lambda: start + 3600 * hours[0])
    monkeypatch.setattr(time, "sleep", wait)
    assert main(["report", str(path), "--follow"]) == 130
    assert re.findall(r"its last step is (.*) old", capsys.readouterr().out) == ["0 s", "3 h"]
    assert "its last step is 3 h old" in (tmp_path / "guard/log.jsonl.html").read_text()


@pytest.mark.parametrize("paths", [["a", "b"], ["."]], ids=["named", "their folder"])
def test_follow_waits_for_a_run_that_is_unreadable_for_a_moment_beside_one_that_has_ended(tmp_path, monkeypatch, paths):
    going, ended = (json.dumps({"log_history": rows(RISE[:5]), "global_step": 5, "max_steps": end}) for end in (9, 5))
    write(tmp_path / "a/trainer_state.json", ended)
    second, texts = write(tmp_path / "b/trainer_state.json", going), [going[:20], ended]
    monkeypatch.setattr(time, "sleep", lambda seconds: second.write_text(texts.pop(0)))
    assert main(["report", *(str(tmp_path / path) for path in paths), "--follow"]) == 0 and not texts


def test_follow_starts_over_after_a_resume_and_stops_at_a_failure(growing, capsys):
    path, _ = growing(lines(rows(RISE)), lines(rows(COLLAPSE)[100:160]))
    assert main(["report", str(path), "--follow", "--fail_on", "error", "unproven"]) == 1
    before, after = capsys.readouterr().out.split("Report:")[:2]
    assert "at step 200" in before and "at step 160: fix progress.collapse" in after
