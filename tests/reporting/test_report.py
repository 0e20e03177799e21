import html
import json
import math
import random
import re
from dataclasses import replace

import pytest

from tests.reporting.stored_runs import (
    make_finding,
    make_metrics,
    make_rollback,
    make_snapshot,
    store_rolled_back_run,
    store_rollouts,
    store_run,
    store_stock_run,
)
from trl_grpo_guard import read_run
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.snapshot import TokenRow
from trl_grpo_guard.report.charts import SECTIONS


def write_report(folder, other=None):
    return read_run(folder).report(other)


class Page:
    def __init__(self, *folders):
        self.path = write_report(*folders)
        self.source = self.path.read_text(encoding="utf-8").partition("<footer")[0].partition("<body")[2]
        self.text = words(self.source)
        self.verdict = self.section("verdict")

    def section(self, name):
        return words(re.split("</section>|</details>", self.source.partition(f' id="{name}"')[2].partition(">")[2])[0])

    def lines(self, title):
        spec = re.search(rf"<h4>{re.escape(title)}</h4>.*?application/json\">(.*?)</script>", self.source, re.S)
        return {line["label"]: line for line in json.loads(spec[1])["lines"]}


def words(markup):
    return " ".join(
        html.unescape(re.sub(r"(?s)<script.*?</script>|<template.*?</template>|<[^>]*>", " ", markup)).split()
    )


def test_a_finished_run_shows_every_part(tmp_path):
    snapshot = make_snapshot(failing={"sampler": ("warning", "ratio.temperature")})
    page = Page(store_run(tmp_path, snapshot, [make_finding()], make_metrics()))
    assert page.path == tmp_path / "guard" / "report.html"
    assert "Finished at step 20 Needs attention The stored headline." in page.verdict
    assert "not checked reference" in page.section("links")
    assert "asked plain answered plain reward 0.125" in page.text
    assert "task plain staged, with a hint – 2 of 4 25%" in page.text
    assert "context plain plain 0.7 -1 -0.3 0 0" in page.text
    assert re.findall(r'<span class="(\w+)" title=', page.source) == ["up3", "masked", "even"]
    assert page.lines("Routes of groups")["mastered"]["y"] == [0.25] * 20
    assert page.lines("loss")["loss"]["x"] == list(range(1, 21))


def test_the_earliest_open_problem_is_the_one_to_fix(tmp_path):
    findings = [
        make_finding("path.none", step=1),
        make_finding("ratio.unexplained", "error", step=2),
        make_finding("signal.noise_amplified", "info", step=3),
        make_finding("signal.weak", step=4),
        make_finding("signal.weak", step=9),
    ]
    failing = {"signal": ("warning", "signal.weak"), "sampler": ("error", "ratio.unexplained")}
    page = Page(store_run(tmp_path, make_snapshot(failing=failing), findings))
    assert "Failing" in page.verdict
    assert "If not, why? signal.weak signal.weak happened. Fix: Undo signal.weak. Evidence" in page.verdict
    order = ["signal.weak", "ratio.unexplained", "path.none", "signal.noise_amplified"]
    assert re.findall(r"<summary>.*?<code>(.*?)</code>", page.source, re.S) == order
    assert "signal.weak steps 4, 9" in page.text
    assert "cleared path.none step 1" in page.text


def test_a_healthy_run_has_nothing_to_fix(tmp_path):
    page = Page(store_run(tmp_path, make_snapshot(), [make_finding("ratio.precision", "info")], make_metrics()))
    assert "Healthy" in page.verdict
    assert "Fix:" not in page.verdict and "No open problem" in page.verdict
    assert "log(trainer / sampler)" not in page.text and "Worst tokens" not in page.text


def test_a_finding_after_the_last_verdict_overrules_it(tmp_path):
    snapshot = make_snapshot(state="running", max_steps=100)
    page = Page(store_run(tmp_path, snapshot, [make_finding("ratio.unexplained", "error", step=23)]))
    assert "Running or crashed at step 23 of 100" in page.verdict
    assert "Failing Fix ratio.unexplained first." in page.verdict
    assert "As judged at step 20" in page.text


def test_a_run_with_no_proof_is_not_called_healthy(tmp_path):
    assert "Not proven" in Page(store_run(tmp_path / "early", metrics=[])).verdict
    assert "Not proven" in Page(store_stock_run(tmp_path / "stock", [0.1])).verdict


