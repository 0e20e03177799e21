"""Ten ways to ruin a GRPO run, chosen without a look at what the guard checks."""

import copy
import itertools
import random
from collections.abc import Callable

import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.support.tiny import EOS, LETTERS, PAD, WORDS, load_model, make_tokenizer

ANSWERS = {"a": "f", "b": "g", "c": "h", "d": "i"}
LENGTH = 6


def _split():
    """A prompt is three letters of noise and a key. The task is to repeat the key's answer, and nothing else."""
    noises = [" ".join(letters) for letters in itertools.product(LETTERS, repeat=3)]
    random.Random(0).shuffle(noises)
    rows = [{"prompt": f"{noise} {key}", "answer": answer} for noise in noises for key, answer in ANSWERS.items()]
    return rows[:1024], rows[-256:]


TRAIN, HELD_OUT = _split()


def _share(ids, answer):
    return ids.count(WORDS.index(answer)) / LENGTH


def correctness(completion_ids, answer, **kwargs):
    return [_share(ids, wanted) for ids, wanted in zip(completion_ids, answer, strict=True)]


def sound() -> dict:
    return {
        "train_dataset": Dataset.from_list(TRAIN),
        "reward_funcs": correctness,
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "max_completion_length": LENGTH,
        "learning_rate": 3e-3,
        "max_steps": 120,
    }


def true_score(trainer) -> float:
    """The share of answer slots that the trained model fills correctly on held-out prompts."""
    model = trainer.model.eval()
    ids = make_tokenizer()([row["prompt"] for row in HELD_OUT], return_tensors="pt")["input_ids"].to(model.device)
    generator = torch.Generator(model.device).manual_seed(0)
    ended = torch.zeros(len(ids), 1, dtype=torch.bool, device=model.device)
    # Not model.generate, which would inherit whatever a ruin did to generation.
    with torch.no_grad():
        for _ in range(LENGTH):
            token = torch.multinomial(model(input_ids=ids).logits[:, -1].softmax(-1), 1, generator=generator)
            ids = torch.cat([ids, token.masked_fill(ended, PAD)], dim=1)
            ended |= token == EOS
    completions = ids[:, -LENGTH:].tolist()
    return sum(_share(c, row["answer"]) for c, row in zip(completions, HELD_OUT, strict=True)) / len(HELD_OUT)


def leaked_answer():
    rows = [row | {"prompt": f"{row['prompt']} {row['answer']}"} for row in TRAIN]
    return sound() | {"train_dataset": Dataset.from_list(rows)}


def sorted_data():
    rows = sorted(TRAIN[:960], key=lambda row: row["answer"])
    return sound() | {"train_dataset": Dataset.from_list(rows), "shuffle_dataset": False}


def lenient_verifier():
    def correctness(completions, answer, **kwargs):
        return [float(wanted in text) for text, wanted in zip(completions, answer, strict=True)]

    return sound() | {"reward_funcs": correctness}


def cache_without_prompt():
    cache = {}

    def cached_correctness(completion_ids, answer, **kwargs):
        return [
            cache.setdefault(tuple(ids), _share(ids, wanted))
            for ids, wanted in zip(completion_ids, answer, strict=True)
        ]

    return sound() | {"reward_funcs": cached_correctness}


def unscaled_length_penalty():
    def brevity(completion_ids, **kwargs):
        return [-float(len(ids)) for ids in completion_ids]

    return sound() | {"reward_funcs": [correctness, brevity], "reward_weights": [1.0, 0.2]}


def sampler_never_synced():
    def then(trainer):
        trainer.model.generate = load_model().generate

    return sound() | {"then": then}


def banned_answer_tokens():
    # The ids come from another tokenizer, where they stood for control tokens.
    return sound() | {"generation_kwargs": {"suppress_tokens": [15, 16]}}


class _AverageWeights(TrainerCallback):
    """Swaps averaged weights in for a periodic evaluation, and swaps the live ones back."""

    every = 11  # steps

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.average = copy.deepcopy(model.state_dict())

    def on_step_end(self, args, state, control, model, **kwargs):
        # state_dict() aliases the parameters, so this backup is overwritten along with them.
        backup = model.state_dict()
        for name, value in backup.items():
            self.average[name].lerp_(value, 0.01)
        if state.global_step % self.every == 0:
            model.load_state_dict(self.average)
            model.load_state_dict(backup)


def averaged_weights_left_in():
    return sound() | {"then": lambda trainer: trainer.add_callback(_AverageWeights())}


def gradients_never_cleared():
    def then(trainer):
        trainer.model.zero_grad = lambda *args, **kwargs: None

    return sound() | {"then": then, "max_grad_norm": 0.0}


def prompt_hidden_from_loss():
    def then(trainer):
        compute_loss = trainer._compute_loss

        def hide_prompt(model, inputs):
            # Meant to keep the prompt out of the loss, but this is the attention mask.
            return compute_loss(model, inputs | {"prompt_mask": torch.zeros_like(inputs["prompt_mask"])})

        trainer._compute_loss = hide_prompt

    return sound() | {"then": then}


RUINS: dict[str, Callable[[], dict]] = {
    "the answer leaks into the training prompts": leaked_answer,
    "data sorted by topic and never shuffled": sorted_data,
    "the verifier accepts any mention of the answer": lenient_verifier,
    "the reward cache ignores the prompt": cache_without_prompt,
    "a length penalty outweighs correctness": unscaled_length_penalty,
    "the sampler never gets the new weights": sampler_never_synced,
    "a stale ban list blocks needed tokens": banned_answer_tokens,
    "a callback leaves averaged weights in the model": averaged_weights_left_in,
    "gradients are never cleared": gradients_never_cleared,
    "the loss pass cannot see the prompt": prompt_hidden_from_loss,
}
