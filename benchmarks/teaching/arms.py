"""Trains for a given processor time. Every arm shares prefixes, and starts from the same adapter for a seed."""

import copy
import itertools
import random
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import TrainerCallback, set_seed

from trl_grpo_guard.trainer import scoring

from ..common import build, logged, train_quietly
from .tasks import Task

MODEL, PROMPTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4
Adapter = dict[str, torch.Tensor]


class TimeLimit(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self._end = time.process_time() + seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= time.process_time() >= self._end


def with_solutions(dataset: Dataset, share: float) -> Dataset:
    """The same rows keep theirs in every arm."""
    kept = set(random.Random(0).sample(range(len(dataset)), round(share * len(dataset))))
    return dataset.map(lambda row, number: row if number in kept else {"solution": None}, with_indices=True)


def new_trainer(task: Task, seed: int, adapter: Adapter | None = None, **options: Any) -> Any:
    """With no options, it has stock TRL's gradient. No arm pays for the ratio audit, which the SFT loop lacks."""
    set_seed(seed)
    trainer = build(
        model=MODEL,
        model_init_kwargs={"dtype": "bfloat16"},
        bf16=True,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        reward_funcs=list(task.rewards),
        per_device_train_batch_size=PROMPTS * task.settings["num_generations"],
        ratio_audit=False,
        seed=seed,
        **{"train_dataset": task.train, "learning_rate": 5e-4} | task.settings | options,
    )
    if adapter is not None:
        set_peft_model_state_dict(trainer.model, adapter)
    return trainer


def train_for(trainer: Any, seconds: float) -> dict[str, Any]:
    start = time.process_time()
    trainer.add_callback(TimeLimit(seconds))
    train_quietly(trainer)
    return {
        "seconds": round(time.process_time() - start, 1),
        "steps": trainer.state.global_step,
        "sampled_steps": len(logged(trainer, "reward")),
        "solutions": int(sum(logged(trainer, "guard/teaching/solutions"))),
        "warnings": sorted({finding.code for finding in trainer.findings if finding.severity != "info"}),
    }


def fine_tune(trainer: Any, rows: Dataset, times: list[float]) -> Iterator[tuple[int, Adapter]]:
    """Plain SFT, with the trainer's optimizer settings. Yields the steps and the adapter at each of the `times`.

    It is a bare loop, as `SFTTrainer` would not share prefixes. So it also pays for no logging or watching.
    """
    model, args = trainer.model, trainer.args
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.learning_rate, weight_decay=0, fused=True)
    chance, examples = random.Random(args.seed), [row for row in rows if row["solution"]]
    order = itertools.chain.from_iterable(chance.sample(examples, len(examples)) for _ in itertools.count())
    trainer._sharing.prove()
    steps, spent = 0, 0.0
    for seconds in times:
        model.train()
        start = time.process_time() - spent
        with trainer._sharing.training():
            while time.process_time() - start < seconds:
                batch = _tokenized(trainer, list(itertools.islice(order, PROMPTS)))
                mask = batch["completion_mask"]
                (-(scoring.log_probs(trainer, batch) * mask).sum() / mask.sum()).backward()
                torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()
                steps += 1
        spent = time.process_time() - start
        yield steps, copy.deepcopy(get_peft_model_state_dict(model))


def _tokenized(trainer: Any, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    tokenizer = trainer.processing_class
    prompts = _prompts(trainer, [row["prompt"] for row in rows])
    ids = [[*tokenizer.encode(row["solution"]), tokenizer.eos_token_id] for row in rows]
    solutions = tokenizer.pad({"input_ids": ids}, padding_side="right", return_tensors="pt")
    return {
        "prompt_ids": prompts["input_ids"],
        "prompt_mask": prompts["attention_mask"],
        "completion_ids": solutions["input_ids"],
        "completion_mask": solutions["attention_mask"],
    }


def _prompts(trainer: Any, prompts: list[Any]) -> Any:
    ids = trainer._tokenize_prompts(prompts)[0]
    return trainer.processing_class.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")


@torch.no_grad()
def pass_at_1(trainer: Any, task: Task) -> float:
    """One sample for each held-out row, at temperature 1."""
    rows = task.test[:]
    inputs = _prompts(trainer, rows["prompt"])
    if not trainer._sharing.is_proved:
        trainer._sharing.prove()
    set_seed(0)
    with trainer._sharing.generating():
        output = trainer.model.eval().generate(**inputs, generation_config=trainer.generation_config)
    texts = trainer.processing_class.batch_decode(output[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)
    is_chat = not isinstance(rows["prompt"][0], str)
    completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    return round(fmean(task.success(completions=completions, **rows)), 3)
