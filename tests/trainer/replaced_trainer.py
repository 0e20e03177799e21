"""Puts a class in the place of TRL's before the guard is imported, as Unsloth does. For `test_patched_trainers.py`."""

import sys

import pytest
import trl

from tests.support.processes import forget


class FasterTrainer(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs["completion_ids"]).logits.square().mean()


if __name__ == "__main__":
    trl.GRPOTrainer = FasterTrainer
    forget("trl_grpo_guard", "tests")
    from tests.support.tiny import finding, make_trainer, problems, train

    trainer = train(sys.argv[1], num_iterations=2)
    assert not problems(trainer)
    with pytest.raises(ValueError, match="group_routing cannot work here, as FasterTrainer"):
        make_trainer(sys.argv[1], group_routing=True)
    print(finding(trainer, "guard.reduced").summary)
