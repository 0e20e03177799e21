"""A task whose true score is known exactly: the chance that the first letter is from a to e."""

import torch

from .tiny import WORDS, make_tokenizer, prompts

EARLY = [WORDS.index(letter) for letter in "abcde"]
TASK = {"max_completion_length": 3, "per_device_train_batch_size": 64, "num_generations": 8, "max_steps": 22}
SLOW = TASK | {"learning_rate": 3e-6}


def starts_early(completion_ids, **_):
    return [float(ids[0] in EARLY) for ids in completion_ids]


@torch.no_grad()
def score(model, every=1):
    asked = make_tokenizer()(list(prompts()["prompt"]), return_tensors="pt", padding=True)
    return model(**asked).logits[::every, -1].double().softmax(-1)[:, EARLY].sum(1).mean().item()
