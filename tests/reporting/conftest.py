import pytest

from tests.reporting.browser import start_browser


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def no_patterns(monkeypatch):
    """For a run whose long text is the same at every step. A search for patterns takes a second to find none."""
    monkeypatch.setattr("trl_grpo_guard.runs.run.learned", lambda sample: [])
