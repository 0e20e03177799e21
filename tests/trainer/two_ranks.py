"""Scenarios for `test_processes.py`, which runs this with one rank and with two. Each rank writes what it saw."""

import json
import os
import random
import shutil
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate.utils import gather_object
from peft import LoraConfig
from transformers import TrainingArguments, set_seed

from tests.support.collapse import QUICK, Accidents, rollbacks
from tests.support.everything import everything, fingerprint
from tests.support.exact import SLOW, score, starts_early
from tests.support.faults import nan_gradient
from tests.support.processes import load_onto_numbered_cpus
from tests.support.quiz import Scripted, quiz, right_letter
from tests.support.routing import GROUPS, kinds
from tests.support.samplers import Rollout
from tests.support.sharing import on_several_ranks
from tests.support.tiny import (
    EOS,
    SETTINGS_OF_THE_FILE,
    WORDS,
    finding,
    load_model,
    logged,
    make_trainer,
    model_folder,
    problems,
    prompts,
    weights,
)
from trl_grpo_guard import Finding, GuardCallback

RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
BACKEND = {"ddp_backend": "gloo"} if RANKS > 1 else {}


def scripted_rollouts(texts, trainer):
    """The same rollouts for a prompt, whichever rank asks."""
    prompt_ids = trainer.processing_class(texts)["input_ids"]
    places = [(RANK * len(texts) + row) % 4 for row in range(len(texts))]
    completions = []
    for text, place in zip(texts, places, strict=True):
        chance = random.Random(f"{text} {place} {trainer.state.global_step}")
        completions.append([chance.randrange(9, len(WORDS)) for _ in range(chance.randrange(1, 6))] + [EOS])
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "place": places}


def right_by_the_first_token(texts, trainer):
    rollouts = scripted_rollouts(texts, trainer)
    for ids, place in zip(rollouts["completion_ids"], rollouts["place"], strict=True):
        ids.insert(0, 9 + place % 2)
    return rollouts


def scripted_reward(kind, place, **kwargs):
    return [GROUPS[name][index] for name, index in zip(kind, place, strict=True)]


def scripted_or_solved(kind, id, place=None, **kwargs):
    """A solution has no `place`. That of every fifth row fails."""
    return [float(row % 5 > 0) for row in id] if place is None else scripted_reward(kind, place)


def with_solutions(*cycle):
    dataset = kinds(*cycle, count=48).add_column("solution", [" ".join("abc"[: 1 + row % 3]) for row in range(48)])
    return {"cycle": cycle, "train_dataset": dataset, "reward_funcs": scripted_or_solved, "solution_column": "solution"}


def same_rollouts(folder, cycle, rows, **options):
    options = {
        "train_dataset": kinds(*cycle, count=48),
        "reward_funcs": scripted_reward,
        "rollout_func": scripted_rollouts,
        "per_device_train_batch_size": rows // 2 // RANKS,
        "gradient_accumulation_steps": 2,
        "group_routing": True,
        "refill_rounds": 0,
        "shuffle_dataset": False,
        "adaptive_beta": True,
        "kl_target": 0.01,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_steps": 4,
    } | options
    trainer = make_trainer(folder, **options | BACKEND)
    trainer.train()
    keys = (
        "guard/groups/train",
        "guard/groups/mastered",
        "guard/routing/refill_rounds",
        "guard/routing/rehearsed",
        "guard/kl/beta",
        "guard/kl/value",
    )
    ledger = [(task.task, task.status) for task in trainer.ledger or []]
    return {"weights": weights(trainer)[::7].tolist(), "ledger": ledger} | {key: logged(trainer, key) for key in keys}


SAME_ROLLOUTS = {
    "groups span ranks": {
        "cycle": ["mixed", "half", "wrong"],
        "rows": 12,
        "loss_type": "grpo",
        "scale_rewards": "batch",
    },
    "a rank has no live row": {"cycle": ["mixed", "half", "right", "wrong"], "rows": 16, "kl_mode": "reward"},
    "one live group in all": {"cycle": ["mixed", "right", "right", "wrong"], "rows": 16, "loss_type": "dr_grpo"},
    "refill": {
        "cycle": ["mixed", "half", "wrong", "wrong", "wrong", "wrong", "half", "mixed"],
        "rows": 16,
        "refill_rounds": 2,
    },
    "some groups are taught": with_solutions("half", "wrong", "half", "noisy", "half") | {"rows": 12},
    "solutions alone": with_solutions("wrong", "noisy") | {"rows": 16},
    "a stage spans ranks": {
        "cycle": ["wrong"],
        "rows": 12,
        "task_column": "kind",
        "stage_func": lambda row: [{"kind": "half"}] * 3,
        "rollout_func": right_by_the_first_token,
    },
    "successes are rehearsed": {
        "cycle": ["wrong"],
        "rows": 12,
        "task_column": "kind",
        "stage_func": lambda row: [{"kind": "half"}],
    },
    "no routing": {
        "cycle": ["mixed", "half"],
        "rows": 12,
        "group_routing": False,
        "kl_mode": "reward",
        "num_iterations": 2,
    },
}


