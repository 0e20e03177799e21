"""SmolLM2 on the task that `choose_task` picked, as in `recipes/smollm2_chain_sum.yaml`."""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from recipes import chain_sum_parts as parts
from trl_grpo_guard.demo.tiny import seeded

COMPLETION_LENGTH = 4


class ChainSumTask:
    task_column, hint_column = "kind", None
    stage_func = staticmethod(lambda row: row["stages"])

    def __init__(self, models: Path) -> None:
        self.folder = parts.build_model(str(models / "chain-sum"))
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder, padding_side="left")
        self.rollout_settings = {"max_completion_length": COMPLETION_LENGTH, "per_device_train_batch_size": 32}
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules=["v_proj", "down_proj"], task_type="CAUSAL_LM")
        self.trainer_arguments = {"reward_funcs": parts.correct, "peft_config": adapter}
        dataset = parts.build_dataset()
        self.train, self._test = dataset["train"], dataset["test"]

    @torch.no_grad()
    def score(self, model: Any, final: bool) -> dict[str, float]:
        rows = self._test[:] if final else self._test[:125]
        batch = self.tokenizer(rows["prompt"], return_tensors="pt", padding=True)
        # Given a slice, torch copies the head for each row. At this size its fast kernel then fails, and stays off.
        with seeded(0), model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].contiguous()):
            output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=COMPLETION_LENGTH, use_cache=True)
        completions = self.tokenizer.batch_decode(output[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
        return {"pass_at_1": fmean(parts.correct(completions, rows["answer"]))}
