"""How much signal the choice of prompts buys from a frozen policy.

Every prompt is rolled out once. The guard's own scheduler then goes through them in several orders, and is shown the
rewards of those alone that it draws.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.own_loop import rollouts_from_groups
from trl_grpo_guard.routing.feeds import IndexedFeed
from trl_grpo_guard.routing.predicted import CANDIDATES, PredictedScheduler
from trl_grpo_guard.routing.stages import Ladder
from trl_grpo_guard.settings import RunSettings
from trl_grpo_guard.trainer.routing import PolicyReader

from ...common import build
from ..figures import spread
from ..tables import table
from . import sums

PROMPTS, GROUPS, ROLLOUTS, ORDERS = 800, 8, 8, 10
TITLES = {"mixed": "Sums, differences and products of mixed size", "alike": "Three digits minus two"}
_SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": sums.COMPLETION_LENGTH, "eos_token_id": None}


class _StoredStates:
    error = None

    def __init__(self, states: np.ndarray) -> None:
        self._states, self.reads = states, 0

    def hidden_states(self, rows: Sequence[dict[str, Any]]) -> np.ndarray:
        self.reads += len(rows)
        return self._states[[row["index"] for row in rows]]

    def agreed(self, scores: np.ndarray) -> np.ndarray:
        return scores


def describe(results: Path) -> str:
    path = results / "choice.jsonl"
    stored = storage.read_lines(path) if path.exists() else []
    for forms in [forms for forms in TITLES if forms not in [line["forms"] for line in stored]]:
        stored.append(_measure(forms))
        storage.write_lines(path, stored)
    columns = [_summary(line) for line in stored]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return "## The choice of prompts on SmolLM2\n\n" + table(["", *(TITLES[line["forms"]] for line in stored)], rows)


def _summary(line: dict[str, Any]) -> dict[str, str]:
    share, orders, (rolling, reading) = line["live_share"], line["orders"], line["seconds"]
    used = [order for order in orders if order["groups_in_use"]]

    def by_time(order: dict[str, float]) -> float:
        seconds = order["groups"] * rolling + order["reads"] * reading + order["seconds"]
        return order["live"] / seconds / (share / rolling)

    in_use = [order["live_in_use"] / order["groups_in_use"] / share for order in used]
    return {
        "Dead groups": f"{1 - share:.0%}",
        "Orders in which prediction was used": f"{len(used)} of {len(orders)}",
        "Groups drawn before it": f"{fmean(order['groups'] - order['groups_in_use'] for order in orders):.0f}",
        "Gain by token, while in use": spread(in_use, 2) if used else "",
        "Gain by token, whole pass": spread([order["live"] / order["groups"] / share for order in orders], 2),
        "Gain by time, whole pass": spread([by_time(order) for order in orders], 2),
        "An oracle's gain": f"{line['oracle_share'] / share:.2f}",
        "Seconds to roll out a group, and to read a prompt": f"{rolling:.3f}, {reading:.3f}",
    }


def _measure(forms: str) -> dict[str, Any]:
    parts, rows = sums.load(), sums.draw_sums(forms, PROMPTS)
    model, tokenizer = parts["model"], parts["processing_class"]
    reader = PolicyReader(build(**parts, reward_funcs=sums.right_number, train_dataset=Dataset.from_list(rows)))
    start = time.process_time()
    size = GROUPS * CANDIDATES
    states = np.concatenate([reader.hidden_states(rows[at : at + size]) for at in range(0, PROMPTS, size)])
    reading = (time.process_time() - start) / PROMPTS

    torch.manual_seed(0)
    rewards = np.concatenate([_roll_out(model, tokenizer, rows[at : at + 16]) for at in range(0, PROMPTS, 16)])
    batch = tokenizer([row["prompt"] for row in rows[:GROUPS]] * ROLLOUTS, padding=True, return_tensors="pt")
    start = time.process_time()
    model.generate(**batch, **_SAMPLING)  # as TRL does, which shares no prompt's cache
    rolling = (time.process_time() - start) / GROUPS

    is_live = rewards.std(axis=1) > 0
    live_candidates = is_live[: PROMPTS - PROMPTS % size].reshape(-1, size).sum(axis=1)
    return {
        "forms": forms,
        "live_share": is_live.mean(),
        "oracle_share": np.minimum(live_candidates / GROUPS, 1).mean(),
        "seconds": [rolling, reading],
        "orders": [_one_pass(states, rewards, seed) for seed in range(ORDERS)],
    }


@torch.no_grad()
def _roll_out(model: Any, tokenizer: Any, rows: Sequence[dict[str, str]]) -> np.ndarray:
    """(rows, rollouts) rewards. A group shares its prompt's cache, which makes the table three times cheaper."""
    batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    cache = model.model(ids[:, :-1], mask[:, :-1], positions[:, :-1], use_cache=True).past_key_values
    cache.batch_repeat_interleave(ROLLOUTS)
    repeated = {name: value.repeat_interleave(ROLLOUTS, dim=0) for name, value in batch.items()}
    output = model.generate(**repeated, past_key_values=cache, use_cache=True, **_SAMPLING)
    solutions = [row["solution"] for row in rows for _ in range(ROLLOUTS)]
    return np.reshape(sums.right_number(tokenizer.batch_decode(output[:, ids.size(1) :]), solutions), (-1, ROLLOUTS))


def _one_pass(states: np.ndarray, rewards: np.ndarray, seed: int) -> dict[str, float]:
    settings, reader = RunSettings(group_routing=True), _StoredStates(states)
    feed = IndexedFeed([{"index": index} for index in range(PROMPTS)], shuffle=True, seed=seed)
    scheduler = PredictedScheduler(feed, Ladder(), RunSettings(replay_fraction=0), GROUPS, False, reader)
    counts = dict.fromkeys(("groups", "live", "groups_in_use", "live_in_use"), 0)
    start, step = time.process_time(), 0
    while reader.reads + GROUPS * CANDIDATES <= PROMPTS:  # so that no prompt comes round again
        scheduler.begin_batch(step := step + 1, [])
        draws = scheduler.draw(GROUPS, 1, refill=False)
        drawn = rewards[[draw.row["index"] for draw in draws]]
        rollouts = rollouts_from_groups(drawn, None, None, np.full(drawn.shape, sums.COMPLETION_LENGTH), None, settings)
        scheduler.observe(draws, rollouts)
        for suffix in ("", "_in_use") if any(draw.kind == "predicted" for draw in draws) else ("",):
            counts[f"groups{suffix}"] += len(draws)
            counts[f"live{suffix}"] += int((rollouts.routes == "train").sum())
    return counts | {"reads": reader.reads, "seconds": round(time.process_time() - start, 3)}
