"""What the monitor decides where the disk fails, or a stored state is old."""

import pytest

from tests.support.records import facts, full
from trl_grpo_guard import Finding
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.trainer.checkpoints import RunCheckpoints


def test_a_stop_holds_though_its_save_cannot_be_planned(tmp_path, monkeypatch):
    def unreachable(action):
        raise OSError("stale file handle")

    monkeypatch.setenv("TRL_GRPO_GUARD_STRICT", "0")
    checkpoints = RunCheckpoints(tmp_path, on_each_node=unreachable)
    run = facts(settings={"stop_on": ["mine.alarm"], "keep_last_good": True}, checkpoints=checkpoints)
    alarm = Finding("mine.alarm", "warning", 3, "Alarm.")
    monitor = Monitor(run, [lambda record: alarm if record.step == 3 else None])
    for step in (1, 2, 3):
        monitor.observe(full(run, step))
    assert [found.code for found in monitor.findings] == ["mine.alarm", "guard.internal_error"]
    assert (monitor.stopped_by, monitor.step_to_keep()) == (alarm, 2)


@pytest.mark.parametrize(
    ("evidence", "stops"), [({}, True), ({"from_probes": True}, False), ({"reward_code": 7}, False)]
)
def test_a_hole_that_only_the_audit_found_does_not_stop_a_resumed_run(evidence, stops):
    """Up to format 4, `reward_code` marked such a finding."""
    run = facts(settings={"max_rollbacks": 1})
    earlier, resumed = Monitor(run), Monitor(run)
    earlier.note("audit", [Finding("reward.gameable", "warning", 0, "A hole.", evidence=evidence)])
    resumed.load_state_dict(earlier.state_dict())
    resumed.note("audit", resumed.findings)
    assert (resumed.observe(full(run, 1)).stop is not None) == stops
