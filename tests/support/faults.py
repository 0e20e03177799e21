"""Ways to plant each fault in a real run. A route returns the trainer's options, and may have a `then(trainer)`."""

import math
import random

import torch
from peft import LoraConfig
from transformers import LogitsProcessorList, TemperatureLogitsWarper
from trl.trainer.utils import RepeatSampler

from .samplers import Rollout
from .tiny import BOS, EOS, PAD, WORDS, early_letters, load_model, make_tokenizer, model_folder, prompts

NEVER = 10**6
# Each keeps stock's behaviour, where the guard would repair the fault.
KEEP_DROPOUT = {"disable_all_dropout": False}
KEEP_PADDING = {"score_with_positions": False}
KEEP_REFERENCE = {"reference_from_policy": False}


def lora(**options):
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)


def small(tokens):
    """Options for a real run that is about neither the model's depth nor long completions."""
    return {"model": model_folder(num_hidden_layers=1), "max_completion_length": tokens}


def with_generation_config(**settings):
    model = load_model()
    model.generation_config.update(do_sample=True, **settings)
    return model


def edited(field, change, **options):
    """A `rollout_func` that passes each row of one field through `change`."""

    def edit(output, trainer):
        output[field] = [change(row) for row in output[field]]

    return Rollout(edit, **options)


def noise(size, from_step=0):
    def edit(output, trainer):
        if trainer.state.global_step >= from_step:
            output["logprobs"] = [[logp + random.gauss(0, size) for logp in row] for row in output["logprobs"]]

    return edit


def wrong_logits(output, trainer):
    for row, (prompt, ids) in enumerate(zip(output["prompt_ids"], output["completion_ids"], strict=True)):
        logits = trainer.model(torch.tensor([prompt + ids])).logits[0, len(prompt) :].detach()
        output["logprobs"][row] = logits.log_softmax(dim=1)[range(len(ids)), ids].tolist()


def pad_rows(logp):
    def edit(output, trainer):
        for ids, logps in zip(output["completion_ids"], output["logprobs"], strict=True):
            if ids[-1] == EOS:
                logps += [logp] * (10 - len(ids))
                ids += [PAD] * (10 - len(ids))

    return edit


def unmasked(filler):
    def edit(output, trainer):
        del output["env_mask"]
        output["logprobs"] = [[logp or filler for logp in row] for row in output["logprobs"]]

    return edit


def interleave(output, trainer):
    for field, rows in output.items():
        output[field] = [row for start in range(4) for row in rows[start::4]]


def hidden_temperature(trainer):
    generate = trainer.model.generate
    extra = LogitsProcessorList([TemperatureLogitsWarper(0.6)])
    trainer.model.generate = lambda **inputs: generate(**inputs, logits_processor=extra)


def one_row_a_prompt(trainer):
    trainer._get_train_sampler = lambda dataset=None: RepeatSampler(trainer.train_dataset, mini_repeat_count=1, seed=0)


class RandomTask:
    def reset(self, **row):
        return f" {random.choice('abcdefgh')}"


def nudged(model):
    with torch.no_grad():
        model.lm_head.weight.add_(0.2 * torch.randn(model.lm_head.weight.shape, generator=torch.Generator()))
    return model


def spoiled(value, every=16):
    def spoiled_reward(completion_ids, **kwargs):
        return [value if row % every == 0 else score for row, score in enumerate(early_letters(completion_ids))]

    return spoiled_reward


def flaky_judge(completion_ids, **kwargs):
    return [None if row % 4 == 0 else score - 2 for row, score in enumerate(early_letters(completion_ids))]


async def timed_out_judge(completion_ids, **kwargs):
    return [None if len(ids) == 8 else 1.0 for ids in completion_ids]


def constant(value):
    def tagged_answer(completions, **kwargs):
        return [value] * len(completions)

    return tagged_answer


def nan_gradient(*steps, value=math.nan):
    def then(trainer):
        def hook(gradient):
            return gradient * value if trainer.state.global_step + 1 in steps else gradient

        trainer.model.lm_head.weight.register_hook(hook)

    return then


