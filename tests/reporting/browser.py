"""Headless Chromium that stays off the network."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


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
    return webdriver.Chrome(options=options, service=webdriver.ChromeService(executable_path=driver))


def set_size(browser, width, height=900):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def wait_for_charts(browser, within):
    drawn = "return [...document.querySelectorAll(arguments[0])].every(plot => plot.querySelector('.trace path'))"
    WebDriverWait(browser, 120, poll_frequency=0.1).until(lambda _: browser.execute_script(drawn, f"{within} .plot"))
