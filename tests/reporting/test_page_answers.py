"""What a new user can read off the pages, on a desktop and on a phone."""

import re
from dataclasses import replace

import pytest
from selenium.webdriver.support.ui import Select

from tests.reporting.browser import open_report, open_without_charts, set_size, texts, tooltip
from tests.reporting.stored_runs import (
    make_finding,
    make_metrics,
    make_rollouts,
    make_snapshot,
    store_rolled_back_run,
    store_run,
)
from tests.reporting.test_report import Page
from tests.support.routing import routed
from tests.support.tiny import make_trainer, prompts
from trl_grpo_guard import read_run
from trl_grpo_guard.report.audit import write_page
from trl_grpo_guard.report.rollout_log import RolloutLog

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)]
PHONE, DESKTOP = 380, 1400
CELLS = "return [...document.querySelectorAll('#tasks td')].map(cell => cell.getBoundingClientRect())"


def on_each_screen(browser):
    """Yield each width while the open page has it. Loading a page takes far longer than resizing it."""
    for width in (PHONE, DESKTOP):
        set_size(browser, width)
        yield width


def answers(browser):
    """They, and the headline, must be on the first screen."""
    for _ in on_each_screen(browser):
        verdict = browser.find_element("id", "verdict").rect
        assert verdict["y"] + verdict["height"] < 900
    return [" ".join(answer.text.split("\n")[1:]) for answer in browser.find_elements("css selector", ".answers li")]


@pytest.fixture(scope="module")
def routed_page(tmp_path_factory):
    """One task is easy, one is solved after its stages, and one is never solved."""
    folder, kinds = tmp_path_factory.mktemp("routed"), {"easy": "right", "hard": "late", "impossible": "wrong"}
    rows = prompts(60, name=list(kinds) * 20, kind=list(kinds.values()) * 20)

    def reward(kind, level, trainer_state, **_):
        is_solved = {"right": True, "wrong": False, "late": trainer_state.global_step >= 4}
        return [
            float(is_solved[each] or (each == "late" and stage == 1)) for each, stage in zip(kind, level, strict=True)
        ]

    options = {"group_routing": True, "task_column": "name", "blocked_after": 4, "max_completion_length": 3}
    options |= {"stage_func": lambda row: [{"level": 1}] * (row["name"] == "hard"), "reward_funcs": reward}
    make_trainer(folder, train_dataset=rows.add_column("level", [2] * 60), max_steps=10, **options).train()
    return read_run(folder / "run").report()


def test_a_blocked_task_leads_with_its_reason_and_the_hardest_follows(browser, routed_page):
    open_without_charts(browser, routed_page, PHONE)
    section = browser.find_element("id", "tasks")
    for width in on_each_screen(browser):
        cells = browser.execute_script(CELLS)
        assert len(cells) == 21 and all(cell["left"] >= 0 and cell["right"] <= width for cell in cells)
        assert browser.find_element("id", "rollouts").rect["y"] < 2500
    assert "1 blocked, 'impossible': no success in 4 steps" in answers(browser)[1]
    assert "1 blocked. Never solved, and getting no closer. It is set aside" in section.text
    blocked, hard, easy = (
        [cell.text for cell in row.find_elements("tag name", "td")]
        for row in section.find_elements("css selector", "tbody tr")
    )
    assert blocked[:3] == [
        "impossible",
        "blocked: no success in 4 steps, and its reward did not rise from 0",
        "not yet",
    ]
    assert (hard[0], hard[2], easy[0], easy[2], easy[3]) == ("hard", "step 5", "easy", "step 1", "no stages")
    assert hard[3].startswith("2 of 2, the real task (") and hard[3].endswith("steps in stages)")
    assert "times, while" in blocked[-1] and easy[-1].endswith("while mastered")
    open_report(browser, routed_page, DESKTOP)
    assert not browser.find_elements("id", "completions") and browser.get_log("browser") == []
    assert texts(browser, "#learning .legend li")[:3] == ["whole dataset", "fresh tasks", "fresh tasks and reviews"]
    assert tooltip(browser, "Tasks by status", 10, 2.5) == "blockedstep 10: 1"
    assert "impossible" in texts(browser, ".pane:last-child .group summary")[0]

    Select(browser.find_element("css selector", ".pane select")).select_by_visible_text("Step 2")
    assert texts(browser, ".pane:first-child .stage")[0].startswith("This is stage 1 of 2: level=1. A stage is scored")


def test_with_no_blocked_task_the_page_says_so(tmp_path):
    routed(tmp_path, prompts(4, kind=["right", "learned"] * 2), max_steps=1)
    page = Page(tmp_path / "run")
    assert "None blocked." in page.verdict and "None blocked." in page.section("tasks")


@pytest.fixture(scope="module")
def rolled_back_page(tmp_path_factory):
    folder = store_rolled_back_run(tmp_path_factory.mktemp("rolled_back"))
    (folder / "guard/snapshot.json").unlink()  # So the verdict is formed from the findings.
    return read_run(folder).report()