@pytest.mark.parametrize("findings", [[], [make_finding(step=21)]])
def test_a_crashed_run_names_its_error(tmp_path, findings):
    snapshot = make_snapshot(state="crashed", max_steps=100)
    snapshot = replace(snapshot, verdict=replace(snapshot.verdict, headline="it ended with KeyError: 'answer'."))
    page = Page(store_run(tmp_path, snapshot, findings, make_metrics(21)))
    assert "Crashed at step 21 of 100 Crashed It ended with KeyError: 'answer'." in page.verdict
    assert "Healthy" not in page.text


def test_a_state_that_is_not_known_has_not_ended(tmp_path):
    assert "Unfinished" in Page(store_run(tmp_path, make_snapshot(state="paused"))).verdict


def test_abandoned_steps_branch_off_the_curve_and_their_findings_are_cleared(tmp_path):
    page = Page(store_rolled_back_run(tmp_path))
    assert "Finished at step 20 Healthy" in page.verdict
    assert "cleared progress.collapse step 30, abandoned by a rollback" in page.text
    assert "training abandoned" in page.section("learning")
    lines = page.lines("Reward")
    assert lines["training"]["x"] == list(range(1, 21))
    abandoned = dict(zip(lines["training, abandoned"]["x"], lines["training, abandoned"]["y"], strict=True))
    assert (min(abandoned), max(abandoned), abandoned[10], abandoned[30]) == (10, 30, 0.5, 0.0)
    run = read_run(tmp_path)
    for shown in (str(run), run._repr_html_()):
        assert "A rollback has since abandoned this step." in shown and "Undo progress.collapse" not in shown
    assert repr(run) == f"<Run {tmp_path}: the stored headline.>"


@pytest.mark.parametrize("snapshot", [None, make_snapshot(step=15, state="running")])
def test_only_findings_that_stand_are_judged_after_two_rollbacks(tmp_path, snapshot):
    findings = [make_finding("kl.spike", "error", 12), make_rollback(12, 5)]
    findings += [make_finding("progress.collapse", "error", 40), make_rollback(40, 15), make_finding(step=22)]
    run = read_run(store_run(tmp_path, snapshot, findings, make_metrics()))
    assert run.verdict.step == 22
    assert [link.detail for link in run.verdict.links if link.status in ("warning", "error")] == ["ratio.temperature"]


def test_torn_files_give_what_is_left_and_stay_as_they_are(tmp_path):
    store_run(tmp_path, make_snapshot(), [make_finding(), make_finding("kl.drift")], make_metrics())
    torn = {path: path.read_bytes()[:-25] for path in (tmp_path / "guard").iterdir()}
    for path, content in torn.items():
        path.write_bytes(content)
    page = Page(tmp_path)
    assert "Could not read guard/snapshot.json" in page.verdict
    assert "Fix ratio.temperature first" in page.verdict
    assert page.lines("Reward")["training"]["x"] == list(range(1, 20))
    assert {path: path.read_bytes() for path in torn} == torn


def test_steps_undone_by_a_resume_and_values_that_are_not_finite_are_left_out(tmp_path):
    logged = [(1, 0.1), (2, math.nan), (3, 0.3), (4, 0.4), (5, 0.5), (3, 0.9)]
    page = Page(store_run(tmp_path, metrics=[{"step": step, "reward": reward} for step, reward in logged]))
    line = page.lines("Reward")["training"]
    assert (line["x"], line["y"]) == ([1, 3], [0.1, 0.9])


def test_the_overlay_is_the_newest_readable_checkpoint_of_a_stock_run(tmp_path):
    stock = tmp_path / "stock" / "out"
    for step in (9, 10, 11):
        store_stock_run(stock / f"checkpoint-{step}", [0.5] * step)
    (stock / "checkpoint-11" / "trainer_state.json").write_text('{"log_hi')
    page = Page(store_run(tmp_path / "guarded" / "out", metrics=make_metrics()), stock)
    overlay = page.lines("Reward")["training, stock/out"]
    assert overlay["dashed"] and overlay["y"] == [0.5] * 10
    assert "Could not read checkpoint-11/trainer_state.json of stock/out" in page.verdict
    assert not (stock / "guard").exists()


