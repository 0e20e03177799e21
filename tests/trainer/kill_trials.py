"""Kills a run with SIGKILL at random moments, resumes it, and prints for each trial whether it ended as it should.

It forks from one process that has imported everything, as fresh imports would take minutes.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from transformers import TrainerCallback

from tests.support.everything import everything, fingerprint
from tests.support.tiny import model_folder
from trl_grpo_guard.monitor import storage

OPTIONS = {
    "model": model_folder(num_hidden_layers=1),
    "max_steps": 4,
    "save_steps": 1,
    "num_iterations": 1,
    "save_total_limit": 1,
    "refill_rounds": 0,
    "tools": None,
    "max_completion_length": 4,
}


class Began(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.step = state.global_step


def start(folder, resume):
    if pid := os.fork():
        return pid
    try:
        trainer = everything(folder, **OPTIONS)
        trainer.add_callback(began := Began())
        trainer.train(resume)
        findings = [(line["code"], line["step"]) for line in storage.read_lines(folder / "run/guard/findings.jsonl")]
        result = {"weights": fingerprint(trainer), "findings": findings, "resumed_at": began.step}
        (folder / "result.json").write_text(json.dumps(result))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def finish(folder, resume):
    os.waitpid(start(folder, resume), 0)
    return json.loads((folder / "result.json").read_text())


def trial(folder, expected, chance, during_save):
    pid, checkpoint = start(folder, None), folder / f"run/checkpoint-{chance.choice([2, 3])}"
    give_up_at = time.monotonic() + 120
    while not checkpoint.exists() and not (folder / "result.json").exists() and time.monotonic() < give_up_at:
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, 0.02 if during_save else 0.15))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    states = [path for path in folder.glob("run/checkpoint-*/trainer_state.json") if path.read_text().endswith("}\n")]
    newest_whole = max(int(path.parent.name.split("-")[1]) for path in states)
    (folder / "result.json").unlink(missing_ok=True)
    result = finish(folder, True)
    own = [found for found in result["findings"] if found[0] != "checkpoint.damaged"]
    same = (result["weights"], own, result["resumed_at"]) == (expected["weights"], expected["findings"], newest_whole)
    return {"same": same, "torn": own != result["findings"]}


if __name__ == "__main__":
    root, chance = Path(sys.argv[1]), random.Random(0)
    everything(root / "warm-up", **OPTIONS | {"max_steps": 1}).train()
    expected = finish(root / "whole", None)
    print(json.dumps([trial(root / str(number), expected, chance, number % 2) for number in range(10)]))
