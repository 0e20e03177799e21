"""`doctor --rows`, and `report` on what it stored."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from trl_grpo_guard.cli.main import main

HOSTILE = "<img src=planted>\x1b[2J"


def test_an_audit_its_useful_rows_and_its_page(write_recipe, capfd):
    rows = [{"question": f"{HOSTILE}{n}+1=", "answer": str(n + 1), "topic": HOSTILE} for n in range(20)]
    Path("sums.jsonl").write_text(data := "\n".join(map(json.dumps, rows)))
    recipe = write_recipe("dataset_name: sums.jsonl\nprompt_column: question\ntask_column: topic", ["dataset_factory"])
    doctor = ["doctor", "--config", str(recipe), "--group_routing", "--success_threshold", "0.7"]
    doctor += ["--max_completion_length", "7"]  # An untrained model needs room to end its completions.
    assert main([*doctor, "--rows", "all", "--json"]) == 0
    first = json.loads(capfd.readouterr().out)["audit"]
    assert first["rows"] == 20 and Path("sums.jsonl").read_text() == data

    useful = Path(first["useful_file"]).read_text()
    assert main([*doctor, "--rows=99", "--dataset_name", first["useful_file"], "--solution_column", "answer"]) == 1
    out = capfd.readouterr().out
    count = first["shares"]["useful"]["rows"]
    assert f"Audit of {count} of {count} rows" in out and "reward.gameable" in out and "\x1b" not in out
    assert Path(first["useful_file"]).read_text() == useful

    assert main(["report", "out"]) == 0
    shown = capfd.readouterr().out.partition("\n\nReport: ")[0]
    assert shown.startswith("Audit of") and f"{shown}\n\nAs a page" in out
    page = Path("out/guard/audits/2/report.html").read_text()
    assert "reward.gameable" in page and "&lt;img src=planted" in page and "<img" not in page and "<script" not in page

    light = (
        "import sys; from trl_grpo_guard.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", light, "report", "out/guard/audits/1", "--json"],
        env={"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["audit"] == first and json.loads(done.stdout)["healthy"]

    Path("out/guard/audits/2/report.html").unlink()
    Path("out/guard/audits/2/report.html").mkdir()  # So the page cannot be written.
    assert main(["report", "out"]) == 0 and "There is no page" in capfd.readouterr().err
    Path("out/guard/audits/2/report.html").rmdir()

    # A run beside the audit needs a reward_key, and the audit must not answer for it.
    log = [{"step": step, "loss": 0.1, "mine": 1.0 if step < 20 else 0.01 * (step % 3)} for step in range(1, 41)]
    Path("out/trainer_state.json").write_text(json.dumps({"log_history": log}))
    assert main(["report", "out"]) == 2 and "reward_key" in capfd.readouterr().err
    assert main(["report", "out", "--reward_key", "mine", "--fail_on", "progress.collapse"]) == 1
    Path("out/trainer_state.json").unlink()

    assert main(["train", "--config", str(recipe), "--group_routing"]) == main(["report", "out"]) == 0
    assert "guard/report.html" in capfd.readouterr().out
    Path("out/guard/audits/1/audit.json").write_text('{"format_version": 1}')
    assert main(["report", "out/guard/audits/1"]) == 2 and "is damaged" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((["--rows", rows], "--rows: expected a whole number") for rows in ("0", "-3", "1.5", "many", "")),
        (["--solution_column", "answers"], "Did you mean 'answer'"),
    ],
)
def test_bad_flags(write_recipe, capsys, flags, message):
    assert main(["doctor", "--config", str(write_recipe()), *flags]) == 2
    assert message in capsys.readouterr().err
