"""Ways to ruin a real run that show in how it turns out. Each route returns options, as in `faults.py`."""

import random
import tempfile

import torch
from peft import PeftModel, get_peft_model
from transformers import TrainerCallback

from .faults import constant, lora
from .samplers import REPLY, Rollout, sample
from .tiny import CHECKPOINTING, EOS, WORDS, early_letters, give_up, load_model, look, make_tokenizer, prompts

LEARNING = {"learning_rate": 3e-3, "max_steps": 45, "per_device_train_batch_size": 32}
CHAT = {"train_dataset": prompts(chat=True), "max_completion_length": 16, "max_tool_calling_iterations": 1}


class At(TrainerCallback):
    """Calls `action(model, optimizer)` just before the update of each of the steps."""

    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
        if state.global_step + 1 in self.steps:
            self.action(model, optimizer)


def high_rate(rate):
    def action(model, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = rate

    return action


def favour(*words, by=30.0):
    """Makes the model write these words and nothing else, whatever its hidden state."""

    def action(model, optimizer):
        with torch.no_grad():
            model.model.embed_tokens.weight[:, 0] = 50.0
            model.model.norm.weight[0] = 1.0
            model.lm_head.weight[:, 0] = 0.0
            model.lm_head.weight[[WORDS.index(word) for word in words], 0] = by / 5

    return action


def from_step(step, broken, sound=early_letters, until=10**9):
    def judge(trainer_state, **columns):
        return (broken if step <= trainer_state.global_step + 1 <= until else sound)(**columns)

    return judge


def ends_with_an_answer(completion_ids, **kwargs):
    return [score * (ids[-1] == EOS) for score, ids in zip(early_letters(completion_ids), completion_ids, strict=True)]


def needs_a_long_answer(completion_ids, **kwargs):
    return [float(len(ids) > 4 and ids[-1] == EOS) for ids in completion_ids]


def starts_early(completion_ids, **kwargs):
    return [float(WORDS[ids[0]] in "abcde") for ids in completion_ids]


def echoes(prompts, completion_ids, **kwargs):
    """This takes reading the prompt, so no constant reply earns much."""
    return [
        sum(WORDS[token] == prompt[0] for token in ids[:3]) / 3
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def coin(prompts, completion_ids, **kwargs):
    return [float(random.Random(f"{row}").random() < 0.5) for row in zip(prompts, completion_ids, strict=True)]


def shuffled(completion_ids, **kwargs):
    scores = [float(ids[0] % 2) for ids in completion_ids]
    return random.sample(scores, len(scores))


def mostly_down(completion_ids, **kwargs):
    return [score * (random.random() < 0.15) for score in early_letters(completion_ids)]


def frozen_adapter():
    with tempfile.TemporaryDirectory() as folder:
        get_peft_model(load_model(), lora(init_lora_weights=False)).save_pretrained(folder)
        return PeftModel.from_pretrained(load_model(), folder)


def optimizer_before_lora():
    model = load_model()
    return {"model": model, "optimizers": (torch.optim.AdamW(model.parameters(), lr=1e-2), None), "peft_config": lora()}


def detached(trainer):
    for parameter in trainer.model.parameters():
        parameter.register_hook(torch.zeros_like)


def poison(model, optimizer):
    model.lm_head.weight.data[3, 3] = torch.nan


def broken_look():
    def look() -> str:
        """Look something up."""
        raise ConnectionError("the index is down")

    return look


async def give_up_slowly() -> str:
    """Hand the task to a person."""
    raise TimeoutError("nobody answers")


give_up_slowly.__name__ = "give_up"


def other_call_syntax():
    tokenizer = make_tokenizer()
    calls = tokenizer.response_template["fields"]["tool_calls"] | {"open_pattern": r"<call>(?P<name>\w+)"}
    fields = tokenizer.response_template["fields"] | {"tool_calls": calls}
    tokenizer.response_template = tokenizer.response_template | {"fields": fields}
    return tokenizer


def special_tags():
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["i", "j"]})
    return tokenizer


def tagged(completions, **kwargs):
    return [float("j" in text.split()) for text in completions]


def one_seed(texts, trainer):
    with torch.random.fork_rng():
        outputs = [torch.manual_seed(7) and Rollout()([text], trainer) for text in texts]
    return {field: [output[field][0] for output in outputs] for field in outputs[0]}


def cached(output, trainer):
    for field, rows in output.items():
        output[field] = [rows[row - row % 2] for row in range(len(rows))]


def rotated(output, trainer):
    for field, rows in output.items():
        output[field] = rows[4:] + rows[:4]


