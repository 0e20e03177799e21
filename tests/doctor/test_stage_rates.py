"""The pass rate of each stage and hint."""

import pytest

from tests.support.routing import Script, kinds
from tests.support.tiny import make_trainer
from trl_grpo_guard.report.audit import find_audit, read_audit, write_page

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)


def diagnosed(tmp_path, *stages, rows=None, **options):
    dataset = kinds("wrong", count=32).add_column("topic", ["a", "b"] * 16).add_column("steps", ["a b c"] * 32)
    options |= {"group_routing": True, "stage_func": lambda row: [{"kind": kind} for kind in stages]}
    trainer = make_trainer(tmp_path, train_dataset=dataset, reward_funcs=Script(), max_completion_length=3, **options)
    return trainer.diagnose(rows=rows)


def test_each_stage_and_hint_of_each_task_gets_its_pass_rate(tmp_path):
    found = diagnosed(tmp_path, "right", "half", rows=8, task_column="topic", hint_column="steps")
    rates = [("hint", 1, 0), ("hint", 2, 0), ("stage", 1, 1), ("stage", 2, 0.5)]
    assert [(each["task"], each["kind"], each["number"], each["pass_rate"]) for each in found.stages] == [
        (task, *rate) for task in "ab" for rate in rates
    ]
    line = "hint 1: 0% of {0}, hint 2: 0% of {0}, stage 1: 100% of {0}, stage 2: 50% of {0}"
    line = line.format(found.stages[-1]["rollouts"])
    folder = find_audit(tmp_path / "run")
    assert f"'b'  {line}" in str(found) and line in write_page(read_audit(folder), folder).read_text()


@pytest.mark.parametrize(("stage", "severity"), [("half", "info"), ("wrong", "warning")])
def test_no_success_is_only_a_note_where_a_stage_gives_a_start(tmp_path, stage, severity):
    found = diagnosed(tmp_path, stage)
    no_path = next(finding for finding in found if finding.code == "path.none")
    assert no_path.severity == severity and "group_routing" not in no_path.fix
    assert "since cleared" not in str(found)
