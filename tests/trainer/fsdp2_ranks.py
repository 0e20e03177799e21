"""FSDP2 on two gloo ranks, for `test_processes.py`.

accelerate shards only on GPUs, though torch can on a CPU, so this sets the type that accelerate would set there.
"""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from transformers import AutoModelForCausalLM

from tests.support.collapse import QUICK, Accidents, rollbacks
from tests.support.exact import SLOW, score, starts_early
from tests.support.routing import Script, kinds
from tests.support.sharing import on_several_ranks
from tests.support.tiny import SETTINGS_OF_THE_FILE, finding, logged, make_trainer, model_folder, problems, prompts
from tests.trainer.two_ranks import short_of_memory
from trl_grpo_guard.trainer import distributed as ranks

SHARDING = {"fsdp": True, "fsdp_config": {"version": 2}, "ddp_backend": "gloo", "per_device_train_batch_size": 8}
set_up_state = AcceleratorState.__init__


def set_up_sharded_state(self, *args, fsdp_plugin=None, **kwargs):
    set_up_state(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


def run(folder, then=None, resume=None, **options):
    trainer = make_trainer(folder, max_steps=4, max_completion_length=4, **SHARDING | options)
    if then:
        then(trainer)
    trainer.train(resume)
    gathered = torch.cat([parameter.full_tensor().flatten() for parameter in trainer.model.parameters()])
    seen = {"weights": gathered[::50].tolist(), "problems": sorted(problems(getattr(trainer, "findings", [])))}
    return seen | {key: logged(trainer, f"guard/{key}") for key in ("update/skipped", "shadow/score", "groups/train")}


def roll_back_by_hand(folder):
    def ruin(model, optimizer):
        model.lm_head.weight.data.to_local().neg_()

    options = QUICK | SHARDING | {"max_rollbacks": 1, "per_device_train_batch_size": 16}
    stopped = make_trainer(folder, callbacks=[Accidents(13, action=ruin)], **options)
    stopped.train()
    resumed = make_trainer(folder, **options | {"max_steps": 12})
    resumed.train(str(folder / "run/checkpoint-10"))
    return [finding(stopped, "guard.stopped").fix, len(rollbacks(resumed)), logged(resumed, "learning_rate")[-1]]


def crawl(folder, model):
    start = score(model)
    options = SLOW | SHARDING | {"per_device_train_batch_size": 32, "max_steps": 16}
    trainer = make_trainer(folder, **options, reward_funcs=starts_early)
    trainer.train()
    model.load_state_dict({name: weight.full_tensor() for name, weight in trainer.model.state_dict().items()})
    return [sorted(problems(trainer)), logged(trainer, "guard/learning/gain")[-1] / (score(model) - start)]


def with_a_wrong_reference(folder, model):
    model.lm_head.weight.data.mul_(2)
    trainer = make_trainer(folder, model=model, beta=0.1, **SHARDING)
    try:
        trainer.train()
    except ValueError as error:
        return str(error), trainer.state.global_step


def diagnose(trainer):
    found = trainer.diagnose(rows=21)
    assert problems(found) == {"ratio.temperature"} and len(found.rows) == 21
    assert all(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters())


def spoil_one_shard(trainer):
    clip = trainer._clip_grad_norm

    def clip_then_spoil(model):
        norm = clip(model)
        if trainer.state.global_step == 1 and trainer.accelerator.process_index == 1:
            next(model.parameters()).grad.to_local().fill_(torch.nan)
        return norm

    trainer._clip_grad_norm = clip_then_spoil


if __name__ == "__main__":
    AcceleratorState.__init__ = set_up_sharded_state
    # Once FSDP is set up, only rank 0 loads and saves weights.
    SETTINGS_OF_THE_FILE["num_hidden_layers"] = 1
    plain, changed = (AutoModelForCausalLM.from_pretrained(model_folder(num_hidden_layers=1)) for _ in range(2))
    with_dropout = model_folder(attention_dropout=0.2)
    root, faulty = Path(sys.argv[1]), {"generation_kwargs": {"temperature": 0.5}, "beta": 0.1}
    routed = {"group_routing": True, "adaptive_beta": True, "train_dataset": kinds("mixed", "right", "wrong", count=24)}
    routed |= {"reward_funcs": Script(), "save_strategy": "steps", "save_steps": 2}
    results = {
        "stock": run(root / "stock", stock=True, **faulty),
        "watched": run(
            root / "watched", diagnose, shadow_dataset=prompts(60).select(range(50, 60)), shadow_steps=2, **faulty
        ),
        "routed": run(root / "routed", **routed),
        "resumed": run(root / "routed", resume=str(root / "routed/run/checkpoint-2"), **routed),
        "shared": on_several_ranks(root / "shared", beta=0.1, **SHARDING),
        "nan": run(root / "nan", then=spoil_one_shard),
        "slow": crawl(root / "slow", plain),
        "wrong reference": with_a_wrong_reference(root / "reference", changed),
        "dropout": run(root / "dropout", model=with_dropout)["problems"],
        "rollback": roll_back_by_hand(root / "rollback"),
    }
    os.environ["TRL_GRPO_GUARD_STRICT"] = "0"
    results["all short"] = run(root / "all", lambda trainer: short_of_memory(trainer, "run_trials", (0, 1)), **faulty)
    if os.environ["RANK"] == "0":
        (root / "results.json").write_text(json.dumps(results))
    ranks.PATIENCE = 0.5
    try:  # This comes last, as the ranks cannot work together after it.
        run(root / "one", lambda trainer: short_of_memory(trainer, "run_trials"), **faulty)
    except (ranks.RanksOutOfStepError, RuntimeError) as error:
        (root / f"ended-{os.environ['RANK']}.txt").write_text(str(error))
        os._exit(0)
