"""The two tasks behind one interface: what a trainer needs, and the score on held-out prompts."""

from pathlib import Path
from typing import Any, ClassVar

from transformers import AutoTokenizer

from trl_grpo_guard.demo import addition, desk
from trl_grpo_guard.demo.desk import settings
from trl_grpo_guard.demo.desk.evaluation import evaluate
from trl_grpo_guard.demo.desk.language import CachingTokenizer
from trl_grpo_guard.demo.desk.tickets import MISSING_TOOL_KIND


def _built(module: Any, folder: Path) -> str:
    # The tokenizer is saved last.
    return str(folder) if (folder / "tokenizer.json").exists() else module.build_model(str(folder))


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
        return {"pass_at_1": addition.chances_of_success(model, self.tokenizer, self._test).mean().item()}


class DeskTask:
    rollout_settings = settings.ROLLOUTS
    task_column, hint_column = settings.ROUTING["task_column"], settings.ROUTING["hint_column"]
    stage_func = staticmethod(desk.ticket_stages)

    def __init__(self, models: Path, environment: type[desk.Desk] = desk.Desk) -> None:
        self.folder = _built(desk, models / "desk")
        self.tokenizer = CachingTokenizer.from_pretrained(self.folder)
        self.trainer_arguments = {"environment_factory": environment}
        dataset = desk.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"].to_list()

    def score(self, model: Any, final: bool) -> dict[str, float]:
        tickets = self._test if final else self._test[: len(self._test) // 2]
        score = evaluate(model, self.tokenizer, tickets, self.trainer_arguments["environment_factory"])
        return {
            "pass_at_1": score.pass_at_1,
            "hand_offs": score.hand_offs,
            "missing_tool_kind": score.by_kind[MISSING_TOOL_KIND],
        }


Task = AdditionTask | DeskTask
