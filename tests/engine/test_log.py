"""A fault that wavers must not fill the terminal."""

import pytest

from trl_grpo_guard import Finding
from trl_grpo_guard.monitor.findings import FindingLog


def wavering(severities, steps=400):
    log = FindingLog()
    for step in range(1, steps + 1):
        severity = severities[step % 2]
        log.replace("check", [Finding("signal.weak", severity, step, "Groups tie.")] if severity else [])
    return log


@pytest.mark.parametrize("otherwise", [None, "info"])
def test_a_warning_that_comes_and_goes_is_repeated_at_growing_intervals(otherwise):
    assert 3 < sum(finding.is_problem for finding in wavering([otherwise, "warning"]).findings) < 10


@pytest.mark.parametrize("otherwise", [None, "info"])
def test_it_is_open_as_a_warning_even_while_it_is_not_repeated(otherwise):
    assert [finding.severity for finding in wavering([otherwise, "warning"], steps=399).open] == ["warning"]
