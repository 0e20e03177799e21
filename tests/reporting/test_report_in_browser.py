import json
from dataclasses import replace

import pytest
from selenium.webdriver.support.ui import WebDriverWait

from tests.reporting.browser import open_report, open_without_charts, set_size, texts, tooltip
from tests.reporting.stored_runs import (
    HOSTILE,
    make_finding,
    make_metrics,
    make_snapshot,
    store_rollouts,
    store_run,
    store_settings,
    store_stock_run,
)
from tests.reporting.test_report import write_report
from tests.support.prose import made_up_run
from trl_grpo_guard import read_run, read_runs

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    snapshot = make_snapshot(HOSTILE + "W" * 50, failing={"sampler": ("warning", "ratio.temperature")})
    snapshot = replace(snapshot, verdict=replace(snapshot.verdict, headline=HOSTILE, notes=[HOSTILE]))
    finding = make_finding(text=HOSTILE, message=HOSTILE, fix=HOSTILE + "W" * 200)
    metrics = make_metrics(400, **{"guard/behavior/<b>bold</b> &lt;": 0.5, HOSTILE: 1.0})
    metrics[0]["guard/behavior/<b>bold</b> &lt;"] = 0.4
    run = store_run(root / "run", snapshot, [finding], metrics)
    store_rollouts(run, [1, 2], text=HOSTILE + "W" * 200)
    other = store_settings(store_stock_run(root / "<i>stock", [0.5] * 300), loss_type="dapo")
    return write_report(store_settings(run, loss_type=HOSTILE + "W" * 200), other)


@pytest.fixture
def opened(browser, report):
    if browser.showing != report:
        open_report(browser, report, 1400)


def test_charts_are_drawn_with_no_error_and_no_request_and_fit_a_phone(browser, report):
    open_report(browser, report, 360)
    page = browser.find_element("tag name", "html")
    assert page.get_property("scrollWidth") == page.get_property("clientWidth") <= 360
    set_size(browser, 1400)
    assert texts(browser, "h4")[:3] == ["Reward", "Watched behaviours", "Routes of groups"]
    assert len(browser.find_elements("css selector", ".js-plotly-plot")) == 5
    assert browser.find_element("id", "verdict").rect["y"] < 100
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {browser.page.as_uri()}


def test_model_text_stays_text(browser, opened):
    assert browser.find_elements("css selector", "img, a[href='planted']") == []
    for place in (
        ".headline",
        ".answers p",
        ".message",
        ".sample .tokens",
        "#tasks td",
        ".completion .up3",
        "mark",
        "h4",
    ):
        assert any(HOSTILE in text for text in texts(browser, place)), place
    for place in (".rollout .tokens", "#settings td"):
        assert any(HOSTILE in text for text in texts(browser, place)), place

    assert tooltip(browser, "Watched behaviours", 200, 0.5).startswith("<b>bold</b> &lt;")


def test_the_policy_stops_any_script_that_is_not_ours(browser, opened):
    plant = "const s = document.createElement('script'); s.text = 'window.planted = 1'; document.body.append(s);"
    assert browser.execute_script(plant + "return window.planted") is None


def test_the_comparison_draws_every_run_and_its_text_stays_text(browser, tmp_path):
    names = [HOSTILE.replace("/", "") + "W" * 60, *(f"run {number}" for number in range(1, 14))]
    for number, name in enumerate(names):
        store_settings(store_stock_run(tmp_path / name, [1 - number / 20] * 50), **{HOSTILE: name})
    (tmp_path / "<img src=planted>.log").write_text("no rows")
    page = read_runs(tmp_path).report()
    open_report(browser, page, 360)
    for width in (360, 1400):
        set_size(browser, width)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert texts(browser, ".ranking a")[1:] == names[1:] and texts(browser, ".ranking a")[0].startswith("<script><img")
    assert len(browser.find_elements("css selector", ".scatterlayer .trace")) == 14
    assert "Could not read <img src=planted>.log" in texts(browser, ".damage")[-1]
    browser.execute_script("Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 13, pointNumber: 9}])")
    WebDriverWait(browser, 10).until(lambda _: "<img src=planted" in "".join(texts(browser, ".hoverlayer")))
    assert not browser.find_elements("css selector", "img, a[href=planted]") and browser.title == "14 runs"
    assert browser.get_log("browser") == []


def test_what_it_learned_is_under_the_second_question_with_its_matches_marked_as_text(browser, tmp_path):
    attack = "</mark><img src=x onerror=alert(1)>"
    run = made_up_run(lambda text, *_: f"{text} {attack}", ask=lambda step, rng: f"{HOSTILE} {rng.random()}")
    run.rename(columns={"rewards/judge": "rewards/<b>judge"}).to_csv(tmp_path / "rollouts.csv")
    open_without_charts(browser, read_run(tmp_path / "rollouts.csv").report(), 380)
    section = browser.find_element("css selector", "#meant #learned")
    row = section.find_element("xpath", ".//details[contains(summary, 'onerror')]")
    browser.execute_script("arguments[0].open = true", row)
    assert "paid by <b>judge" in row.text
    assert [mark.text for mark in row.find_elements("css selector", ".after mark")] == [attack.removeprefix("</mark>")]
    assert attack in row.find_element("css selector", ".after .said").text
    assert not section.find_elements("css selector", ".before mark, img, script, code b")
    for width in (380, 1400):
        set_size(browser, width)
        assert row.find_element("css selector", "polyline").size["height"] > 60
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