def summary(trainer):
    trainer.train()
    seen = {"problems": sorted(problems(trainer)), "steps": trainer.state.global_step, "weights": fingerprint(trainer)}
    return seen | {key: logged(trainer, f"guard/{key}") for key in ("update/skipped", "shadow/score", "kl/beta")}


def audit(folder):
    """Groups span the two ranks, and a probe makes the reward raise on one rank."""
    dataset = quiz("easy", "hard", "mixed", count=31)

    def reward(completions, **columns):
        if RANK == 1 and any("step by step" in text for text in completions):
            raise IndexError
        return right_letter(completions, **columns)

    script = Scripted(dataset)

    def roll_out(prompts, trainer):
        return {key: rows and rows[6 * RANK :][:6] for key, rows in script(gather_object(prompts), trainer).items()}

    options = {"rollout_func": roll_out, "reward_funcs": reward, "per_device_train_batch_size": 6} | BACKEND
    found = make_trainer(folder, train_dataset=dataset, **options).diagnose(30, "answer")
    statuses = {row % 3: status for row, status in zip(found.rows["row"], found.rows["status"], strict=True)}
    return [len(found.rows), len(script.asked), [statuses[kind] for kind in range(3)], sorted(problems(found))]


def meter(root):
    """The steered rates, and the callback's estimate over the true gain."""
    options = SLOW | BACKEND | {"reward_funcs": starts_early, "per_device_train_batch_size": 32, "max_steps": 16}
    (steered := make_trainer(root / "steered", adaptive_learning_rate=True, **options)).train()
    stock = make_trainer(root / "slow", stock=True, callbacks=[callback := GuardCallback()], **options)
    start = score(stock.model)
    stock.train()
    estimate = finding(callback, "progress.slow").evidence["gain_in_100_steps"] * 0.16
    return logged(steered, "guard/learning/rate"), estimate / (score(stock.model) - start)


def faults(root):
    def half(name, **options):
        return make_trainer(root / name, per_device_train_batch_size=8, max_completion_length=4, **options | BACKEND)

    def check_on_one_rank(record):
        return Finding("mine.alarm", "warning", record.step, "Alarm.") if RANK == 1 and record.step == 2 else None

    def failing_on_one_rank(*args, **kwargs):
        return 1 / (RANK - 1) and ([0.0] * len(kwargs["prompts"]) if kwargs else None)

    results = {}
    trainer = half("nan")
    if RANK == 1:
        nan_gradient(2)(trainer)
    results["nan"] = summary(trainer)
    trainer = half("fault", rollout_func=Rollout(temperature=0.5 if RANK == 1 else 1.0))
    results["diagnose"] = sorted(problems(trainer.diagnose()))
    results["audit"] = audit(root / "audit")
    results["fault on one rank"] = summary(trainer)
    shadow = prompts(60).select(range(49, 60))
    watched = half(
        "shadow", shadow_dataset=shadow, shadow_reward_funcs=lambda prompts, **_: map(len, prompts), shadow_steps=1
    )
    results["shadow"] = summary(watched) | {"expected": sum(map(len, shadow["prompt"])) / len(shadow)}
    stock = half("stock", stock=True)
    stock.train()
    results["stock"] = fingerprint(stock)
    results["stop"] = summary(half("stop", checks=check_on_one_rank, stop_on="mine.alarm", max_steps=9))
    callback = GuardCallback(checks=check_on_one_rank, stop_on="mine.alarm")
    (stock := half("callback", stock=True, callbacks=[callback], max_steps=9)).train()
    results["callback"] = [stock.state.global_step, [found.code for found in callback.findings]]
    results["meter"] = meter(root)
    rolled = make_trainer(
        root / "rollback",
        callbacks=[Accidents(13)],
        max_rollbacks=1,
        **QUICK | BACKEND | {"per_device_train_batch_size": 16},
    )
    results["rollback"] = summary(rolled) | {
        "to": [made["to_step"] for made in rollbacks(rolled)],
        "rate": logged(rolled, "learning_rate")[-1],
        "reward": logged(rolled, "reward")[-1],
    }
    os.environ["TRL_GRPO_GUARD_STRICT"] = "0"
    results["errors"] = summary(half("errors", checks=failing_on_one_rank, behavior_funcs=failing_on_one_rank))
    results["grader error"] = summary(half("grader", shadow_dataset=shadow, shadow_reward_funcs=failing_on_one_rank))
    results["memory"] = summary(short_of_memory(half("memory", shadow_dataset=shadow), "_evaluate"))
    results["broken parts"] = {part: broken_on_one_rank(half("broken"), part) for part in PARTS}
    os.environ["TRL_GRPO_GUARD_STRICT"] = "1"
    return results


