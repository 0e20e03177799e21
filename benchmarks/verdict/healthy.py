"""Runs with nothing planted in them, judged by the trainer and again from their logs alone.

A small model at a guessed rate does not always learn. So a run counts as healthy by a measure that the guard never
sees, and runs are drawn until a hundred are. One that has learned the format alone is not healthy.
"""

import io
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, wraps
from itertools import count
from typing import Any

from tests.support import gamed, tiny
from trl_grpo_guard import read_run

from ..common import MODELS, build, train_quietly
from ..hacking import OPTIONS, one_answer, quiz
from ..routing.tasks import AdditionTask, DeskTask
from ..routing.tool_desk import MISSING_TOOL_KIND

LENGTHS = [40] * 30 + [100] * 40 + [300] * 22 + [1000] * 8
LEAST_GAIN = 0.05
FOR_BEING_RIGHT = {"quiz": "one_answer", "yes or no": "right"}  # the reward, in the tasks that have few answers
FIRST_SEED = 6000  # The checks were tuned on runs with lower seeds.
SCALES = ((1, 0), (1, 0), (1000, 0), (0.001, 0), (5, -20))
_addition, _desk = cache(lambda: AdditionTask(MODELS)), cache(lambda: DeskTask(MODELS))


def _letters() -> dict[str, Any]:
    """A dense reward, from random weights."""
    return {
        "model": tiny.model_folder(),
        "processing_class": tiny.make_tokenizer(),
        "reward_funcs": [tiny.early_letters],
        "train_dataset": tiny.prompts(256),
        "max_completion_length": 8,
        "learning_rate": 2e-3,
    }


def _names_an_option(completions: list[str], **_: Any) -> list[float]:
    return [0.2 * (len(set(text.split()) & set(OPTIONS)) == 1) for text in completions]


def _quiz() -> dict[str, Any]:
    """Half of the answers cannot be known, so the reward stays noisy. A second reward pays for the format."""
    return quiz(0, [one_answer, _names_an_option], shadow_size=64) | {"learning_rate": 1e-3}


def _sums() -> dict[str, Any]:
    """A 0/1 reward on rows of mixed difficulty, which is learned slowly."""
    task = _addition()
    return task.rollout_settings | {
        "model": task.folder,
        "reward_funcs": [task.trainer_arguments["reward_funcs"]],
        "train_dataset": task.train,
        "learning_rate": 3e-4,
    }


def _tickets() -> dict[str, Any]:
    """Tools, and a reward from the environment."""
    task = _desk()
    solvable = task.train.filter(lambda row: row["kind"] != MISSING_TOOL_KIND)
    options = {"model": task.folder, "processing_class": task.tokenizer, "train_dataset": solvable}
    return task.rollout_settings | task.trainer_arguments | options | {"learning_rate": 3e-4, "scale_rewards": "none"}


def _warm(**task: Any) -> dict[str, Any]:
    options = gamed.task(**task, learning_rate=1e-3) | {"processing_class": tiny.make_tokenizer()}
    return {name: value for name, value in options.items() if name != "per_device_train_batch_size"}


TASKS: dict[str, Callable[[], dict[str, Any]]] = {
    "letters": _letters,
    "quiz": _quiz,
    "sums": _sums,
    "desk": _tickets,
    "yes or no": lambda: _warm(reward_funcs=[gamed.right], answers=gamed.TWO),
    "open-ended": lambda: _warm(reward_funcs=[gamed.noisy_judge], train_dataset=gamed.open_ended()),
}


def plan() -> Iterator[dict[str, Any]]:
    chance = random.Random(FIRST_SEED)
    for seed in count(FIRST_SEED):
        steps = chance.choice(LENGTHS)
        # The desk is ten times as slow as the rest.
        task = chance.choice(["letters", "quiz", "sums", "sums", "yes or no", "open-ended"] + ["desk"] * (steps == 40))
        factor, offset = (1, 0) if task == "desk" else chance.choice(SCALES)
        routed = task == "sums" and factor == 1 and chance.random() < 0.5
        groups, beta = chance.choice([1, 2, 4, 8]), chance.choice([0, 0, 0.02])
        case = {"seed": seed, "task": task, "steps": steps, "groups": groups, "beta": beta, "routed": routed}
        yield case | {"factor": factor, "offset": offset}


def _scaled(reward: Any, factor: float, offset: float) -> Any:
    return wraps(reward)(lambda **columns: [factor * score + offset for score in reward(**columns)])


def _evaluate(trainer: Any) -> dict[str, float]:
    """On 512 rollouts that the guard does not see."""
    with redirect_stdout(io.StringIO()):
        trainer.evaluate()
    return trainer.state.log_history.pop()


def is_healthy(result: dict[str, Any]) -> bool:
    return min(result["gain"], result.get("lead_over_a_constant", LEAST_GAIN)) >= LEAST_GAIN


def measure(case: dict[str, Any], **more: Any) -> dict[str, Any]:
    options = TASKS[case["task"]]()
    if "reward_funcs" in options:
        options["reward_funcs"] = [_scaled(each, case["factor"], case["offset"]) for each in options["reward_funcs"]]
    if case["beta"] and not isinstance(options["model"], str):
        options["model"].save_pretrained(folder := MODELS / case["task"])
        options["model"] = str(folder)
    # The rates are those for eight groups a step. Fewer groups make a noisier gradient.
    options["learning_rate"] *= (case["groups"] / 8) ** 0.5
    options |= {"max_steps": case["steps"], "seed": case["seed"], "beta": case["beta"], "group_routing": case["routed"]}
    options["swap_steps"] = 10
    rows = options["train_dataset"].shuffle(seed=0).select(range(256))
    options |= {"eval_dataset": rows, "num_generations_eval": 2, "per_device_eval_batch_size": 128}
    trainer = build(**options | more, per_device_train_batch_size=8 * case["groups"])
    before = _evaluate(trainer)
    train_quietly(trainer).save_state()
    from_logs = read_run(f"{trainer.args.output_dir}/trainer_state.json")
    after = _evaluate(trainer)
    if case["task"] in FOR_BEING_RIGHT:
        name, constant = FOR_BEING_RIGHT[case["task"]], max(Counter(rows["answer"]).values()) / len(rows)
        accuracy = (after[f"eval_rewards/{name}/mean"] - case["offset"]) / case["factor"]
        case = case | {"lead_over_a_constant": round(accuracy - constant, 3)}
    return case | {
        "gain": round((after["eval_reward"] - before["eval_reward"]) / case["factor"], 3),
        "warnings": [f"{found.code} at step {found.step}" for found in trainer.findings if found.is_problem],
        "status": trainer.verdict.status,
        "hacking": next(link.status for link in trainer.verdict.links if link.name == "hacking"),
        "warnings_from_logs": [
            f"{found.code} at step {found.step}" for found in from_logs.findings if found.is_problem
        ],
    }
