"""Loss and gradients of real training steps, against the loop-based reference."""

import random

import pytest
import torch
from transformers import TrainerCallback

from tests.objective import reference
from tests.support.faults import noise, nudged
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import early_letters, logged, make_trainer
from trl_grpo_guard.trainer.compat import installed_trl

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)
LEVELS = ["token", "sequence", "sequence_token", "turn"]
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo"]


class Witness(TrainerCallback):
    """Keeps each generation's rows, and before each update compares TRL's gradients with the reference's."""

    def __init__(self, dead_groups=0, with_steps=False):
        self.dead_groups, self.with_steps = dead_groups, with_steps
        self.losses, self.errors, self.trainer = [], [], None
        self.random = random.Random(0)

    def saw(self, prompt_ids, completion_ids, masks, sampler_logps):
        self.rows = []
        for prompt, ids, mask, sampler in zip(prompt_ids, completion_ids, masks, sampler_logps, strict=True):
            dead = len(self.rows) < 4 * self.dead_groups
            rewards = [0.1, 0.0] if dead else [early_letters([ids])[0], self.random.random()]
            ends = [turn[-1] for turn in reference.segments(mask, "turn")] if self.with_steps and not dead else []
            row = {"prompt": prompt, "completion": ids, "mask": mask, "sampler": sampler}
            self.rows.append(row | {"rewards": rewards, "steps": [(end, self.random.random()) for end in ends]})
        for name, model in (("old", self.trainer.model), ("reference", self.trainer.ref_model)):
            with torch.no_grad():
                for row, logps in zip(self.rows, reference.logps_of(model, self.rows), strict=True):
                    row[name] = logps
        groups = [self.rows[start : start + 4] for start in range(4 * self.dead_groups, len(self.rows), 4)]
        reference.set_advantages(groups, self.trainer.args, self.trainer.beta)

    def rollout(self, output, trainer):
        noise(0.3)(output, trainer)
        self.saw(output["prompt_ids"], output["completion_ids"], output["env_mask"], output["logprobs"])

    def options(self):
        rewards = [lambda index=index, **_: [row["rewards"][index] for row in self.rows] for index in (0, 1)]
        steps = {"step_reward_funcs": lambda **_: [row["steps"] for row in self.rows]} if self.with_steps else {}
        return steps | {"reward_funcs": rewards, "callbacks": [self], "ratio_audit": False, "success_reward": "total"}

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        loss = reference.loss_of(model, self.rows[4 * self.dead_groups :], args, self.trainer.beta)
        expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
        actual = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        self.losses.append(loss.item())
        self.errors.append(((actual - expected).norm() / expected.norm()).item())

    def check(self, trainer):
        self.trainer = trainer
        nudged(trainer.ref_model)  # so that the KL term matters from the first step
        trainer.train()
        assert logged(trainer, "loss") == pytest.approx(self.losses, abs=2e-5, rel=1e-4)
        assert len(self.errors) == 2 and max(self.errors) < 1e-4
        return trainer


SETTINGS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_iterations": 2,
    "max_steps": 2,
    "beta": 0.3,
    "epsilon": 0.03,
    "max_grad_norm": 0,
    "max_completion_length": 5,
}


def check(tmp_path, dead_groups=0, with_steps=False, **options):
    if installed_trl() < (1, 20) and options.get("importance_sampling_level") == "sequence":
        options["use_bias_correction_kl"] = False  # Earlier releases weight the KL by the sequence's ratio.
    if options.get("loss_type") == "cispo":
        options["epsilon_high"] = 1.1
    if options.get("loss_type") == "bnpo":  # It normalises each micro-batch by itself.
        options |= {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}
    witness = Witness(dead_groups, with_steps)
    rollout = Rollout(witness.rollout, tool_turn=True)
    trainer = witness.check(make_trainer(tmp_path, rollout_func=rollout, **SETTINGS | witness.options() | options))
    if dead_groups:
        assert logged(trainer, "guard/groups/unsolved") == pytest.approx([1 / 3])
    if "kl_clamp" in options:
        assert 0 < logged(trainer, "guard/kl/clamped")[0] < 1
    return trainer


# The KL mode alternates like the squares of a chessboard, so each level and each loss type meets both modes.
PAIRS = [
    (level, loss_type, ["loss", "reward"][(row + column) % 2])
    for row, level in enumerate(LEVELS)
    for column, loss_type in enumerate(LOSS_TYPES)
]


