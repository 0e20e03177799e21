"""A real, local Trackio run, read back from its database."""

import pytest

from tests.support.tiny import make_trainer
from trl_grpo_guard import Finding, GuardCallback


def quoting(record):
    evidence = {"summary": "seen.", "samples": ["private text"]}
    yield Finding("mine.seen", "warning", record.step, "It said <!channel>.", evidence)


@pytest.mark.parametrize("stock", [False, True])
def test_findings_and_the_last_verdict_arrive_as_alerts(tmp_path, monkeypatch, stock):
    import trackio
    from trackio import sqlite_storage

    for module in (trackio, trackio.utils, sqlite_storage):  # It reads TRACKIO_DIR once, on import.
        monkeypatch.setattr(module, "TRACKIO_DIR", tmp_path / "trackio")
    checks = {"callbacks": [GuardCallback(checks=[quoting])]} if stock else {"checks": [quoting]}
    project = f"stock-{stock}"
    make_trainer(tmp_path, stock=stock, max_steps=2, report_to="trackio", project=project, **checks).train()
    alerts = {alert["title"]: alert for alert in sqlite_storage.SQLiteStorage.get_alerts(project)}
    found = alerts["Guard warning: mine.seen"]
    assert found["level"] == "warn" and "It said < !channel>." in found["text"] and "private" not in found["text"]
    assert "Guard verdict at step 2: fix mine.seen first" in alerts["Guard verdict"]["text"]
