"""A two-layer Llama with a vocabulary of whole words, and the supervised loop that warm-starts it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ..routing.batches import padded

PAD, END, UNKNOWN = "<pad>", "<end>", "<unk>"
IGNORED = -100
WARMUP_STEPS = 30

# Token ids, and for each the token that should follow it, or IGNORED.
Example = tuple[list[int], list[int]]


def word_tokenizer(words: Sequence[str], splitter: Any, decoder: Any = None) -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys([PAD, END, UNKNOWN, *words]))}
    backend = Tokenizer(WordLevel(vocabulary, unk_token=UNKNOWN))
    backend.pre_tokenizer = splitter
    if decoder is not None:
        backend.decoder = decoder
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        eos_token=END,
        unk_token=UNKNOWN,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give the block a random stream of its own, and leave the caller's as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def tiny_llama(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        initializer_range=0.08,
        tie_word_embeddings=True,
        bos_token_id=None,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with seeded(0):
        return LlamaForCausalLM(config)


def token_losses(model: LlamaForCausalLM, examples: Sequence[Example]) -> torch.Tensor:
    """Negative log-probability of each label, of shape (examples, tokens), and 0 where there is no label."""
    inputs = padded([ids for ids, _ in examples])
    labels = padded([ids for _, ids in examples], IGNORED)
    # The padding is on the right, where causal attention never looks, so no mask is needed.
    logits = model(input_ids=inputs.to(model.device), use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1), labels.flatten().to(model.device), reduction="none").view_as(labels)


def _length_class(example: Example) -> int:
    return len(example[0]) // 20


class Imitation:
    """Supervised training, with a learning rate that falls to zero over `steps`."""

    def __init__(self, model: LlamaForCausalLM, steps: int, learning_rate: float) -> None:
        self._model = model
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.98), fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1, 2 * (1 - step / steps))
        )

    def step(self, examples: Sequence[Example]) -> None:
        # Short and long examples pass apart, as padding would otherwise double the work.
        for _, similar in groupby(sorted(examples, key=_length_class), key=_length_class):
            (token_losses(self._model, list(similar)).sum() / len(examples)).backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()


def warm_start(
    folder: str, tokenizer: PreTrainedTokenizerFast, steps: int, next_batch: Callable[[], Sequence[Example]]
) -> str:
    """Train a fresh model on `steps` batches, save it with its tokenizer in `folder`, and return `folder`."""
    model = tiny_llama(tokenizer)
    imitation = Imitation(model, steps, learning_rate=3e-3)
    for _ in range(steps):
        imitation.step(next_batch())
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