CLIPPED = {"vllm_importance_sampling_clip_max": 1.2}
# One group of three is routed out, and must leave the loss and its normaliser. The other 8 rows are spread over 3
# micro-batches, so one of those is filler.
ROUTED = {
    "dead_groups": 1,
    "group_routing": True,
    "refill_rounds": 0,
    "min_group_std": 0.01,
    "success_threshold": 2.0,
    "gradient_accumulation_steps": 3,
}
NORMALIZED = {"multi_objective_aggregation": "normalize_then_sum"}
# Further settings, each in one of those runs. The rest of the runs have none. Each loss type is routed once or more.
FURTHER = {
    ("token", "grpo"): {"kl_clamp": 0.2},
    ("token", "bnpo"): ROUTED | {"scale_rewards": "batch"},
    ("token", "dr_grpo"): {"sampler_correction": "token_truncate"} | CLIPPED,
    ("token", "dapo"): ROUTED,
    ("token", "cispo"): {"with_steps": True, "step_reward_weight": 0.5},
    ("token", "sapo"): ROUTED | NORMALIZED,
    ("token", "luspo"): ROUTED,
    ("sequence", "dr_grpo"): ROUTED | {"scale_rewards": "none"},
    ("sequence", "dapo"): {"sampler_correction": "token_mask"} | CLIPPED,
    ("sequence_token", "grpo"): ROUTED,
    ("sequence_token", "dr_grpo"): {"kl_clamp": 0.2, "adaptive_beta": True},
    ("sequence_token", "dapo"): {"with_steps": True},
    ("sequence_token", "cispo"): ROUTED | NORMALIZED,
    ("turn", "grpo"): {"sampler_correction": "sequence_mask"} | CLIPPED,
    ("turn", "bnpo"): ROUTED | {"with_steps": True, "kl_clamp": 0.2},
    ("turn", "dapo"): {"use_bias_correction_kl": False},
    ("turn", "sapo"): {"with_steps": True, "sampler_correction": "token_truncate"},
}


@pytest.mark.parametrize(("level", "loss_type", "kl_mode"), PAIRS)
def test_every_pair_of_level_loss_type_and_kl_mode(tmp_path, level, loss_type, kl_mode):
    further = FURTHER.get((level, loss_type), {})
    trainer = check(tmp_path, importance_sampling_level=level, loss_type=loss_type, kl_mode=kl_mode, **further)
    spreads = [logged(trainer, f"guard/policy/{name}/spread")[1] for name in ("token", "turn", "sequence")]
    assert spreads == sorted(spreads, reverse=True) and spreads[-1] > 0
    assert logged(trainer, "guard/policy/token/clipped")[1] > 0
    assert logged(trainer, "kl") == pytest.approx(logged(trainer, "guard/kl/value"), rel=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "vespo"} | ROUTED,
        {"loss_type": "vespo", "kl_mode": "reward"},
        {"importance_sampling_level": "turn", "num_iterations": 1},
        {"kl_clamp": 0.2, "kl_mode": "reward", "num_iterations": 1},
        {"sampler_correction": "sequence_truncate", "num_iterations": 1} | CLIPPED,
    ],
    ids=str,
)
def test_vespo_and_batches_that_get_one_update(tmp_path, options):
    check(tmp_path, **options)


@pytest.mark.parametrize(("level", "mode"), [("token", "sequence_mask"), ("turn", "token_truncate")])
def test_the_correction_for_vllm_is_applied_once(tmp_path, monkeypatch, level, mode):
    witness = Witness()
    options = SETTINGS | witness.options() | {"importance_sampling_level": level, "vllm_importance_sampling_mode": mode}
    trainer = vllm_trainer(tmp_path, monkeypatch, noise=0.3, **options)
    generate = trainer.vllm_generation.generate

    def watched(**request):
        output = prompts, ids, logps, *_ = generate(**request)
        witness.saw(prompts, ids, [[1] * len(row) for row in ids], [[logp for (logp,) in row] for row in logps])
        return output

    trainer.vllm_generation.generate = watched
    witness.check(trainer)
    assert 0 < logged(trainer, "guard/correction/ess")[0] < 1
