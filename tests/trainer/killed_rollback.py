"""Kills a run with SIGKILL at each stage of a rollback, resumes it, and prints how it ended."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

from transformers import TrainerCallback

from tests.support.collapse import SAVING, Accidents, rollbacks
from tests.support.everything import fingerprint
from tests.support.tiny import logged, make_trainer, model_folder
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.trainer import checkpoints, resuming, saving, session

# It dies just after each of these has been called for the first time.
STAGES = {"save_rollbacks": saving, "move_aside": checkpoints, "clear_abandoned": resuming}
STAGES |= {"scale_rate": resuming, "reseed": session}
OPTIONS = SAVING | {"max_rollbacks": 2, "max_steps": 32, "save_steps": 2, "per_device_train_batch_size": 32}


class Copies(TrainerCallback):
    """Each trial starts from the steps before the accident, which are the same for all."""

    def on_save(self, args, state, control, **_):
        if state.global_step == 16:
            for name in ("whole", *STAGES):
                shutil.copytree(args.output_dir, Path(args.output_dir).parents[1] / name / "run")
            os._exit(0)


def run(folder, callbacks, dies_after=None, resume=None):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    try:
        if dies_after:
            stage = getattr(STAGES[dies_after], dies_after)
            setattr(STAGES[dies_after], dies_after, lambda *args: (stage(*args), os.kill(os.getpid(), signal.SIGKILL)))
        trainer = make_trainer(folder, callbacks=callbacks, **OPTIONS)
        trainer.train(resume)
        result = {
            "weights": fingerprint(trainer),
            "rates": logged(trainer, "learning_rate"),
            "rollbacks": [(made["from_step"], made["to_step"]) for made in rollbacks(trainer)],
            "findings": [line["code"] for line in storage.read_lines(folder / "run/guard/findings.jsonl")],
            "abandoned": len(storage.read_lines(folder / "run/guard/abandoned/1.jsonl")),
        }
        (folder / "result.json").write_text(json.dumps(result))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    model_folder()
    run(root / "start", [Copies()])
    run(root / "whole", [Accidents(20)], resume=True)
    for name in STAGES:
        assert run(root / name, [Accidents(20)], dies_after=name, resume=True) == signal.SIGKILL, name
        run(root / name, [], resume=True)
    print(json.dumps({name: json.loads((root / name / "result.json").read_text()) for name in ("whole", *STAGES)}))
