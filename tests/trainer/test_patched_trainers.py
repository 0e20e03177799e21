"""Unsloth needs a GPU. These trainers do what it does to TRL's: they compute the loss without `_compute_loss`."""

import subprocess
import sys
import textwrap

import pytest
import trl
from trl import GRPOTrainer

from tests.support.tiny import make_trainer, problems, train


def own_loss(self, model, inputs, **_):
    return model(inputs["completion_ids"]).logits.square().mean()


def test_a_patched_loss_is_said_to_be_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr(GRPOTrainer, "compute_loss", own_loss)
    with pytest.warns(UserWarning, match="a patch of GRPOTrainer computes the loss.*GuardCallback") as caught:
        trainer = train(tmp_path, beta=0.1)
    assert sum("GuardCallback" in str(warning.message) for warning in caught) == 1
    links = {link.name: link for link in trainer.verdict.links}
    for name in ("sampler", "reference"):
        assert links[name].status == "not checked" and "computes the loss in its own way" in links[name].detail
    assert not problems(trainer) and "GuardCallback" in str(trainer.verdict)


def test_a_class_that_came_too_late_to_be_wrapped_is_not_dropped_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "GRPOTrainer", type("FasterTrainer", (GRPOTrainer,), {}))
    with pytest.warns(UserWarning, match="replaced by FasterTrainer after.*GuardCallback"):
        make_trainer(tmp_path)


def test_a_class_in_the_place_of_trls(tmp_path):
    program = f"""
        import pytest, trl

        class FasterTrainer(trl.GRPOTrainer):
            def compute_loss(self, model, inputs, **_):
                return model(inputs["completion_ids"]).logits.square().mean()

        trl.GRPOTrainer = FasterTrainer
        from tests.support.tiny import make_trainer, problems, train

        with pytest.warns(UserWarning, match="FasterTrainer computes the loss.*GuardCallback"):
            assert not problems(train({str(tmp_path)!r}, num_iterations=2))
        with pytest.raises(ValueError, match="group_routing cannot work with FasterTrainer"):
            make_trainer({str(tmp_path)!r}, group_routing=True)
        FasterTrainer._calculate_rewards = None
        with pytest.raises(RuntimeError, match="cannot wrap FasterTrainer.*GuardCallback"):
            make_trainer({str(tmp_path)!r})
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
