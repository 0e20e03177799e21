"""The guard beside another subclass of `GRPOTrainer`, in either order of bases."""

from dataclasses import dataclass

import pytest
import torch
from trl import GRPOTrainer
from trl.experimental.gmpo import GMPOConfig, GMPOTrainer

from tests.support import tiny
from tests.support.tiny import logged, problems, train, weights
from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.trainer.scoring import select

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)


@dataclass
class Config(GMPOConfig, GuardedGRPOConfig):
    pass


class Scaled(GRPOTrainer):
    def __init__(self, model, reward_funcs, args=None, factor=1.0, **kwargs):
        super().__init__(model, reward_funcs, args, **kwargs)
        self.factor = factor

    def _compute_loss(self, model, inputs):
        return self.factor * super()._compute_loss(model, inputs)


class Reversing(GRPOTrainer):
    """Trains on other rows than it generated, as a trainer that filters or replays does."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | select(batch, range(len(inputs) - 1, -1, -1))


@pytest.fixture(params=["guard first", "guard last"])
def mix(request, monkeypatch):
    def use(other):
        bases = (GuardedGRPOTrainer, other)[:: 1 if request.param == "guard first" else -1]
        monkeypatch.setattr(tiny, "GuardedGRPOTrainer", type("Mixed", bases, {}))
        monkeypatch.setattr(tiny, "GRPOTrainer", other)
        monkeypatch.setattr(tiny, "GuardedGRPOConfig", Config)
        monkeypatch.setattr(tiny, "GRPOConfig", GMPOConfig)

    return use


@pytest.fixture(scope="module")
def unguarded():
    """The weights that each other trainer ends with, once a test has trained it."""
    return {}


@pytest.mark.parametrize(("other", "own"), [(GMPOTrainer, {}), (Scaled, {"factor": 0.01}), (Reversing, {})])
def test_it_trains_as_the_other_trainer_does_and_is_watched(tmp_path, mix, unguarded, other, own):
    mix(other)
    options = {"beta": 0.1, "num_iterations": 2, "max_steps": 3, "top_p": 0.8} | own
    if other not in unguarded:
        unguarded[other] = weights(train(tmp_path, stock=True, **options))
    guarded = train(tmp_path, **options)
    assert min(logged(guarded, "grad_norm")) > 0
    assert torch.equal(unguarded[other], weights(guarded))
    assert problems(guarded) == (set() if other is Reversing else {"ratio.truncated_sampling"})


def test_what_works_through_another_loss_is_allowed(tmp_path, mix):
    mix(GMPOTrainer)
    assert len(set(logged(train(tmp_path, adaptive_beta=True), "guard/kl/beta"))) == 3
    mix(Scaled)
    assert logged(train(tmp_path, group_routing=True, max_steps=1), "guard/routing/filled") == [1]


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (GMPOTrainer, {"group_routing": True}),
        (GMPOTrainer, {"kl_clamp": 5.0, "beta": 0.1}),
        (Reversing, {"group_routing": True}),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, mix, other, options):
    mix(other)
    with pytest.raises(ValueError, match=f"{next(iter(options))} cannot work here, as {other.__name__}"):
        train(tmp_path, **options)
