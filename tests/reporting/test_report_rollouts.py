import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.reporting.stored_runs import (
    make_finding,
    make_metrics,
    make_rollouts,
    make_snapshot,
    store_rollouts,
    store_run,
)
from tests.reporting.test_report import Page, words
from tests.support.tiny import train
from trl_grpo_guard import read_run
from trl_grpo_guard.report.rollout_log import RolloutLog
from trl_grpo_guard.report.rollout_view import RolloutView


def held_steps(page):
    """By step: what is said of its number of groups, and the HTML of each."""
    steps = re.findall(r'<template id="step-(\d+)" title="(.*?)">(.*?)</template>', page.source, re.S)
    return {int(step): (count, groups.split("</details>")[:-1]) for step, count, groups in steps}


def cells(group, kind):
    return [words(cell) for cell in re.findall(rf'class="{kind}">(.*?)</(?:div|p)>', group, re.S)]


def moments(page):
    """The two steps of each choice."""
    options = re.findall(r'data-panes="step-(\d+) step-(\d+)"[^>]*>(.*?)</option>', page.source)
    assert {int(step) for *steps, _ in options for step in steps} <= held_steps(page).keys()
    return {label: (int(left), int(right)) for left, right, label in options}


def test_a_finding_points_to_the_nearest_readable_steps(tmp_path):
    findings = [make_finding("kl.drift", step=19, evidence={"since_step": 9}), make_finding("kl.spike", step=1)]
    findings += [make_finding("mine.late", step=20, evidence={"since_step": "long ago"})]
    store_rollouts(store_run(tmp_path, make_snapshot(), findings), [1, 4, 8, 12, 16])
    (tmp_path / "guard/rollouts/step-0000008.parquet").write_bytes(b"PAR1")
    page = Page(tmp_path)
    assert moments(page) == {
        "The first and the last step": (1, 16),
        "Around kl.drift, from step 9": (4, 12),
        "Around kl.spike, at step 1": (1, 4),
        "Around mine.late, at step 20": (12, 16),
    }
    assert "Could not read guard/rollouts/step-0000008.parquet of" in page.verdict


def test_abandoned_steps_are_shown_where_no_other_can_be_read(tmp_path):
    store_rollouts(store_run(tmp_path, make_snapshot()), [1, 2, 3]).begin(1, rollback=1)
    (tmp_path / "guard/rollouts/step-0000001.parquet").write_bytes(b"PAR1")
    assert 'data-panes="abandoned-1-step-0000002 abandoned-1-step-0000003"' in Page(tmp_path).source


def test_a_rollout_with_another_prompt_than_its_group_shows_it(tmp_path):
    mixed = replace(make_rollouts("\u202e", groups=1), prompts=["one", "another"])
    RolloutLog(store_run(tmp_path, make_snapshot()), 1).add(1, mixed, ["exact"], [])
    _, (group,) = held_steps(Page(tmp_path))[1]
    assert cells(group, "prompt") == ["one", "another"]
    assert cells(group, "tokens")[0] == r"won \u202e"


def test_a_long_run_is_covered_evenly(tmp_path, no_patterns):
    store_rollouts(store_run(tmp_path, make_snapshot()), range(1, 401))
    page = Page(tmp_path)
    steps = list(held_steps(page))
    assert max(later - earlier for earlier, later in pairwise(steps)) == 4
    assert "The page holds 200 of 400 stored steps." in page.text


def test_long_texts_that_grow_when_escaped_keep_the_page_under_10_mb(tmp_path, no_patterns):
    said = "<'\U0001f600\x00" * 500
    text = "<'\x00" + "\U0001d400" * 8000  # Such a letter takes 4 bytes.
    sample = {"prompt": "'" * 2000, "completion": "&" * 2000}
    tokens = [{"context": "&" * 160, "token": "&" * 160}] * 5
    changes = {
        "message": said,
        "fix": said,
        "evidence": {"summary": said, "samples": [sample] * 4, "worst_tokens": tokens},
    }
    findings = [make_finding(step=step % 40 + 1, subject=str(step), **changes) for step in range(70)]
    store_rollouts(store_run(tmp_path, make_snapshot(), findings, make_metrics(40)), range(1, 41), text=text, groups=4)
    page = Page(tmp_path, tmp_path)
    assert page.path.stat().st_size < 10_000_000
    assert "Showing 30 of 70 findings" in page.text
    assert re.search(r"The page holds \d+ of 40 stored steps", page.text)
    count, groups = held_steps(page)[1]
    assert 0 < len(groups) < 4 and count == f"{len(groups)} of 4 groups"
    assert [" characters …] " in text for text in cells(groups[0], "tokens")] == [True, True]


@pytest.mark.parametrize(("budget", "shown"), [(20_000, {1: 1, 3: 1}), (10_000, {1: 0, 2: 0, 3: 0})])
def test_a_group_that_is_larger_than_a_steps_share_is_shown_in_place_of_other_steps(tmp_path, budget, shown):
    """Each group takes about 8 kB. One that takes over half of the budget would leave no room for the second pane."""
    rollouts = [{"step": step, "completion": "x" * 400, "reward": n % 2} for step in (1, 2, 3) for n in range(20)]
    (tmp_path / "rollouts.json").write_text(json.dumps(rollouts))
    view = RolloutView(read_run(tmp_path / "rollouts.json"), [], budget, [])
    assert {key.step: len(step.groups) for key, step in view.steps.items()} == shown
    assert sum(len(group.encode()) for step in view.steps.values() for group in step.groups) <= budget


def test_trls_own_completions_are_shown(tmp_path):
    train(tmp_path, stock=True, max_completion_length=2, log_completions=True, num_completions_to_print=1)
    page = Page(tmp_path / "run")
    steps = held_steps(page)
    assert {step: count for step, (count, _) in steps.items()} == dict.fromkeys([1, 2, 3], "4 groups")
    scores = [cells(group, "scores") for group in steps[1][1]]
    assert list(map(len, scores)) == [4, 4, 4, 4]
    assert re.fullmatch(r"reward (\S+) advantage \S+ early_letters \1", scores[0][0])