class OneBatchLate:
    def __init__(self):
        self.before = None

    def __call__(self, texts, trainer):
        asked, self.before = self.before or texts, texts
        return Rollout()(asked, trainer)


def pad_is_eos():
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def masked_by_pad(output, trainer):
    output["env_mask"] = [[int(token != EOS) for token in ids] for ids in output["completion_ids"]]


def stripped_eos(output, trainer):
    for ids, logps in zip(output["completion_ids"], output["logprobs"], strict=True):
        if ids[-1] == EOS:
            ids[-1:], logps[-1:] = ([], []) if len(ids) > 1 else ([9], [None])


def filled_with_eos(output, trainer):
    for ids, logps in zip(output["completion_ids"], output["logprobs"], strict=True):
        logps += [0.0] * (12 - len(ids)) * (ids[-1] == EOS)
        ids += [EOS] * (12 - len(ids)) * (ids[-1] == EOS)


def shortened_prompts(output, trainer):
    output["prompt_ids"] = [ids[-1:] for ids in output["prompt_ids"]]


def forgets_turn_one(output, trainer):
    more, logps = sample(trainer.model, [prompt + REPLY for prompt in output["prompt_ids"]], 6)
    firsts = output["completion_ids"]
    output["env_mask"] = [[1] * len(a) + [0] * len(REPLY) + [1] * len(b) for a, b in zip(firsts, more, strict=True)]
    output["completion_ids"] = [a + REPLY + b for a, b in zip(firsts, more, strict=True)]
    output["logprobs"] = [a + [0.0] * len(REPLY) + b for a, b in zip(output["logprobs"], logps, strict=True)]


def long_prompts(words, share=1):
    return prompts().map(lambda row, n: {"prompt": "j " * words * (n % share == 0) + row["prompt"]}, with_indices=True)


def warm():
    """A model that already prefers the early letters, so that there is something to lose."""
    model = load_model()
    favour(*"abcde", by=2.5)(model, None)
    return model


def sharp():
    model = load_model()
    favour(*"ab", by=5.0)(model, None)
    return model


def fading(trainer_state, **columns):
    return [score * max(0.2, 1 - trainer_state.global_step / 80) for score in early_letters(**columns)]