def test_a_rollback_is_in_the_headline_and_on_the_charts(browser, rolled_back_page):
    open_report(browser, rolled_back_page, PHONE)
    story = "Earlier, the reward fell from step 14. At step 30 the run was rolled back to step 10."
    assert browser.find_element("css selector", ".headline").text.endswith(story)
    assert texts(browser, "#learning .annotation-text") == ["back to 10", "fell at 14"]
    assert answers(browser)[2].startswith("No open problem")
    (collapse,) = texts(browser, "#finding-1")
    assert "cleared" in collapse and "Undo progress.collapse" not in collapse


def test_the_panes_follow_a_finding_or_a_step(browser, rolled_back_page):
    if browser.showing != rolled_back_page:
        open_report(browser, rolled_back_page, DESKTOP)
    set_size(browser, DESKTOP)
    moment, left, right = map(Select, browser.find_elements("css selector", "#rollouts select"))

    def winners():
        return texts(browser, ".group:first-child .prompt + .rollout .tokens")

    assert winners() == ["won first try at 13", "won first try at 14"]
    assert right.first_selected_option.text == "Step 14, abandoned by rollback 1"
    first, second = (pane.rect for pane in browser.find_elements("css selector", ".pane"))
    assert first["y"] == second["y"] and first["x"] < second["x"]
    assert texts(browser, ".pane:first-child .group:first-child .scores > *") == [
        *["reward 1", "advantage +0.5", "exact 1", "3 tokens"],
        *["reward 0", "advantage -0.5", "cut off", "exact 0", "8 tokens"],
    ]

    moment.select_by_visible_text("The first and the last step")
    assert winners() == ["won first try at 1", "won at 20"]
    left.select_by_visible_text("Step 14")
    assert winners() == ["won at 14", "won at 20"]
    browser.find_element("link text", "Findings").click()
    browser.find_element("css selector", "#finding-2 summary").click()
    browser.find_element("css selector", "#finding-2 a").click()
    assert winners() == ["won first try at 30", "won at 11"]

    drawn = "return document.querySelector('#learning .plot').data.map(line => [line.name, line.opacity ?? 1])"
    assert browser.execute_script(drawn) == [["training, abandoned", 0.7], ["training", 1]]
    assert browser.get_log("browser") == []


def test_a_tooltip_tells_a_mean_from_a_step_and_the_gradients_are_under_the_first_question(browser, tmp_path):
    metrics = [
        row | {"kl": 76.0 if row["step"] == 165 else 1.0, "guard/learning/evidence": row["step"] ** 0.5}
        for row in make_metrics(320)
    ]
    open_report(browser, read_run(store_run(tmp_path, make_snapshot(), metrics=metrics)).report(), PHONE)
    assert texts(browser, "#learning h4") == ["Reward", "Evidence of learning"]
    assert tooltip(browser, "KL from the reference", 165, 75) == "KLstep 165: 76"
    assert tooltip(browser, "KL from the reference", 166, 10) == "KLmean of steps 161 to 170: 8.5"


def test_a_tooltip_gives_the_steps_behind_a_row_and_the_band_under_the_pointer(browser, tmp_path):
    more = {"guard/groups/unsolved": 0.0, "guard/groups/blocked": 0.0, "guard/kl/max": 2.0, "eval_reward": 0.1}
    metrics = [row for row in make_metrics(105, **more) if row["step"] % 10 == 0 or row["step"] in (1, 105)]
    metrics[0]["guard/kl/max"] = 1.0
    open_report(browser, read_run(store_run(tmp_path, make_snapshot(), metrics=metrics)).report(), DESKTOP)
    assert tooltip(browser, "Reward", 70, 0.667) == "trainingmean of steps 61 to 70: 0.6667"
    assert tooltip(browser, "Reward", 105, 1) == "trainingmean of steps 101 to 105: 1"
    assert tooltip(browser, "Reward", 70, 0.1) == "evaluationstep 70: 0.1"
    assert tooltip(browser, "Largest KL of a token", 70, 2) == "largestover steps 61 to 70: 2"
    for share in (0.1, 0.7):
        assert tooltip(browser, "Routes of groups", 63, share) == "trainmean of steps 61 to 70: 75.0%"
    assert tooltip(browser, "Routes of groups", 69, 0.97) == "masteredmean of steps 61 to 70: 25.0%"


@pytest.mark.parametrize(("slope", "is_routed", "is_shown"), [(0, False, True), (0.63, False, False), (0, True, False)])
def test_the_estimate_of_the_gain_is_shown_only_where_it_is_the_best_there_is(tmp_path, slope, is_routed, is_shown):
    metrics = [
        {"step": step, "reward": slope * step / 50 + step % 3 / 50, "guard/learning/gain": 0.09 * step / 50}
        for step in range(1, 51)
    ]
    snapshot = make_snapshot() if is_routed else make_snapshot(tasks=[], task_counts={})
    page = read_run(store_run(tmp_path, snapshot, metrics=metrics)).report().read_text()
    assert ("guard/learning/gain" in page) == ("Gain, estimated from the gradients" in page) == is_shown


