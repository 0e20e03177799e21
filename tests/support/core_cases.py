"""Runs that between them take every path on which the guard handles tensors. Each has the warnings that it must get."""

from .collapse import SAVING, Accidents
from .everything import everything
from .faults import FAULTS, NEVER, lora, nan_gradient
from .outcomes import RUINS
from .samplers import Rollout
from .tiny import make_trainer
from .vllm_cases import never_right


def _case(expected, options):
    def build(folder, **more):
        given = {"max_steps": 2} | options() | more
        then = given.pop("then", lambda trainer: None)
        trainer = make_trainer(folder, **given)
        then(trainer)
        return trainer

    return build, set(expected.split())


CORE_CASES = {
    "healthy": _case("", lambda: {"beta": 0.1, "gradient_accumulation_steps": 2}),
    "an adapter": _case("", lambda: {"beta": 0.1, "peft_config": lora(), "kl_mode": "reward"}),
    "a temperature": _case("ratio.temperature", FAULTS["ratio.temperature"]["generation_kwargs"]),
    "padding": _case("ratio.padding", FAULTS["ratio.padding"]["unequal prompts"]),
    "a black box": _case("ratio.truncated_sampling", FAULTS["ratio.truncated_sampling"]["black box top_k"]),
    "a stale sampler": _case(
        "ratio.stale_sampler", lambda: {"rollout_func": Rollout(sync_every=NEVER), "max_steps": 6}
    ),
    "another reference": _case("reference.mismatch", FAULTS["reference.mismatch"]["an adapter that starts off"]),
    "a NaN": _case("update.non_finite", lambda: {"then": nan_gradient(2)}),
    "no live group": _case("path.none signal.weak", lambda: {"group_routing": True, "reward_funcs": never_right}),
    "everything": (lambda folder, **more: everything(folder, max_steps=4, **more), {"ratio.truncated_sampling"}),
}
LONGER_CASES = {
    "an outage": _case("progress.collapse reward.outage", RUINS["reward.outage"]["0 from step 10"]),
    "a rollback": _case("progress.collapse", lambda: SAVING | {"callbacks": [Accidents(23)], "max_rollbacks": 1}),
}


def assert_found(trainer, expected):
    """What follows from a fault may be found too, but no other fault of the sampler's or the guard's."""
    found = {each.code for each in trainer.findings if each.is_problem}
    others = {code for code in found - expected if code.startswith(("ratio.", "guard.", "reference.", "mask."))}
    assert expected <= found and not others, "\n".join(map(str, trainer.findings))
    assert trainer.state.global_step == trainer.args.max_steps
