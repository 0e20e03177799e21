"""What goes wrong under DeepSpeed, on two CPU ranks. `make test-deepspeed` runs this."""

import math

import deepspeed
import torch
from transformers import AutoModelForSequenceClassification, TrainerCallback

from tests.support.exact import SLOW, starts_early
from tests.support.tiny import CHECKPOINTING, finding, logged, make_tokenizer, model_folder, problems, prompts

from .deepspeed_ranks import run

SHADOW = {"shadow_dataset": prompts(40).select(range(32, 40)), "shadow_steps": 1, "max_steps": 2}


class Overflow(TrainerCallback):
    """In five steps of six."""

    def on_train_begin(self, args, state, control, model, **_):
        model.lm_head.weight.register_hook(lambda grad: grad if state.global_step % 6 == 5 else grad * math.inf)


def runs_out_of_memory(trainer):
    generate = trainer.model.generate

    def fail_for_the_shadow_set(*args, **kwargs):
        if not trainer.model.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(*args, **kwargs)

    trainer.model.generate = fail_for_the_shadow_set


if __name__ == "__main__":
    judge = AutoModelForSequenceClassification.from_pretrained(model_folder(), num_labels=1)
    judge.save_pretrained(folder := f"{model_folder()}/judge")
    make_tokenizer().save_pretrained(folder)
    deepspeed.init_distributed("gloo")

    overflowing = run("overflowing", callbacks=[Overflow()], max_steps=12)
    assert [math.isfinite(norm) for norm in logged(overflowing, "grad_norm")].count(False) == 10
    assert "update.non_finite" in overflowing.verdict.headline, overflowing.verdict.headline

    graded = run("graded", shadow_reward_funcs=folder, **SHADOW)
    assert not problems(graded) and len(logged(graded, "guard/shadow/score")) == 2

    failed = run("failed", first=runs_out_of_memory, **SHADOW, **{CHECKPOINTING: True})
    assert "out of memory" in str(finding(failed, "guard.internal_error").evidence)
    assert failed.state.global_step == 2 and failed.model.model.layers[0].gradient_checkpointing

    steered = run("8 bits", reward_funcs=starts_early, **SLOW, optim="adamw_8bit", adaptive_learning_rate=True)
    assert logged(steered, "learning_rate")[-1] > 1e-4 and logged(steered, "guard/learning/gain")[-1] > 0
    print(f"The faults passed on rank {steered.accelerator.process_index}")
