"""Trains with the copy of TRL in a folder, for `test_renamed_trl.py`."""

import json
import sys
from pathlib import Path

from tests.support.processes import forget

OPTIONS = {
    "beta": 0.1,
    "learning_rate": 1e-4,
    "num_iterations": 2,
    "max_completion_length": 2,
    "max_steps": 4,
    "save_strategy": "steps",
    "save_steps": 2,
}


def try_out(folder):
    sys.path.insert(0, str(folder))
    forget("trl", "trl_grpo_guard", "tests")
    import trl

    from tests.support.everything import fingerprint
    from tests.support.tiny import link, make_trainer, train
    from trl_grpo_guard import read_run

    assert Path(trl.__file__).is_relative_to(folder)
    trainer = train(folder, **OPTIONS)
    result = {
        "weights": fingerprint(trainer),
        "findings": [(found.code, found.subject) for found in trainer.findings if found.is_problem or found.subject],
        "verdict at": trainer.verdict.step,
        "stored verdict at": read_run(folder / "run").verdict.step,
        "sampler": link(trainer, "sampler").status,
        "has rollouts": any(folder.glob("run/guard/rollouts/*")),
        "refused": [],
    }
    resumed = make_trainer(folder, **OPTIONS)
    resumed.train(str(folder / "run/checkpoint-2"))
    result["resumed"] = fingerprint(resumed)
    settings = {"group_routing": True, "adaptive_beta": True, "max_rollbacks": 1}
    short = OPTIONS | {"max_steps": 2, "save_steps": 1}
    for setting, value in settings.items():
        try:
            make_trainer(folder / setting, **short | {setting: value})
        except ValueError as error:
            assert str(error).startswith(f"{setting} cannot work here, as TRL")
            result["refused"].append(setting)
    accepted = {setting: value for setting, value in settings.items() if setting not in result["refused"]}
    if accepted:
        assert train(folder / "accepted", **short | accepted).state.global_step == 2
    return result


if __name__ == "__main__":
    print(json.dumps(try_out(Path(sys.argv[1]))))
