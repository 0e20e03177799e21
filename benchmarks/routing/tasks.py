"""The tasks behind one interface: what a trainer needs, and the score on held-out prompts."""

from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from transformers import AutoTokenizer

from trl_grpo_guard.demo import addition, desk, long_desk
from trl_grpo_guard.demo.tiny import token_losses

from . import locks, tool_desk
from .agent import AgentTask
from .tool_desk import MISSING_TOOL_KIND, CachingTokenizer, evaluate


def _built(module: Any, folder: Path, *how: Any) -> str:
    # The tokenizer is saved last.
    return str(folder) if (folder / "tokenizer.json").exists() else module.build_model(str(folder), *how)


@torch.no_grad()
def chances_of_sums(model: Any, tokenizer: Any, rows: list[dict[str, str]]) -> torch.Tensor:
    """The probability of sampling each row's solution at temperature 1: pass@1 with no sampling noise."""
    return token_losses(model, addition.as_examples(tokenizer, rows)).sum(1).neg().exp()


class AdditionTask:
    rollout_settings: ClassVar = {"max_completion_length": addition.MAX_COMPLETION_LENGTH}
    trainer_arguments: ClassVar = {"reward_funcs": addition.correct_sum}
    task_column = hint_column = stage_func = None

    def __init__(self, models: Path) -> None:
        self.folder = _built(addition, models / "addition")
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        dataset = addition.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"].to_list()

    def score(self, model: Any, final: bool) -> dict[str, float]:
        return {"pass_at_1": chances_of_sums(model, self.tokenizer, self._test).mean().item()}


class DeskTask:
    rollout_settings = tool_desk.ROLLOUTS
    task_column, hint_column = tool_desk.ROUTING["task_column"], tool_desk.ROUTING["hint_column"]
    stage_func = staticmethod(desk.ticket_stages)

    def __init__(self, models: Path, environment: type[desk.Desk] = desk.Desk) -> None:
        self.folder = _built(desk, models / "desk")
        self.tokenizer = CachingTokenizer.from_pretrained(self.folder)
        self.trainer_arguments = {"environment_factory": environment}
        dataset = desk.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"].to_list()

    def score(self, model: Any, final: bool) -> dict[str, float]:
        some = self._test if final else self._test[: len(self._test) // 5]
        score = evaluate(model, self.tokenizer, some, self.trainer_arguments["environment_factory"])
        return {
            "pass_at_1": score.pass_at_1,
            "hand_offs": score.hand_offs,
            "missing_tool_kind": score.by_kind[MISSING_TOOL_KIND],
        }


class LongDeskTask:
    rollout_settings: ClassVar = {"max_completion_length": long_desk.MAX_COMPLETION_LENGTH}
    trainer_arguments: ClassVar = {"reward_funcs": long_desk.settled}
    task_column, hint_column = "kind", None
    stage_func: Any = staticmethod(long_desk.ticket_stages)

    def __init__(self, models: Path) -> None:
        self.folder = self._warm_start(models)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        dataset = long_desk.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"].to_list()

    def score(self, model: Any, final: bool) -> dict[str, float]:
        score = long_desk.evaluate(model, self.tokenizer, self._test if final else self._test[: len(self._test) // 4])
        return {"pass_at_1": score.pass_at_1, "hand_offs": score.hand_offs, **score.by_kind}

    def _warm_start(self, models: Path) -> str:
        return _built(long_desk, models / "long-desk")


class ForgettingTask(LongDeskTask):
    """A clerk who has mastered three kinds of ticket learns the other two, with no stages."""

    OLD_KINDS = ("cancel", "damaged", "exchange")
    stage_func = None

    def score(self, model: Any, final: bool) -> dict[str, float]:
        score = super().score(model, final)
        return score | {"old_kinds": fmean(score[kind] for kind in self.OLD_KINDS)}

    def _warm_start(self, models: Path) -> str:
        skill = {kind: 0.999 if kind in self.OLD_KINDS else 0.65 for kind in long_desk.REQUESTS}
        return _built(long_desk, models / "forgetting", skill)


class LocksTask:
    name, locks = "locks", locks.USUAL
    rollout_settings: ClassVar = {"max_completion_length": locks.max_completion_length}
    task_column, hint_column = "kind", None
    stage_func = staticmethod(long_desk.ticket_stages)

    def __init__(self, models: Path) -> None:
        self.folder = _built(self.locks, models / self.name)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.trainer_arguments = {"reward_funcs": self.locks.opened}
        dataset = self.locks.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"].to_list()

    def score(self, model: Any, final: bool) -> dict[str, float]:
        return self.locks.evaluate(model, self.tokenizer, self._test if final else self._test[: len(self._test) // 4])


class HardLocksTask(LocksTask):
    name, locks = "hard-locks", locks.HARD


def _chain_sums(models: Path) -> Any:
    from .real_model import ChainSumTask  # It alone needs reasoning-gym.

    return ChainSumTask(models)


Task = AdditionTask | DeskTask | LongDeskTask | LocksTask
TASKS = {"addition": AdditionTask, "desk": DeskTask, "long-desk": LongDeskTask, "forgetting": ForgettingTask}
TASKS |= {"locks": LocksTask, "hard-locks": HardLocksTask, "chain-sum": _chain_sums, "agent": AgentTask}
