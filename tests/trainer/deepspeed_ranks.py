"""DeepSpeed on two CPU ranks. `make test-deepspeed` installs DeepSpeed and runs this."""

import sys
from pathlib import Path

import deepspeed
import pytest

from tests.support.exact import SLOW, score, starts_early
from tests.support.routing import Script, kinds
from tests.support.sharing import (
    always_sharing,
    assert_was_taught,
    half_tied,
    long_prompts,
    taught_while_sharing,
    what_was_saved,
)
from tests.support.tiny import finding, load_model, logged, make_trainer, model_folder, problems, prompts

STAGE, ROOT = int(sys.argv[1]), Path(sys.argv[2])
AUTOMATIC = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size", "gradient_clipping")


def run(name, resume=None, first=None, **options):
    engine = {"zero_optimization": {"stage": STAGE}} | dict.fromkeys(AUTOMATIC, "auto")
    options |= {"deepspeed": engine, "ddp_backend": "gloo"}
    options.setdefault("optim", "adamw_torch")
    options.setdefault("per_device_train_batch_size", 8)
    trainer = make_trainer(ROOT / name, **{"max_steps": 4} | options)
    if first:
        first(trainer)
    trainer.train(resume and str(ROOT / name / "run" / resume))
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return trainer


def diagnose(trainer):
    found = trainer.diagnose(rows=21)
    assert problems(found) == {"ratio.temperature"} and len(found.rows) == 21


def course(trainer):
    return [logged(trainer, key) for key in ("loss", "kl", "reward", "entropy")]


if __name__ == "__main__":
    model_folder()  # Once there is a process group, only rank 0 would save it.
    start = score(model := load_model())
    deepspeed.init_distributed("gloo")  # On GPUs, accelerate does this.
    faulty = {"generation_kwargs": {"temperature": 0.5}, "beta": 0.1}
    stock = run("stock", stock=True, **faulty)
    shadow = {"shadow_dataset": prompts(60).select(range(50, 60)), "shadow_steps": 2}
    watched = run("watched", first=diagnose, **shadow, **faulty)
    assert course(watched) == course(stock)
    assert problems(watched) == {"ratio.temperature"}
    assert "no experiment confirmed it" in finding(watched, "ratio.temperature").summary
    diagnose(watched)

    long = {"train_dataset": long_prompts(), "reward_funcs": half_tied, "beta": 0.1, "gradient_accumulation_steps": 2}
    with always_sharing():
        shared = run("shared", **long)
    assert what_was_saved(shared).startswith("Shared prefixes") and not problems(shared)
    stocks = run("plain", stock=True, **long)
    for key in ("reward", "grad_norm"):
        assert logged(shared, key) == pytest.approx(logged(stocks, key), rel=1e-4)

    with always_sharing():
        taught = run("taught", per_device_train_batch_size=4, gradient_accumulation_steps=2, **taught_while_sharing())
    assert_was_taught(taught)
    assert {int(state["step"]) for state in taught.model_wrapped.basic_optimizer.state.values()} == {6}

    # The meter sees the gradients inside DeepSpeed's step.
    slow = run("slow", reward_funcs=starts_early, **SLOW)
    with deepspeed.zero.GatheredParameters(list(slow.model.parameters())):
        trained = {name: weight.detach().clone() for name, weight in slow.model.state_dict().items()}
    model.load_state_dict(trained)
    assert problems(slow) == {"progress.slow"}
    assert 0.6 < logged(slow, "guard/learning/gain")[-1] / (score(model) - start) < 1.6
    steered = run("steered", reward_funcs=starts_early, **SLOW, adaptive_learning_rate=True)
    assert logged(steered, "learning_rate")[-1] > 1e-4

    routing = {
        "group_routing": True,
        "adaptive_beta": True,
        "train_dataset": kinds("mixed", "right", "wrong", count=24),
    }
    routing |= {"reward_funcs": Script(), "save_strategy": "steps", "save_steps": 2}
    routed = run("routed", **routing)
    assert not problems(routed) and min(logged(routed, "guard/groups/train")) < 1
    assert course(run("routed", "checkpoint-2", **routing)) == course(routed)

    # After one step with signal, Adam's momentum would move the weights in the three empty ones.
    rows = kinds(*["mixed"] * 4, *["wrong"] * 12, count=16)
    empty = {"group_routing": True, "refill_rounds": 0, "shuffle_dataset": False}
    idle = run("idle", train_dataset=rows, reward_funcs=Script(), **empty)
    assert logged(idle, "guard/update/skipped") == [0, 1, 1, 1]
    assert {int(state["step"]) for state in idle.model_wrapped.basic_optimizer.state.values()} == {1}
    print(f"ZeRO-{STAGE} passed on rank {routed.accelerator.process_index}")
