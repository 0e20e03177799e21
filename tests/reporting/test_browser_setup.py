import pytest

from tests.reporting.browser import start_browser


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_chromium_without_its_driver_skips_outside_ci_and_fails_in_it(tmp_path, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr("shutil.which", {"chromium": "chromium"}.get)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="chromedriver is not installed") as caught:
        start_browser(tmp_path)
    assert caught.type is outcome
