"""One model split over two gloo ranks, for `test_newest_trl.py`."""

import json
import os
import sys
from pathlib import Path

from accelerate import Accelerator, ParallelismConfig
from transformers import AutoModelForCausalLM

from tests.support.tiny import early_letters, logged, make_trainer, model_folder, problems, prompts
from trl_grpo_guard import GuardCallback


def build(**options):
    model = AutoModelForCausalLM.from_pretrained(model_folder(vocab_size=20, num_hidden_layers=1), tp_plan="auto")
    options |= {"generation_kwargs": {"temperature": 0.5, "suppress_tokens": None}, "ddp_backend": "gloo"}
    options |= {"max_completion_length": 3}
    return make_trainer(
        sys.argv[1], model=model, reward_funcs=reward, parallelism_config=ParallelismConfig(tp_size=2), **options
    )


def reward(completion_ids, **_):
    tokens.append(sum(map(len, completion_ids)))
    return early_letters([[min(token, 18) for token in ids] for ids in completion_ids])


def weights(trainer):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in trainer.model.parameters())
    return [float(each.double().sum()) for each in whole]


if __name__ == "__main__":
    Accelerator.multi_device = True  # accelerate splits a model only over GPUs, though torch can on a CPU.
    tokens, groups, callback = [], [], GuardCallback()
    guarded = build(checks=lambda record: groups.append(len(record.rollouts.routes)))
    guarded.train()
    results = {"weights": weights(guarded), "problems": sorted(problems(guarded)), "groups": groups, "refused": []}
    results |= {"tokens": logged(guarded, "guard/tokens/generated")[-1], "tokens of one rank": sum(tokens)}
    stock = build(stock=True, callbacks=[callback])
    stock.train()
    results |= {"stock weights": weights(stock), "groups for the callback": callback.monitor.facts.groups_per_step}
    for attempt in (lambda: build(group_routing=True), lambda: build(shadow_dataset=prompts(4)), guarded.diagnose):
        try:
            attempt()
        except ValueError as error:
            results["refused"].append(str(error).partition(" cannot work here")[0])
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(results))
