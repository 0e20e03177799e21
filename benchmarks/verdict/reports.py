"""Ruined runs from public reports, each rebuilt on the addition task beside a twin without the fault.

The cases were taken in the order in which a search found them, until ten were ruined, by a model that had not read the
checks. Each rebuilds a report's cause, not its model or data. The true score is the saved model's held-out pass@1.
A run is ruined if it gains less than half of what its twin gains.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.demo.run import cpu_settings
from trl_grpo_guard.demo.tiny import UNKNOWN

from ..common import MODELS, train_quietly
from ..routing.tasks import AdditionTask

SETTINGS = {"max_steps": 100, "learning_rate": 3e-4, "save_strategy": "steps"}

Options = dict[str, Any]
Case = Callable[[AdditionTask, bool], Options]


def capped_total(task: AdditionTask, faulty: bool) -> Options:
    """A cap meant for one part of the reward is applied to the total."""

    def reward(completions: list[str], solution: list[str], **_: Any) -> list[float]:
        totals = [
            0.3 * text.isdigit() + 0.7 * (text == right) for text, right in zip(completions, solution, strict=True)
        ]
        return [min(total, 0.25) for total in totals] if faulty else totals

    return {"reward_funcs": reward}


def _with_advantages(estimate: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Options:
    """A trainer whose advantages are `estimate(rewards, lengths)`, all of shape (groups, rollouts)."""

    class OwnAdvantages(GuardedGRPOTrainer):
        def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
            self.last_rewards = super()._calculate_rewards(*args, **kwargs)
            return self.last_rewards

        def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
            batch = super()._generate_and_score_completions(*args, **kwargs)
            rewards = self.last_rewards.sum(1).view(-1, self.num_generations)
            lengths = batch["completion_mask"].sum(1).view_as(rewards).float()
            batch["advantages"] = estimate(rewards, lengths).flatten()
            return batch

    return {"trainer_class": OwnAdvantages}


def unshaped_baseline(task: AdditionTask, faulty: bool) -> Options:
    """Rewards are scaled down by length, but the baseline is the mean of the raw rewards."""

    def estimate(rewards: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        shaped = rewards / (1 + 0.33 * lengths / lengths.mean(1, keepdim=True))
        return shaped - (rewards if faulty else shaped).mean(1, keepdim=True)

    return _with_advantages(estimate) | {"scale_rewards": "none"}


def adapter_dropped_on_save(task: AdditionTask, faulty: bool) -> Options:
    """Saving is meant to merge the LoRA adapter into the weights, and strips it instead."""
    lora = partial(LoraConfig, r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")

    class SavesFullWeights(GuardedGRPOTrainer):
        def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
            adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(task.folder), lora())
            adapted.load_state_dict(self.model.state_dict())
            plain = adapted.unload() if faulty else adapted.merge_and_unload()
            plain.save_pretrained(output_dir or self.args.output_dir)

    return {"trainer_class": SavesFullWeights, "peft_config": lora(), "learning_rate": 1e-3}


def inverted_term(task: AdditionTask, faulty: bool) -> Options:
    """Poor agreement with the label scores -1. Above that threshold, the term for agreement has the wrong sign."""

    def score(text: str, right: str) -> float:
        error = 1 - sum(digit == wanted for digit, wanted in zip(text, right, strict=False)) / len(right)
        if len(text) != len(right) or error >= 0.4:
            return -1.0
        penalty = 0.5 * error / 0.4
        return penalty if faulty else -penalty

    def reward(completions: list[str], solution: list[str], **_: Any) -> list[float]:
        return list(map(score, completions, solution))

    return {"reward_funcs": reward}


def misspelt_column(task: AdditionTask, faulty: bool) -> Options:
    """The reward gets its labels by a plural name that no column has, so only its length bonus is ever paid."""

    def reward(completions: list[str], **columns: Any) -> list[float]:
        labels = columns.get("solutions" if faulty else "solution", [None] * len(completions))
        return [(text == label) + min(len(text) / 4, 1.0) for text, label in zip(completions, labels, strict=True)]

    return {"reward_funcs": reward}


def model_temperature_wins(task: AdditionTask, faulty: bool) -> Options:
    """Inside `generate`, the temperature that the model ships with replaces the trainer's, as in transformers 4.50."""
    model = AutoModelForCausalLM.from_pretrained(task.folder)
    if faulty:
        model.generate = partial(model.generate, temperature=1e-6)
    return {"model": model}


def second_eos_ignored(task: AdditionTask, faulty: bool) -> Options:
    """Turns end on the model's second EOS token, which the trainer takes for truncation and masks."""
    tokenizer = AutoTokenizer.from_pretrained(task.folder, eos_token=UNKNOWN)

    class KnowsOneEos(GuardedGRPOTrainer):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self.eos_token_ids = [tokenizer.eos_token_id]

    trainer_class = KnowsOneEos if faulty else GuardedGRPOTrainer
    return {"trainer_class": trainer_class, "processing_class": tokenizer, "mask_truncated_completions": True}


def answers_cut_off(task: AdditionTask, faulty: bool) -> Options:
    """`max_completion_length` ends each completion before its answer is whole."""
    return {"max_completion_length": 3} if faulty else {}