def overflowing_kl(trainer):
    """From step 2 the reference all but vanishes beside the policy, so that exp() overflows in the KL term."""

    def hook(module, inputs, output):
        output.log_probs += 200.0 * (trainer.state.global_step == 1)

    trainer.ref_model.register_forward_hook(hook)


J = WORDS.index("j")
FAULTS = {
    "ratio.dropout": {
        "residual": lambda: (
            KEEP_DROPOUT | {"model": model_folder("gpt2", resid_pdrop=0.1), "score_with_positions": True, "beta": 0.1}
        ),
        "attention": lambda: KEEP_DROPOUT | {"model": model_folder(attention_dropout=0.2), "disable_dropout": True},
        "lora": lambda: KEEP_DROPOUT | {"peft_config": lora(lora_dropout=0.3), "learning_rate": 1e-2},
        "black box": lambda: KEEP_DROPOUT | {"model": model_folder(attention_dropout=0.2), "rollout_func": Rollout()},
    },
    "ratio.padding": {
        "unequal prompts": lambda: KEEP_PADDING | {"model": model_folder("gpt2")},
        "pad_to_multiple_of": lambda: KEEP_PADDING | {"model": model_folder("gpt2"), "pad_to_multiple_of": 16},
        "left in prompt_ids": lambda: (
            KEEP_PADDING | {"rollout_func": edited("prompt_ids", lambda row: [PAD] * (5 - len(row)) + row)}
        ),
        "black box": lambda: KEEP_PADDING | {"model": model_folder("gpt2"), "rollout_func": Rollout()},
        "bf16": lambda: KEEP_PADDING | {"model": load_model("gpt2", torch.bfloat16), "learning_rate": 1e-2},
    },
    "ratio.temperature": {
        "generation_kwargs": lambda: {"generation_kwargs": {"temperature": 0.5}},
        "back to 1": lambda: {"temperature": 0.7, "generation_kwargs": {"temperature": 1.0}, "peft_config": lora()},
        "custom processor": lambda: {"then": hidden_temperature},
        "black box": lambda: {"rollout_func": Rollout(temperature=0.73)},
        "black box ignores it": lambda: {"rollout_func": Rollout(), "temperature": 0.8, "num_iterations": 2},
        "slight, in bf16": lambda: {"generation_kwargs": {"temperature": 0.97}, "bf16": True},
    },
    "ratio.truncated_sampling": {
        "top_p": lambda: {"top_p": 0.8},
        "min_p": lambda: {"min_p": 0.2, "temperature": 0.7},
        "the model's own": lambda: {"model": with_generation_config(typical_p=0.7)},
        "black box top_k": lambda: {"rollout_func": Rollout(top_k=5)},
        "black box top_p": lambda: {"rollout_func": Rollout(top_p=0.5)},
        "black box min_p": lambda: {"rollout_func": Rollout(min_p=0.2)},
    },
    "ratio.logits_processor": {
        "repetition_penalty": lambda: {"repetition_penalty": 1.5},
        "min_new_tokens": lambda: {"generation_kwargs": {"min_new_tokens": 4}},
        "the model's own": lambda: {"model": with_generation_config(suppress_tokens=[J], no_repeat_ngram_size=2)},
        "black box penalty": lambda: {"rollout_func": Rollout(repetition_penalty=1.3)},
        "black box ban": lambda: {"rollout_func": Rollout(suppress_tokens=[J, J - 1])},
    },
    "ratio.stale_sampler": {
        "frozen": lambda: {"rollout_func": Rollout(sync_every=NEVER), "max_steps": 2},
        "synced now and then": lambda: {"rollout_func": Rollout(sync_every=2), "max_steps": 3},
        "slowly": lambda: {"rollout_func": Rollout(sync_every=NEVER), "max_steps": 8, "learning_rate": 5e-6},
    },
    "ratio.token_shift": {
        "early": lambda: {"rollout_func": edited("logprobs", lambda row: [*row[1:], 0.0])},
        "late": lambda: {"rollout_func": edited("logprobs", lambda row: [0.0, *row[:-1]])},
        "wrong logits": lambda: {"rollout_func": Rollout(wrong_logits)},
    },
    "ratio.unexplained": {
        "noise": lambda: {"rollout_func": Rollout(noise(0.3))},
        "noise that starts late": lambda: {"rollout_func": Rollout(noise(0.1, from_step=2)), "max_steps": 3},
        "log base 2": lambda: {"rollout_func": edited("logprobs", lambda row: [logp / math.log(2) for logp in row])},
    },
    "mask.foreign_tokens": {
        "misnamed": lambda: {
            "rollout_func": Rollout(lambda o, _: o.update(tool_mask=o.pop("env_mask")), tool_turn=True)
        },
        "missing": lambda: {"rollout_func": Rollout(lambda o, _: o.pop("env_mask"), tool_turn=True)},
        "missing, with None": lambda: {"rollout_func": Rollout(unmasked(None), tool_turn=True)},
        "missing, with -100": lambda: {"rollout_func": Rollout(unmasked(-100.0), tool_turn=True)},
        "all ones": lambda: {"rollout_func": edited("env_mask", lambda row: [1] * len(row), tool_turn=True)},
    },
    "mask.padding": {
        "with zeros": lambda: {"rollout_func": Rollout(pad_rows(0.0))},
        "with log-probs": lambda: {"rollout_func": Rollout(pad_rows(-3.0))},
        "an undeclared stop token": lambda: {"generation_kwargs": {"eos_token_id": [EOS, J, J - 1]}},
    },
    "mask.empty": {
        "all truncated": lambda: {
            "mask_truncated_completions": True,
            "generation_kwargs": {"suppress_tokens": [EOS, PAD]},
        },
        "env_mask of zeros": lambda: {"rollout_func": edited("env_mask", lambda row: [0] * len(row), tool_turn=True)},
    },
    "group.mixed_prompts": {
        "rollouts out of order": lambda: {"rollout_func": Rollout(interleave)},
        "a custom sampler": lambda: {"then": one_row_a_prompt},
        "a random reset": lambda: {"environment_factory": RandomTask, "train_dataset": prompts(chat=True)},
    },
    "prompt.double_bos": {
        "templated twice": lambda: {
            "train_dataset": prompts().map(lambda row: {"prompt": f"<bos> <bos> {row['prompt']}"}),
        },
        "in rollout_func": lambda: {
            "processing_class": make_tokenizer(adds_bos=True),
            "rollout_func": lambda texts, trainer: Rollout()([f"{WORDS[BOS]} {text}" for text in texts], trainer),
        },
    },
    "reference.mismatch": {
        "policy changed in memory": lambda: KEEP_REFERENCE | {"model": nudged(load_model()), "beta": 0.1},
        "reference replaced": lambda: KEEP_REFERENCE | {"beta": 0.1, "then": lambda trainer: nudged(trainer.ref_model)},
        "an adapter that starts off": lambda: (
            KEEP_REFERENCE | {"beta": 0.1, "peft_config": lora(init_lora_weights=False)}
        ),
    },
    "reward.non_finite": {
        "inf": lambda: {"reward_funcs": spoiled(math.inf), "scale_rewards": "none"},
        "-inf beside another": lambda: {"reward_funcs": [early_letters, spoiled(-math.inf)], "scale_rewards": "batch"},
        "nan": lambda: {"reward_funcs": [early_letters, spoiled(math.nan)]},
    },
    "reward.partial_none": {
        "negative judge": lambda: {"reward_funcs": [early_letters, flaky_judge]},
        "async judge": lambda: {"reward_funcs": [early_letters, timed_out_judge]},
    },
    "reward.constant": {
        "always 0": lambda: {"reward_funcs": [early_letters, constant(0.0)]},
        "always the penalty": lambda: {
            "reward_funcs": [constant(-1.0), early_letters],
            "max_steps": 20,
            "max_completion_length": 2,
        },
    },
    "update.non_finite": {
        "gradient hook": lambda: {"then": nan_gradient(2)},
        "inf, unclipped": lambda: {"then": nan_gradient(1, value=math.inf), "max_grad_norm": 0},
        "overflow in the loss": lambda: {"then": overflowing_kl, "beta": 0.1},
    },
    "update.no_effect": {
        "bf16 weights": lambda: {"model": load_model(dtype=torch.bfloat16), "learning_rate": 1e-6},
        "a tiny rate": lambda: {"learning_rate": 1e-12},
    },
}
