"""Unsloth needs a GPU. These trainers do what it does to TRL's: they compute the loss without `_compute_loss`."""

import pytest
import trl
from trl import GRPOTrainer

from tests.support.processes import launch
from tests.support.tiny import make_trainer, train

pytestmark = pytest.mark.xdist_group("processes")


def own_loss(self, model, inputs, **_):
    return model(inputs["completion_ids"]).logits.square().mean()


def test_a_patched_loss_is_said_to_be_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr(GRPOTrainer, "compute_loss", own_loss)
    trainer = train(tmp_path, beta=0.1)
    assert [(found.code, found.subject) for found in trainer.findings] == [("guard.reduced", "loss")]
    links = {link.name: link for link in trainer.verdict.links}
    for name in ("sampler", "reference"):
        assert links[name].status == "not checked" and "computes the loss in its own way" in links[name].detail
    with pytest.raises(ValueError, match="adaptive_beta cannot work here"):
        train(tmp_path, adaptive_beta=True)
    with pytest.raises(ValueError, match="group_routing cannot work here"):
        train(tmp_path, group_routing=True)


def test_a_class_that_came_too_late_to_be_wrapped_is_not_dropped_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "GRPOTrainer", type("FasterTrainer", (GRPOTrainer,), {}))
    with pytest.warns(UserWarning, match="replaced by FasterTrainer after.*GuardCallback"):
        make_trainer(tmp_path)


def test_a_class_in_the_place_of_trls(tmp_path):
    printed = launch("tests.trainer.replaced_trainer", tmp_path)
    assert printed.splitlines()[-1] == "FasterTrainer computes the loss in its own way."