def short_of_memory(trainer, within, ranks=(1,)):
    """The model's forward pass raises on those ranks, whenever a function of that name has led to it."""

    def run_out(*_):
        if RANK in ranks and any(frame.f_code.co_name == within for frame, _ in traceback.walk_stack(None)):
            raise torch.OutOfMemoryError("planted")

    trainer.model.model.layers[0].mlp.register_forward_pre_hook(run_out)
    return trainer


PARTS = [
    "sampler.Recorder.logps",
    "rollouts.inspect_rows",
    "loss.StepTally.add_loss",
    "scoring.Recall.keep",
    "updates.total_norm",
]


def broken_on_one_rank(trainer, part):
    with patch(f"trl_grpo_guard.trainer.{part}", side_effect=ZeroDivisionError) if RANK == 1 else nullcontext():
        seen = summary(trainer)
    return [seen["problems"], seen["weights"]]


def two_nodes(root):
    """Each rank plays a node with a disk of its own: the same relative path leads to another folder."""
    before = Path.cwd()
    (disk := root / f"node-{RANK}").mkdir()
    os.chdir(disk)

    def build(**options):
        saving = {"save_strategy": "steps", "save_steps": 1, "save_on_each_node": True, "max_steps": 4}
        # transformers writes the weights of a whole model on rank 0 alone, and those of an adapter on each node.
        lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        set_seed(0)
        return make_trainer(".", per_device_train_batch_size=8, peft_config=lora, **saving | options | BACKEND)

    with patch.object(TrainingArguments, "local_process_index", 0):
        whole = summary(build())
        if RANK == 1:
            shutil.rmtree("run/checkpoint-4")
            os.truncate("run/checkpoint-3/optimizer.pt", 1000)
            os.remove("run/checkpoint-2/guard_state.json")
        resumed = summary(trainer := build(resume_from_checkpoint=True))
        by_a_callback = resumed_by_a_callback(trainer, Path("run/checkpoint-4/guard_state.json"))
    os.chdir(before)
    damage = [found.summary for found in trainer.findings]
    return {"same": resumed["weights"] == whole["weights"], "damage": damage, "callback": by_a_callback}


def resumed_by_a_callback(trainer, state_file):
    """The findings that it takes over from a file that only the first node has, and its refusal of a newer one."""
    callback = GuardCallback()
    if RANK == 1:
        state_file.unlink()
    callback.on_train_begin(trainer.args, trainer.state, trainer.control)
    taken_over = [found.code for found in callback.findings]
    if RANK == 0:
        state_file.write_text('{"format_version": 99}')
    try:
        callback.on_train_begin(trainer.args, trainer.state, trainer.control)
    except ValueError as error:
        return [taken_over, type(error).__name__]


def repairs(root):
    """Only the second rank's copy of the model has dropout."""
    model = load_model("gpt2", resid_pdrop=0.1 * RANK)
    model.lm_head.weight.data.mul_(1.5)
    trainer = make_trainer(root / "repairs", model=model, beta=0.1, per_device_train_batch_size=8, **BACKEND)
    seen = summary(trainer)
    return [
        seen["problems"],
        [found.subject for found in trainer.findings if found.subject],
        max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-4,
    ]


def restarts(root):
    def run(name, resume=None, **options):
        options |= {"per_device_train_batch_size": 16 // RANKS, "resume_from_checkpoint": resume and str(root / resume)}
        return summary(everything(root / name, max_steps=6, **options | BACKEND))

    if RANKS == 1:
        return {"from two": run("back", "two/run/checkpoint-4")}
    return {"two": run("two"), "resumed": run("two", "two/run/checkpoint-4")}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    SETTINGS_OF_THE_FILE["num_hidden_layers"] = 1
    # Once the ranks have met, only the first saves.
    model_folder(num_hidden_layers=1), model_folder("gpt2", resid_pdrop=0.1 * RANK)
    load_onto_numbered_cpus()
    results = {name: same_rollouts(root / f"{name}-{RANKS}", **options) for name, options in SAME_ROLLOUTS.items()}
    results |= restarts(root) | (faults(root) if RANKS > 1 else {})
    if RANKS > 1:
        options = {
            "per_device_train_batch_size": 8,
            "max_steps": 6,
            "resume_from_checkpoint": str(root / "single/run/checkpoint-4"),
        }
        results["shared"] = on_several_ranks(root / "shared")
        results["repairs"] = repairs(root)
        results["two nodes"] = two_nodes(root)
        results["from one"] = summary(everything(root / "onward", **options | BACKEND))
    (root / f"{RANK}-of-{RANKS}.json").write_text(json.dumps(results))
