"""The objective's options, over three seeds: `python -m benchmarks.objective [kl stale levels steps]`."""

import sys
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .common import MODELS, Table, build, logged, spread, train_quietly
from .routing.tasks import AdditionTask, DeskTask

SEEDS = (1, 2, 3)
KL_TARGET = 0.02
LAG = 16


def runs(task: Any, options: Callable[[], dict[str, Any]]) -> Iterator[tuple[Any, float]]:
    for seed in SEEDS:
        arguments = {"model": task.folder, "processing_class": task.tokenizer, "train_dataset": task.train}
        trainer = train_quietly(
            build(seed=seed, **arguments | task.rollout_settings | task.trainer_arguments | options())
        )
        yield trainer, task.score(trainer.model.eval(), final=True)["pass_at_1"]


def compare(title: str, task: Any, arms: dict[str, Callable[[], dict[str, Any]]], columns: dict[str, str]) -> None:
    """Each metric is its mean over the last quarter of a run."""
    table = Table(f"objective-{title}", "Arm", f"Held-out pass@1 (from {start_of(task):.3f})", *columns)
    for name, options in arms.items():
        results = list(runs(task, options))
        by_seed = [[score for _, score in results]]
        for key in columns.values():
            series = [logged(trainer, key) for trainer, _ in results]
            by_seed.append([fmean(values[-len(values) // 4 :]) for values in series if values])
        table.add(name, *(spread(values) if values else "" for values in by_seed), by_seed=by_seed)


def start_of(task: Any) -> float:
    return task.score(AutoModelForCausalLM.from_pretrained(task.folder), final=True)["pass_at_1"]


def kl() -> None:
    shared = {"max_steps": 160, "learning_rate": 3e-4, "kl_target": KL_TARGET}
    arms = {
        "no penalty": {"beta": 1e-12},  # Above 0 only so that the KL is measured.
        "fixed β = 0.05": {"beta": 0.05},
        "adaptive β": {"adaptive_beta": True, "beta_max": 10.0},
        "adaptive β, in the reward": {"adaptive_beta": True, "beta_max": 10.0, "kl_mode": "reward"},
    }
    arms["adaptive β, with no target"] = {"adaptive_beta": True, "kl_target": None}
    columns = {f"KL (target {KL_TARGET})": "guard/kl/value", "β": "guard/kl/beta"}
    compare("kl", AdditionTask(MODELS), {name: (shared | arm).copy for name, arm in arms.items()}, columns)


class LaggingSampler:
    """Samples from a copy of the policy that is brought up to date every `lag` updates."""

    def __init__(self, folder: str, lag: int) -> None:
        self._model, self._lag = AutoModelForCausalLM.from_pretrained(folder), lag

    def __call__(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        if trainer.state.global_step % self._lag == 0:
            self._model.load_state_dict(trainer.model.state_dict())
        batch, end = trainer.processing_class(prompts, return_tensors="pt"), trainer.processing_class.eos_token_id
        settings = {"max_new_tokens": trainer.max_completion_length, "output_scores": True, "top_k": 0}
        output = self._model.generate(**batch, do_sample=True, return_dict_in_generate=True, **settings)
        tokens = output.sequences[:, batch["input_ids"].size(1) :]
        logps = torch.stack(output.scores, dim=1).log_softmax(dim=2).gather(2, tokens[..., None])[..., 0]
        lengths = [row.index(end) + 1 if end in row else len(row) for row in tokens.tolist()]
        ids, logprobs = ([row[:n] for row, n in zip(rows.tolist(), lengths, strict=True)] for rows in (tokens, logps))
        return {"prompt_ids": batch["input_ids"].tolist(), "completion_ids": ids, "logprobs": logprobs}


def stale() -> None:
    task = AdditionTask(MODELS)

    def arm(lag: int, correction: str | None = None) -> Callable[[], dict[str, Any]]:
        shared = {"max_steps": 160, "learning_rate": 3e-4, "sampler_correction": correction}
        return lambda: shared | {"rollout_func": LaggingSampler(task.folder, lag)}

    arms = {"fresh sampler": arm(1), f"synced every {LAG} updates": arm(LAG)}
    arms |= {f"the same, {mode}": arm(LAG, mode) for mode in ("token_truncate", "sequence_mask")}
    compare(
        "stale", task, arms, {"Sampler gap": "guard/ratio/sampler_gap", "ESS of the weights": "guard/correction/ess"}
    )


def levels() -> None:
    """On the desk, as a single-turn task could not tell a turn from the sequence."""
    shared = {"max_steps": 120, "learning_rate": 3e-4, "num_iterations": 4, "loss_type": "grpo"}
    arms = {
        "token, ε = 0.2": {},
        "turn, ε = 0.05": {"importance_sampling_level": "turn", "epsilon": 0.05},
        "sequence, ε = 0.03": {"importance_sampling_level": "sequence", "epsilon": 0.03},
        "sequence, ε = 3e-4 / 4e-4": {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    }
    columns = {"Clipped share": "clip_ratio/region_mean"}
    columns |= {f"Spread by {level}": f"guard/policy/{level}/spread" for level in ("token", "turn", "sequence")}
    compare("levels", DeskTask(MODELS), {name: (shared | arm).copy for name, arm in arms.items()}, columns)


def right_digits(completion_ids: list[list[int]], solution: list[str], tokenizer: Any, **_: Any) -> list[Any]:
    """Each digit is a step, worth 1 when it is the right one."""
    words = map(tokenizer.convert_ids_to_tokens, completion_ids)
    return [
        [(place, float(word == digit)) for place, (word, digit) in enumerate(zip(row, digits, strict=False))]
        for row, digits in zip(words, solution, strict=True)
    ]


def steps() -> None:
    shared = {"max_steps": 160, "learning_rate": 3e-4}
    arms = {"outcome rewards": shared, "outcome and step rewards": shared | {"step_reward_funcs": right_digits}}
    compare("steps", AdditionTask(MODELS), {name: arm.copy for name, arm in arms.items()}, {})


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (kl, stale, levels, steps)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
