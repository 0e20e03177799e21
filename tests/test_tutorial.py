"""The tutorial runs as it is printed, and says what it is shown to say."""

import re
import shlex
from pathlib import Path

from trl_grpo_guard.cli.main import main

TUTORIAL = (Path(__file__).parent.parent / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python")), names)
    printed = "".join(capsys.readouterr())
    shown = "".join(blocks("text"))
    promises = re.findall(r"^\[\w+\] [\w.]+|^Audit of .+|^Guard verdict at step \d+: \w+", shown, re.MULTILINE)
    assert len(promises) > 3 and [line for line in promises if line not in printed] == []
    assert "mended/checkpoint-50" in printed
    assert '"hand_off"' in set(names["trainer"].learned.query("after > before")["pattern"])

    (command,) = blocks("bash")
    assert main(shlex.split(command)[1:]) == 0
    assert "Healthy" in Path("runs/tutorial/mended/guard/report.html").read_text()
