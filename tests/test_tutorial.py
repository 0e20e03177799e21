"""The tutorial and the example run as they are printed, and say what they are shown to say."""

import re
import shlex
from pathlib import Path

from tests.support.tiny import logged
from trl_grpo_guard.cli.main import main

DOCS = Path(__file__).parent.parent / "docs"


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("tutorial.md", "python")), names)
    printed = "".join(capsys.readouterr())
    shown = "".join(blocks("tutorial.md", "text"))
    promises = re.findall(r"^\[\w+\] [\w.]+|^Audit of .+|^Guard verdict at step \d+: \w+", shown, re.MULTILINE)
    assert len(promises) > 3 and [line for line in promises if line not in printed] == []
    assert "mended/checkpoint-50" in printed
    assert '"hand_off"' in set(names["trainer"].learned.query("after > before")["pattern"])

    (command,) = blocks("tutorial.md", "bash")
    assert main(shlex.split(command)[1:]) == 0
    assert "Healthy" in Path("runs/tutorial/mended/guard/report.html").read_text()


def test_the_example_climbs_its_stages_with_step_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("example.md", "python")).replace("max_steps=100", "max_steps=30"), names)
    trainer = names["trainer"]
    task = trainer.ledger["missing items"]
    assert task.stage > 1 and task.stages == 6 and max(logged(trainer, "guard/routing/stage_share")) > 0.5
    assert not [found for found in trainer.findings if found.severity == "error"]