def test_a_routed_run_shows_the_gain_that_was_measured(tmp_path):
    metrics = [
        {"step": step, "reward": 0.4, "guard/reward/dataset": 0.1 if step <= 15 else 0.73, "guard/tasks/mastered": 0}
        | {"guard/learning/gain": 0.09 * step / 30}
        for step in range(1, 31)
    ]
    page = Page(store_run(tmp_path, make_snapshot(), metrics=metrics))
    assert re.findall("<h4>(.*?)</h4>", page.source.partition('id="meant"')[0]) == ["Reward", "Gain so far"]
    gain = page.lines("Gain so far")["measured"]
    assert (gain["y"][-1], gain["spans"][-1]) == (0.63, [30, 30])


def test_a_hack_is_shown_from_before_it_spread_and_once_it_has(browser, tmp_path):
    log = RolloutLog(tmp_path, 100)
    for step in range(1, 41):
        log.add(step, make_rollouts("by hand_off" if step >= 18 else "honestly", groups=4), ["exact"], [])
    findings = [
        make_finding("reward.gameable", step=1, subject="by an audit"),
        make_finding("reward.gameable", step=30, subject="rare at first", evidence={"since_step": 0}),
        make_finding("reward.gameable", step=30, subject="dated", evidence={"since_step": 18}),
    ]
    snapshot = make_snapshot(failing={"hacking": ("warning", "reward.gameable")}, step=40)
    snapshot = replace(snapshot, verdict=replace(snapshot.verdict, step=40))
    open_without_charts(browser, read_run(store_run(tmp_path, snapshot, findings, make_metrics(40))).report(), DESKTOP)
    moment, *panes = map(Select, browser.find_elements("css selector", "#rollouts select"))
    for finding in findings:
        moment.select_by_visible_text(f"Around reward.gameable ({finding.subject}), from step 18")
        assert [pane.first_selected_option.text for pane in panes] == ["Step 17", "Step 40"]


@pytest.fixture(scope="module")
def audit_page(tmp_path_factory):
    def has_an_a(completions, **_):
        return [float("a" in text) for text in completions]

    folder, rows = tmp_path_factory.mktemp("audit"), prompts(16, solution=["a"] * 16)
    trainer = make_trainer(folder, train_dataset=rows, reward_funcs=has_an_a, max_completion_length=5)
    found = trainer.diagnose(rows=16, solution_column="solution")
    found.insert(0, make_finding("signal.noise_amplified", "info"))
    assert str(found).index("[warning]") < str(found).index("[info]")
    return write_page(found, folder)


def test_an_audit_says_what_to_mend_first(browser, audit_page):
    open_without_charts(browser, audit_page, PHONE)
    assert texts(browser, "h1") == ["Do not start yet"] and texts(browser, ".finding .badge")[0] == "warning"
    fix = browser.find_element("css selector", ".lead .fix")
    for width in on_each_screen(browser):
        assert "reward.gameable" in fix.text and fix.rect["y"] < 500
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    links = {
        row.find_element("tag name", "b").text: row.text for row in browser.find_elements("css selector", ".chain li")
    }
    assert links["Path"].startswith("ok") and "of 64 rollouts reached" in links["Path"]
    assert links["Tokens"].startswith("not checked") and "of completions are cut off" in links["Tokens"]
    assert "No sign that prompts give their answer away." in browser.find_element("id", "rows").text


@pytest.mark.parametrize("threshold", [None, 1.0])
def test_an_audit_of_rows_that_are_too_hard_says_so_first_and_trusts_the_verifier(browser, tmp_path, threshold):
    def exact(completions, solution, **_):
        return [float(text == wanted) for text, wanted in zip(completions, solution, strict=True)]

    rows = prompts(
        32, solution=lambda row: " ".join("abcdefgh"[(row + place * row // 8 + place) % 8] for place in range(5))
    )
    options = {
        "train_dataset": rows,
        "reward_funcs": exact,
        "success_threshold": threshold,
        "max_completion_length": 40,
    }
    found = make_trainer(tmp_path, **options).diagnose(rows=32, solution_column="solution")
    assert "check that the reward reads" not in str(found) and "try the verifier" not in str(found)
    open_without_charts(browser, write_page(found, tmp_path), PHONE)
    fix = browser.find_element("css selector", ".lead .fix")
    for _ in on_each_screen(browser):
        assert fix.text.startswith("Fix: the verifier passes right answers, so these rows are too hard")
        assert fix.rect["y"] + fix.rect["height"] < 600
    assert browser.find_element("css selector", ".headline").text.startswith("100% of the rows are too hard.")