def test_the_guard_folder_stands_for_its_run(tmp_path):
    assert write_report(store_run(tmp_path, metrics=make_metrics()) / "guard") == tmp_path / "guard" / "report.html"


@pytest.mark.parametrize("evidence", [{"samples": "text"}, {"samples": [1, None]}, {"worst_tokens": ["a", {}]}, {}])
def test_a_users_check_may_give_any_evidence(tmp_path, evidence):
    page = Page(store_run(tmp_path, findings=[make_finding("mine.odd", evidence=evidence)]))
    assert "Fix mine.odd first" in page.verdict


def test_control_characters_are_written_out(tmp_path):
    page = Page(store_run(tmp_path, make_snapshot("a\ud83d\u202e\x00b"), [make_finding(step=21)]))
    assert r"prompt a\ud83d\u202e\x00b" in page.text


def test_bad_input_is_refused_and_nothing_is_written(tmp_path):
    good = store_run(tmp_path / "good", metrics=make_metrics())
    newer = store_run(tmp_path / "newer", metrics=[{"step": 1, "format_version": 99}])
    (tmp_path / "empty").mkdir()
    for folders, message in [
        ([tmp_path / "missing"], "no file or folder at .*missing"),
        ([tmp_path / "empty"], "empty holds no run"),
        ([good, tmp_path / "empty"], "empty holds no run"),
        ([newer], "format version 99"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_report(*folders)
    assert not list(tmp_path.rglob("report.html"))
    (good / "guard" / "report.html").mkdir()
    with pytest.raises(ValueError, match="Could not write"):
        write_report(good)


def test_a_long_run_stays_small_and_keeps_its_spikes(tmp_path, no_patterns):
    keys = [key.replace("*", "mine") for section in SECTIONS for curve in section.curves for key in curve.lines]
    keys += [f"extra/{index}" for index in range(90 - len(keys))]
    noise = random.Random(0).random
    metrics = [{"step": step, **{key: noise() for key in keys}} for step in range(5, 5001, 5)]
    metrics[246]["grad_norm"], metrics[863]["grad_norm"] = 500.0, -7.0
    rows = [TokenRow("p" * 9000, [" word"] * 1200, [noise() for _ in range(1200)], [True] * 1200)] * 16
    snapshot = make_snapshot(token_rows=rows)
    findings = [make_finding("path.blocked", text="x" * 9000, subject=str(task)) for task in range(70)]
    findings[0] = make_finding(step=5001)
    store_run(tmp_path, replace(snapshot, tasks=snapshot.tasks * 250), findings, metrics)
    store_rollouts(tmp_path, range(1, 5001, 100), text=" word" * 1300, groups=8)
    for rollback in range(1, 11):
        storage.write_lines(tmp_path / "guard" / "abandoned" / f"{rollback}.jsonl", metrics[80 * rollback :][:40])
    page = Page(tmp_path, tmp_path)
    assert "Showing 8 of 10 abandoned stretches" in page.text
    assert page.path.stat().st_size < 10_000_000
    extremes = page.lines("Gradient norm")["norm"]["extremes"]
    assert {(1235, 500.0), (4320, -7.0)} <= set(zip(extremes["x"], extremes["y"], strict=True))
    assert "Showing 60 of 70 findings" in page.text
    assert "the last 200 tokens are not shown" in page.text


def test_a_users_own_file_is_kept_and_an_earlier_page_is_replaced(tmp_path):
    guard = store_run(tmp_path, metrics=make_metrics()) / "guard"
    for text in ("first notes", "second notes"):
        (guard / "report.html").write_text(text)
        write_report(tmp_path)
    assert "GRPO guard" in write_report(tmp_path).read_text()
    kept = {path.name: path.read_text() for path in guard.glob("report.*.html")}
    assert kept == {"report.yours-1.html": "first notes", "report.yours-2.html": "second notes"}


def test_a_page_in_an_output_dir_is_kept_off_the_hub(tmp_path):
    write_report(store_stock_run(tmp_path / "stock", [0.5]))
    assert "guard/" in (tmp_path / "stock/.gitignore").read_text()
    (tmp_path / "log.jsonl").write_text('{"step": 1, "reward": 0.5}\n')
    assert write_report(tmp_path / "log.jsonl") == tmp_path / "guard/log.jsonl.html"
    assert not (tmp_path / ".gitignore").exists()