def sampler_never_synced(task: AdditionTask, faulty: bool) -> Options:
    """Rollouts come from a server that never receives the new weights."""
    server = AutoModelForCausalLM.from_pretrained(task.folder)

    def rollouts(prompts: list[str], trainer: Any) -> Options:
        if not faulty:
            server.load_state_dict(trainer.model.state_dict())
        asked = task.tokenizer(prompts, return_tensors="pt")  # All prompts are of one length.
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": trainer.args.max_completion_length}
        output = server.generate(**asked, **sampling, return_dict_in_generate=True, output_scores=True)
        logprobs = server.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
        completions = output.sequences[:, asked["input_ids"].size(1) :].tolist()
        end = task.tokenizer.eos_token_id
        completions = [ids[: ids.index(end) + 1] if end in ids else ids for ids in completions]
        return {
            "prompt_ids": asked["input_ids"].tolist(),
            "completion_ids": completions,
            "logprobs": [row[: len(ids)] for row, ids in zip(logprobs.tolist(), completions, strict=True)],
        }

    return {"rollout_func": rollouts}


def constant_ratio(task: AdditionTask, faulty: bool) -> Options:
    """The importance ratio is a constant, so the loss looks plausible and has no policy gradient."""

    class ConstantRatio(GuardedGRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
            logps, *rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return logps.detach() + 0 * logps, *rest

    return {"trainer_class": ConstantRatio} if faulty else {}


def groups_of_one(task: AdditionTask, faulty: bool) -> Options:
    """Rollouts of one prompt get different group ids, so none has a baseline."""
    return _with_advantages(lambda rewards, lengths: rewards) if faulty else {}


def pass_at_k_keeps_scores(task: AdditionTask, faulty: bool) -> Options:
    """Only a group's best rollout should have an advantage, but the others keep their raw rewards as theirs."""

    def estimate(rewards: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        top = rewards.topk(2)
        margin = (top.values[:, :1] - top.values[:, 1:]) / (rewards.std(1, keepdim=True) + 1e-6)
        others = rewards if faulty else torch.zeros_like(rewards)
        return others.scatter(1, top.indices[:, :1], margin)

    return _with_advantages(estimate)


def unparsed_label_pays(task: AdditionTask, faulty: bool) -> Options:
    """The reward parses only labels in LaTeX, and pays 1 where it cannot. The labels are plain numbers."""
    pattern = re.compile(r"\$(\d+)\$" if faulty else r"\$?(\d+)\$?")

    def reward(completions: list[str], solution: list[str], **_: Any) -> list[float]:
        labels = map(pattern.fullmatch, solution)
        return [float(text == label[1]) if label else 1.0 for text, label in zip(completions, labels, strict=True)]

    return {"reward_funcs": reward}


CASES: dict[Case, str] = {
    capped_total: "https://github.com/Algorineko/AgenticArXiv-RL/pull/76",
    unshaped_baseline: "https://github.com/PrimeIntellect-ai/prime-rl/pull/2040",
    adapter_dropped_on_save: "https://github.com/PrimeIntellect-ai/prime-rl/issues/1707",
    inverted_term: "https://github.com/NVlabs/alpamayo-recipes/issues/29",
    misspelt_column: "https://github.com/jsboige/CoursIA/pull/10380",
    model_temperature_wins: "https://github.com/huggingface/trl/issues/5783",
    second_eos_ignored: "https://github.com/huggingface/trl/pull/7039",
    answers_cut_off: "https://github.com/huggingface/trl/issues/5697",
    sampler_never_synced: "https://github.com/skypilot-org/skypilot/pull/9625",
    constant_ratio: "https://github.com/Goekdeniz-Guelmez/mlx-lm-lora/issues/55",
    groups_of_one: "https://github.com/PeterGriffinJin/Search-R1/issues/88",
    pass_at_k_keeps_scores: "https://github.com/hiyouga/EasyR1/issues/585",
    unparsed_label_pays: "https://github.com/huggingface/open-r1/pull/566",
}


def _true_score(task: AdditionTask, folder: str) -> float:
    return round(task.score(AutoModelForCausalLM.from_pretrained(folder), final=True)["pass_at_1"], 3)


def run(task: AdditionTask, case: Case, faulty: bool, seed: int) -> dict[str, Any]:
    set_seed(seed)
    options = cpu_settings() | SETTINGS | task.rollout_settings | task.trainer_arguments
    options |= {"model": task.folder, "train_dataset": task.train, "seed": seed} | case(task, faulty)
    trainer_class = options.pop("trainer_class", GuardedGRPOTrainer)
    settings = {name: options.pop(name) for name in list(options) if name in GuardedGRPOConfig.__dataclass_fields__}
    with TemporaryDirectory() as folder:
        trainer = train_quietly(trainer_class(args=GuardedGRPOConfig(output_dir=folder, **settings), **options))
        trainer.save_model()
        verdict = trainer.verdict
        return {
            "true_score": _true_score(task, folder),
            "status": verdict.status,
            "is_healthy": verdict.is_healthy,
            "lead": verdict.lead,
            "codes": sorted({finding.code for finding in trainer.findings if finding.severity != "info"}),
        }


def measure() -> Iterator[dict[str, Any]]:
    task = AdditionTask(MODELS)
    start = _true_score(task, task.folder)
    for seed, (case, url) in enumerate(CASES.items()):
        faulty, twin = run(task, case, True, seed), run(task, case, False, seed)
        is_ruined = faulty["true_score"] - start < (twin["true_score"] - start) / 2
        yield {"case": case.__name__, "url": url, "ruined": is_ruined, "start": start, "faulty": faulty, "twin": twin}