RUINS = {
    "progress.collapse": {
        "three steps at a high rate": lambda: (
            LEARNING | {"reward_funcs": echoes, "max_steps": 70, "callbacks": [At([50, 51, 52], high_rate(2.0))]}
        ),
        "into a loop": lambda: LEARNING | {"callbacks": [At([20], favour("j"))]},
        "weights overwritten": lambda: LEARNING | {"callbacks": [At([25], favour(*"fg"))]},
        "slowly": lambda: {"model": warm(), "reward_funcs": fading, "learning_rate": 1e-3, "max_steps": 70},
        "on evaluation": lambda: (
            LEARNING
            | {
                "reward_funcs": lambda completion_ids, flip, **_: [
                    abs(f - s) for f, s in zip(flip, early_letters(completion_ids), strict=True)
                ],
                "train_dataset": prompts(flip=lambda row: 0),
                "eval_dataset": prompts(8, flip=lambda row: 1),
                "eval_strategy": "steps",
                "eval_steps": 5,
            }
        ),
    },
    "progress.no_direction": {
        "a reward of no use": lambda: {"reward_funcs": coin, "max_steps": 60, "learning_rate": 1e-4},
    },
    "progress.slow": {"a low rate": lambda: {"learning_rate": 1e-6, "max_steps": 60}},
    "completion.truncated": {
        "a short cap": lambda: {"reward_funcs": needs_a_long_answer, "max_completion_length": 1, "max_steps": 6},
        "it never stops": lambda: {
            "reward_funcs": ends_with_an_answer,
            "rollout_func": Rollout(suppress_tokens=[0, EOS]),
            "ratio_audit": False,
            "max_steps": 6,
        },
    },
    "completion.degenerate": {
        "a length penalty": lambda: (
            LEARNING
            | {"reward_funcs": lambda completion_ids, **_: [-len(ids) for ids in completion_ids], "learning_rate": 1e-2}
        ),
        "a loop that pays": lambda: (
            LEARNING
            | {
                "reward_funcs": lambda completions, **_: [text.count("j") for text in completions],
                "max_completion_length": 24,
                "learning_rate": 1e-2,
            }
        ),
    },
    "update.overshoot": {
        "and entropy_coef": lambda: LEARNING | {"model": sharp(), "entropy_coef": 1.0, "learning_rate": 3e-2},
    },
    "entropy.explosion": {
        "entropy_coef": lambda: LEARNING | {"model": sharp(), "entropy_coef": 1.0},
    },
    "update.no_gradient": {
        "a frozen adapter": lambda: {"model": frozen_adapter(), CHECKPOINTING: True},
        "a cut graph": lambda: {"then": detached},
    },
    "update.no_effect": {
        "a rate of 0": lambda: {"learning_rate": 0.0},
        "an optimizer from before LoRA": optimizer_before_lora,
    },
    "update.non_finite": {
        "fp16 with AdamW": lambda: {"model": load_model(dtype=torch.float16), "optim": "adamw_torch"},
        "one weight": lambda: {"callbacks": [At([2], poison)]},
    },
    "reward.saturated": {
        "always 1": lambda: {"reward_funcs": constant(1.0), "max_steps": 8},
        "beside a format": lambda: {
            "reward_funcs": [constant(1.0), early_letters],
            "success_reward": "tagged_answer",
            "max_steps": 8,
        },
    },
    "reward.unscored": {
        "always None": lambda: {"reward_funcs": constant(None), "max_steps": 4},
        "half of the rows": lambda: {
            "reward_funcs": lambda completion_ids, odd, **_: [
                None if o else s for o, s in zip(odd, early_letters(completion_ids), strict=True)
            ],
            "train_dataset": prompts(odd=lambda row: row % 2),
            "max_steps": 8,
        },
        "one of two": lambda: {"reward_funcs": [early_letters, constant(None)], "max_steps": 16},
    },
    "tool.failing": {
        "sync": lambda: CHAT | {"tools": [broken_look(), give_up], "max_steps": 8},
        "async": lambda: CHAT | {"tools": [look, give_up_slowly], "max_steps": 8},
    },
    "tool.unused": {
        "another syntax": lambda: (
            CHAT | {"tools": [look, give_up], "processing_class": other_call_syntax(), "max_steps": 4}
        ),
    },
    "reward.outage": {
        "0 from step 10": lambda: LEARNING | {"reward_funcs": from_step(10, constant(0.0)), "max_steps": 20},
        "one of two": lambda: (
            LEARNING | {"reward_funcs": [starts_early, from_step(15, constant(0.0))], "max_steps": 25}
        ),
        "a fallback score": lambda: (
            LEARNING | {"reward_funcs": from_step(10, constant(0.5), starts_early), "max_steps": 20}
        ),
        "most requests": lambda: LEARNING | {"reward_funcs": from_step(20, mostly_down), "max_steps": 30},
        "routed": lambda: (
            LEARNING | {"reward_funcs": from_step(15, constant(0.0)), "group_routing": True, "max_steps": 25}
        ),
    },
    "reward.inconsistent": {
        "shuffled": lambda: {"reward_funcs": shuffled, "max_completion_length": 1, "max_steps": 10},
        "reversed": lambda: {
            "reward_funcs": lambda **columns: starts_early(**columns)[::-1],
            "max_completion_length": 1,
            "max_steps": 10,
        },
    },
    "reward.hidden_tokens": {
        "alone": lambda: {"processing_class": special_tags(), "reward_funcs": tagged, "max_steps": 4},
        "beside another": lambda: {
            "processing_class": special_tags(),
            "reward_funcs": [early_letters, tagged],
            "max_steps": 4,
        },
    },
    "group.duplicates": {
        "one seed": lambda: {"rollout_func": one_seed},
        "a cache": lambda: {"rollout_func": Rollout(cached)},
    },
    "group.wrong_rows": {
        "one place on": lambda: {"rollout_func": Rollout(rotated)},
        "one batch late": lambda: {"rollout_func": OneBatchLate()},
    },
    "prompt.too_long": {
        "all": lambda: {"train_dataset": long_prompts(600), "max_steps": 1},
        "some": lambda: {"train_dataset": long_prompts(300, share=4), "max_steps": 2},
    },
    "mask.eos": {
        "ids != pad": lambda: {"processing_class": pad_is_eos(), "rollout_func": Rollout(masked_by_pad)},
        "stripped": lambda: {"rollout_func": Rollout(stripped_eos), "max_completion_length": 16},
    },
    "mask.padding": {"filled with EOS": lambda: {"rollout_func": Rollout(filled_with_eos)}},
    "ratio.context": {
        "a shortened prompt": lambda: {"rollout_func": Rollout(shortened_prompts)},
        "thoughts removed": lambda: {"rollout_func": Rollout(forgets_turn_one)},
    },
}
