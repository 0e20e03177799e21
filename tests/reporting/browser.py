"""Headless Chromium that stays off the network."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import WebDriverWait

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    # Chromium would draw its own toolbar as a web page, and keep a spare process.
    "--disable-features=InitialWebUI,WebUIReloadButton,WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess,BackForwardCache,OptimizationHints",
    "--disable-dev-shm-usage",
    "--js-flags=--no-opt --no-maglev --single-threaded",  # No page is open long enough to gain from optimised code.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
SCRIPTS_AT_LINE = 20_000


def start_browser(profile):
    """Without one the test is skipped, but not in CI."""
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        lack = f"{'chromedriver' if chromium else 'Chromium'} is not installed (on Debian: chromium, chromium-driver)."
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(lack)
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    browser = webdriver.Chrome(options=options, service=webdriver.ChromeService(executable_path=driver))
    browser.page, browser.showing = profile / "page.html", None
    return browser


def set_size(browser, width, height=900):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def wait_for_charts(browser, within):
    drawn = "return [...document.querySelectorAll(arguments[0])].every(plot => plot.querySelector('.trace path'))"
    WebDriverWait(browser, 120, poll_frequency=0.1).until(lambda _: browser.execute_script(drawn, f"{within} .plot"))


def open_report(browser, report, width):
    """Load the page, and wait for all of its charts.

    Chromium takes a second to compile Plotly, unless it has just met it at the same address and line. So every page is
    loaded from one file, with blank lines in front of its scripts.
    """
    markup, scripts = report.read_bytes().split(b"<script>", 1)
    _load(browser, markup + b"\n" * (SCRIPTS_AT_LINE - markup.count(b"\n")) + b"<script>" + scripts, width)
    browser.execute_script("document.querySelectorAll('details.part').forEach(part => part.open = true)")
    wait_for_charts(browser, "main")
    browser.showing = report


def open_without_charts(browser, report, width):
    """Leave out the first script, which is Plotly. A chart takes the same room whether it is drawn or not."""
    markup, _, scripts = report.read_bytes().partition(b"<script>")
    _load(browser, markup + scripts.partition(b"</script>")[2], width)


def _load(browser, page, width):
    browser.page.write_bytes(page)
    browser.showing = None
    set_size(browser, width)
    for log in ("browser", "performance"):
        browser.get_log(log)
    browser.get(browser.page.as_uri())


def texts(browser, selector):
    return [element.get_attribute("textContent") for element in browser.find_elements("css selector", selector)]


def tooltip(browser, title, step, value):
    """What the chart says while the mouse points there."""
    plot = browser.find_element("xpath", f"//figure[.//h4='{title}']//*[contains(@class, 'js-plotly-plot')]")
    place = """
        const [plot, step, value] = arguments, {xaxis, yaxis, width, height} = plot._fullLayout;
        plot.scrollIntoView({block: 'center', inline: 'center'});
        Plotly.Fx.unhover(plot);
        return [xaxis._offset + xaxis.d2p(step) - width / 2, yaxis._offset + yaxis.d2p(value) - height / 2];"""
    ActionChains(browser, duration=0).move_to_element_with_offset(
        plot, *browser.execute_script(place, plot, step, value)
    ).perform()
    shown = WebDriverWait(browser, 30, 0.05).until(lambda _: plot.find_elements("css selector", ".hovertext"))
    return shown[0].get_attribute("textContent")
