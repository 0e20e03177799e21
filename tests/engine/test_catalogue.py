"""The catalogue of wording, and the findings and the page that are made from it."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from trl_grpo_guard import Finding
from trl_grpo_guard.monitor.catalogue import CODES, cases_of, manual_page, wording
from trl_grpo_guard.monitor.findings import SEVERITIES, make_finding
from trl_grpo_guard.settings import GuardSettings

ROOT = Path(__file__).parents[2]


def test_the_findings_page_is_up_to_date():
    how = "Run: python -m trl_grpo_guard.monitor.catalogue > docs/findings.md"
    assert (ROOT / "docs/findings.md").read_text() == manual_page(), how


def test_every_code_in_the_source_is_in_the_catalogue():
    source = "".join(path.read_text() for path in (ROOT / "trl_grpo_guard").rglob("*.py"))
    call = r'(?:Finding|Cause|make_finding|finding_for)\(\s*(?:history,\s*)?"([a-z_]+\.[a-z_]+)"'
    used = set(re.findall(call, source))
    assert "progress.collapse" in used
    assert used - set(CODES) == set()


def test_a_finding_gets_the_words_of_its_case():
    found = make_finding("reward.unscored", 3, "one_function", None, subject="judge", groups=1200, evidence={"n": 1})
    assert found == Finding(
        "reward.unscored",
        "warning",
        3,
        "The reward 'judge' has never scored a rollout.",
        {"summary": "it returned None for all of 1,200 groups.", "n": 1},
        "call the verifier by hand on such a row. It may be unable to read the reference answer, or its service may "
        "be down.",
        "judge",
    )


def test_a_value_is_never_read_as_a_template():
    found = make_finding("guard.write_failed", 1, folder="{fix}", error="{0.__class__", fix="{x}", severity="info")
    assert found.message == "The guard could not write to {fix}. Training goes on."
    assert (found.summary, found.fix, found.severity) == ("{0.__class__.", "{x}", "info")


def test_an_unknown_case_or_a_missing_value_raises():
    with pytest.raises(KeyError, match="no_such_case"):
        make_finding("routing.no_kl", 1, "no_such_case")
    with pytest.raises(KeyError, match="folder"):
        make_finding("guard.write_failed", 1, error="it is full")


def expanded(template, entry):
    """With its phrases written out, and its values left out."""
    return re.sub(r"\{(\w+)[^}]*\}", lambda match: expanded(entry.get(match[1], ""), entry), template)


def test_each_fix_declares_the_guards_settings_that_it_names():
    setting = re.compile(rf"\b({'|'.join(item.name for item in fields(GuardSettings))})\b")
    for code in CODES:
        for case in (None, *cases_of(code)):
            entry = wording(code, case)
            named = list(dict.fromkeys(setting.findall(expanded(entry["fix"], entry))))
            assert entry["settings"] == named, (code, case)
            assert entry["severity"] in SEVERITIES
