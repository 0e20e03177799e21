"""Real offline runs, and the real client against a stand-in server."""

import gzip
import shutil
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb

from tests.logs.wandb_server import ServedRun, serving, stored_on_server
from tests.reporting.offline_wandb import private_wandb
from trl_grpo_guard import read_run
from trl_grpo_guard.runs import from_wandb
from trl_grpo_guard.runs.entries import Note
from trl_grpo_guard.runs.reading import LogReader, read_log

STEPS = 300


def history(steps):
    """As transformers and TRL log it: a timing carries the step before."""
    for step in steps:
        yield {"profiling/Time taken: f": 0.1, "train/global_step": step - 1}
        yield {"train/reward": step / 1000, "train/grad_norm": float("nan"), "train/global_step": step}


def rewards(log):
    return [(row["step"], row["reward"]) for row in log.rows]


def expected(steps):
    return [(step, step / 1000) for step in steps]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The folder of each run, by its id."""
    root, folders = tmp_path_factory.mktemp("offline"), {}
    table = wandb.Table(
        ["step", "prompt", "completion", "reward"], [["2", "a", "x", 1], ["2", "a", "y", 0], ["2", "b", "z", 0.5]]
    )
    runs = {
        "whole": ([*history(range(1, STEPS + 1)), {"note": "x" * 100_000}], 0),
        "ctrlc": ([*history([1, 2]), {"completions": table}], 255),
        "failed": (history([2, 3]), 1),
        "late": (history([499, 500]), 1),
        "verl": ([{"val-core/gsm8k/reward/mean@1": 0.25}, {"critic/score/mean": 0.5, "actor/kl_loss": 0.125}], 0),
    }
    with private_wandb(root, WANDB_MODE="offline"):
        for name, (rows, exit_code) in runs.items():
            run = wandb.init(id=name, config={"beta": 0.04, "max_steps": 500})
            run.config.update({"actor": {"lr": 1e-6}})
            for row in rows:
                run.log(row)
            folders[name] = Path(run.dir).parent
            run.finish(exit_code)
    return folders


@pytest.fixture
def whole(offline):
    return (offline["whole"] / "run-whole.wandb").read_bytes()


def test_a_folder_and_its_file_give_the_history_the_config_and_the_ending(offline):
    for path in (offline["whole"], offline["whole"] / "run-whole.wandb"):
        log = read_log(path)
        assert rewards(log) == expected(range(1, STEPS + 1)) and repr(log.rows[0]["grad_norm"]) == "nan"
        assert log.settings == {"beta": 0.04, "max_steps": 500, "actor": {"lr": 1e-6}}
        assert (log.state, log.max_steps, log.remarks) == ("finished", 500, [])
    assert [read_log(offline[name]).state for name in ("ctrlc", "failed")] == ["interrupted", "crashed"]
    assert read_log(offline["failed"]).error == "exit code 1"
    assert "After its last step the script ended with exit code 1" in read_log(offline["late"]).remarks[0]


def test_verl_counts_its_steps_by_calls(offline):
    before, first = read_log(offline["verl"]).rows
    assert (before["step"], before["eval_reward"], first) == (0, 0.25, {"step": 1, "reward": 0.5, "kl": 0.125})


def test_an_early_table_of_completions(offline, tmp_path):
    rollouts = read_run(offline["ctrlc"]).rollouts
    assert rollouts[["step", "group", "reward", "advantage"]].values.tolist() == [
        [2, 0, 1, 0.5],
        [2, 0, 0, -0.5],
        [2, 1, 0.5, 0],
    ]
    alone = read_run(shutil.copy(offline["ctrlc"] / "run-ctrlc.wandb", tmp_path))
    assert alone.rollouts.empty and "Could not read 1 of W&B's tables of completions" in str(alone)


def test_a_file_is_read_as_it_grows_wherever_it_is_cut(whole, tmp_path):
    path, reader, counts = tmp_path / "run-a.wandb", LogReader(), []
    for size in sorted([*range(5_000, len(whole), 29_989), *range(2**15 - 7, 2**15 + 9, 3)]):
        path.write_bytes(whole[:size])
        (log,) = reader.read(path)
        assert rewards(log) == rewards(read_log(path)) == expected(range(1, len(log.rows) + 1))
        assert (log.state, log.remarks) == ("running", [])
        counts.append(len(log.rows))
    assert counts == sorted(counts) and counts[0] < 30 and counts[-1] == STEPS


def test_an_unfinished_run_says_how_old_its_last_step_is(whole, tmp_path, monkeypatch):
    (tmp_path / "run-a.wandb").write_bytes(whole[:30_000])
    now = read_log(tmp_path).written_at + 3 * 3600
    monkeypatch.setattr("time.time", lambda: now)
    assert "its last step is 3 h old" in str(read_run(tmp_path).verdict)


def test_a_damaged_block_is_passed_over_and_named(whole, tmp_path):
    (tmp_path / "run-a.wandb.gz").write_bytes(gzip.compress(whole[:40_000] + b"junk" + whole[40_004:]))
    log = read_log(tmp_path / "run-a.wandb.gz")
    assert set(rewards(log)) < set(expected(range(1, STEPS + 1))) and log.rows[-1]["step"] == STEPS
    assert log.remarks == ["Part of the W&B file is damaged, and was passed over."]


def test_the_folders_of_a_resumed_run_are_one_run(offline, tmp_path):
    for name, folder in (("ctrlc", "run-20260101_120000-a"), ("failed", "offline-run-20260102_120000-a")):
        (tmp_path / folder).mkdir()
        shutil.copy(offline[name] / f"run-{name}.wandb", tmp_path / folder / "run-a.wandb")
    (tmp_path / "latest-run").symlink_to(folder)
    for path in (tmp_path, tmp_path / "latest-run"):
        log = read_log(path)
        assert (rewards(log), log.state) == (expected([1, 2, 3]), "crashed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    rows = [{key: "NaN" if value != value else value for key, value in row.items()} for row in history(range(1, 601))]
    runs = {"long": ServedRun(rows, config={"beta": 0.1}, sweep="sweep1"), "empty": ServedRun([], "failed")}
    runs |= {state: ServedRun(rows[:6], state, sweep="sweep1") for state in ("killed", "running")}
    with serving(tmp_path_factory.mktemp("server"), runs) as server:
        yield server


def test_a_run_by_path_or_url_is_read_whole(server):
    for given in ("team/desk/long", "team/desk/runs/long", f"{server.url}/team/desk/runs/long/overview?nw=me"):
        log = read_log(given)
        assert rewards(log) == expected(range(1, 601)) and repr(log.rows[0]["grad_norm"]) == "nan"
        assert (log.state, log.settings) == ("finished", {"beta": 0.1})


def test_a_project_and_a_sweep(server):
    states = {"long": "finished", "killed": "interrupted", "running": "running"}
    for given in ("team/desk/sweep1", f"{server.url}/team/desk/sweeps/sweep1"):
        assert {log.name: log.state for log in LogReader().read(given)} == states
    _, empty, *_ = found = LogReader().read("team/desk")
    assert found[0].settings == {"beta": 0.1}
    assert len(found) == 4 and "empty holds no training log" in str(empty.error)
    with pytest.raises(ValueError, match=r"several runs \(long, empty, killed, running\).*read_runs"):
        read_run("team/desk")
    assert not [query for query in server.queries if "mutation" in query]


def test_only_new_rows_are_fetched(server):
    reader, run = LogReader(), server.runs["running"]
    reader.read("team/desk/running")
    run.history, server.rows_sent = server.runs["long"].history[:10], 0
    (log,) = reader.read("team/desk/running")
    assert (rewards(log), server.rows_sent) == (expected(range(1, 6)), 4)


@pytest.mark.parametrize("given", ["team/desk/missing", "team/desk/sweeps/missing", "team/missing"])
def test_what_is_not_on_the_server(server, given):
    with pytest.raises(ValueError, match=f"Could not read {given} from W&B: .*no such file or folder"):
        read_run(given)


def test_a_link_does_not_choose_the_server(server):
    with pytest.raises(ValueError, match="set WANDB_BASE_URL"):
        read_run(f"http://localhost:{server.server_port}/team/desk/runs/long")


@pytest.mark.parametrize("status", [401, 500])
def test_a_refusal_is_one_message(server, monkeypatch, status):
    monkeypatch.setattr(server, "status", status)
    monkeypatch.setattr(from_wandb, "TIMEOUT_SECONDS", 1)
    with pytest.raises(ValueError, match=r"Could not read team/desk/long from W&B: .*`wandb login`"):
        read_run("team/desk/long")


@pytest.mark.parametrize("refused", ["parquetHistory", "history("])
def test_a_server_that_fails_only_on_the_history_is_given_up(server, monkeypatch, refused):
    monkeypatch.setattr(server, "status", 503)
    monkeypatch.setattr(server, "refused", refused)
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    with pytest.raises(ValueError, match="gave no answer in 1 s, or only errors"):
        read_run("team/desk/long")


def test_a_table_that_the_server_withholds_is_named(server, offline, monkeypatch):
    monkeypatch.setitem(server.runs, "ctrlc", stored_on_server(offline["ctrlc"]))
    monkeypatch.setattr(server, "status", 503)
    monkeypatch.setattr(server, "refused", "GET")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    assert read_run("team/desk/ctrlc").damaged == ["1 of W&B's tables of completions"]


def test_one_failed_download_loses_no_other_table(monkeypatch):
    def download(path, root, replace):
        if path.endswith("/0.json"):
            raise wandb.errors.CommError("It is gone.")
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        return (root / path).open("w")

    def files(paths):
        return [SimpleNamespace(download=partial(download, path)) for path in sorted(paths)]

    rows = [{"completions": {"path": f"media/{step}.json"}} for step in range(200)]
    rows.append({"guard/findings": {"path": "media/findings.json"}})
    monkeypatch.setattr(from_wandb, "_DOWNLOADS_AT_ONCE", 1)
    entries = from_wandb._with_tables_fetched(SimpleNamespace(id="flaky", files=files), rows, with_completions=True)
    tables = [entry.table[1] for entry in entries if isinstance(entry, Note)]
    assert len(tables) == 201 and [path.name for path in tables if not path.exists()] == ["0.json"]


def test_a_server_out_of_reach_is_one_message(server, monkeypatch):
    monkeypatch.setattr(from_wandb, "TIMEOUT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ValueError, match="gave no answer in 1 s"):
            read_run("team/desk/long")


@pytest.mark.parametrize("given", ["out/missing", "logs/train.log", "./a/b", "a/b/c/d/e", "absent"])
def test_a_mistyped_local_path_goes_to_no_server(server, tmp_path, monkeypatch, given):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="There is no file or folder at"):
        read_run(given)
