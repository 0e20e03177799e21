"""Whether the model that is kept, and later loaded again, is the one that was trained and judged."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from transformers import PreTrainedModel, TrainerState, TrainingArguments

from ..monitor.checkpoints import checkpoints_in
from ..monitor.findings import Finding, make_finding
from ..monitor.records import evaluation_prefix, with_plain_evaluation_keys
from .compat import TRLTrainer
from .distributed import Ranks, own_randomness
from .scoring import Recall
from .weights import differs_from_stored, fingerprint, stored_tensors, tensors_in

CODE = "checkpoint.wrong_model"
_STANDARD_ERRORS = 3  # by which the last model must beat the kept one
_COMPARED_TENSORS = 48
_LOGGED_ROWS = 10  # of training rewards, around each of the two steps
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other inits change it, and do so again on loading.
_EMBEDDINGS = re.compile(r"\b(embed_tokens|lm_head)\b")


class KeptModel:
    """Every rank calls each method but `compare_with_saved`, and gets the same findings."""

    def __init__(self, trainer: TRLTrainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._lost: list[Finding] | None = None
        self._trained: list[Any] | None = None
        self._adapted: dict[str, Any] = {}  # The layers are held, as a save may take them out of the model.

    def at_the_start(self) -> list[Finding]:
        """A base that will not come back is known before the first step, when it is cheapest to mend."""
        self._trained = None
        layers = _without_wrappers(self._trainer.model).named_modules()
        self._adapted = {_plain(name): layer for name, layer in layers if isinstance(layer, BaseTunerLayer)}
        if self._lost is None or not self._trainer.use_vllm:
            self._lost = self._on_the_first_rank(self._lost_on_loading)
        return self._lost

    def after_a_checkpoint(self, checkpoint: Path) -> list[Finding]:
        return self._on_the_first_rank(partial(self.compare_with_saved, checkpoint, is_checkpoint=True))

    def compare_with_saved(self, folder: Path, is_checkpoint: bool = False) -> list[Finding]:
        """Whether the files hold what was trained, whoever wrote them. This rank alone reads a few of their rows."""
        model, step = self._trainer.model, self._trainer.state.global_step
        case = _fault_in_saved(model, self._adapted, folder, is_whole=not self._ranks.share_the_model)
        if case is None:
            return []
        evidence = {"checkpoint": str(folder)} | ({"unsaved_step": step} if is_checkpoint else {})
        return [make_finding(CODE, step, "not_saved", case, evidence=evidence, name=folder.name)]

    def after_the_last_update(self) -> None:
        self._trained = self._fingerprint()

    def at_the_end(self, recall: Recall) -> list[Finding]:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        rows = len(trainer.eval_dataset) if isinstance(trainer.eval_dataset, Dataset) else None
        findings = self._on_the_first_rank(partial(_worse_checkpoint, args, state, rows))
        is_replaced = (
            self._trained is not None and not args.load_best_model_at_end and self._trained != self._fingerprint()
        )
        if any(self._ranks.objects(is_replaced)) and recall.is_lost(state.global_step):
            findings.append(make_finding(CODE, state.global_step, "replaced"))
        # To sync vLLM, TRL merges the adapter and takes it out again, which leaves rounding errors in the base.
        is_stale = getattr(trainer.model, "peft_config", None) and not trainer.use_vllm
        return findings + (self._on_the_first_rank(self._lost_on_loading) if is_stale else self._lost or [])

    def _lost_on_loading(self) -> list[Finding]:
        """Weights of the model in memory that its saved files would not bring back. It reads a few rows of each."""
        model, step = self._trainer.model, self._trainer.state.global_step
        if self._trainer._is_sharded:
            return []
        if getattr(model, "peft_config", None) and (is_peft_model(model) or model._hf_peft_config_loaded):
            base = str(model.peft_config[_active_adapter(model)].base_model_name_or_path or model.name_or_path)
            lost = list(_not_in_adapter_or_base(model, base))
            case = "not_in_the_base"
            values: dict[str, Any] = {"base": base}
        else:
            with own_randomness(self._ranks.device):  # It builds a model.
                lost = _not_in_the_architecture(model)
            case = "other_modules"
            values = {"architecture": type(model).__name__}
        if not lost:
            return []
        return [make_finding(CODE, step, "lost", case, count=len(lost), names=", ".join(lost[:2]), **values)]

    def _fingerprint(self) -> list[Any] | None:
        trained = [each for each in self._trainer.model.parameters() if each.requires_grad]
        return fingerprint(trained) if trained and not self._trainer._is_sharded else None

    def _on_the_first_rank(self, find: Callable[[], list[Finding]]) -> list[Finding]:
        return self._ranks.objects(find() if self._ranks.index == 0 else [])[0]


def _worse_checkpoint(args: TrainingArguments, state: TrainerState, eval_rows: int | None) -> list[Finding]:
    """Where the "best" checkpoint is restored, or is the last one left, and the run ended with a better model."""
    best, last, metric = state.best_model_checkpoint, state.global_step, str(args.metric_for_best_model)
    if best is None or ("reward" in metric and "std" not in metric and args.greater_is_better):
        return []  # To choose by one of the rewards is to judge by it.
    step = state.best_global_step or last
    if step >= last or not (args.load_best_model_at_end or max(checkpoints_in(Path(best).parent), default=0) <= step):
        return []
    scores = _clear_rise(state.log_history, step, eval_rows)
    if scores is None:
        return []
    finding = make_finding(
        CODE,
        last,
        "worse",
        "restored" if args.load_best_model_at_end else None,
        evidence={"checkpoint": best, "kept_step": step},
        score=scores[0],
        kept=scores[1],
        ended=scores[2],
        direction="highest" if args.greater_is_better else "lowest",
        metric=metric,
        last=last,
    )
    return [finding]


def _clear_rise(
    history: Sequence[Mapping[str, Any]], step: int, eval_rows: int | None
) -> tuple[str, float, float] | None:
    """The score that shows it, at `step` and at the end. The training reward counts unless evaluations disagree."""
    evaluations = [row for row in history if with_plain_evaluation_keys(row).get("eval_reward") is not None]
    prefix = evaluation_prefix(evaluations[0]) if evaluations else None  # Of a dict of sets, the first counts.
    evaluations = [with_plain_evaluation_keys(row) for row in evaluations if evaluation_prefix(row) == prefix]
    kept = next((row for row in evaluations if row["step"] == step), None)
    if kept:
        rise = evaluations[-1]["eval_reward"] - kept["eval_reward"]
        spread = math.hypot(*(row.get("eval_reward_std") or 0.0 for row in (kept, evaluations[-1])))
        error = spread / math.sqrt(eval_rows or 1)
        if rise > _STANDARD_ERRORS * error > 0:
            return "evaluation reward", kept["eval_reward"], evaluations[-1]["eval_reward"]
        if rise <= error and kept is not evaluations[-1]:
            return None
    rewards = {row["step"]: row["reward"] for row in history if row.get("reward") is not None}
    count = min(_LOGGED_ROWS, len(rewards) // 2)
    latest = list(rewards)[len(rewards) - count :]
    around = sorted(rewards, key=lambda at: abs(at - step))[:count]
    if count < 3 or set(around) & set(latest):
        return None
    before, after = (np.array([rewards[at] for at in sorted(steps)]) for steps in (around, latest))
    # From successive differences, as a rise within the rows is no noise.
    error = math.sqrt(sum(np.mean(np.diff(each) ** 2) / 2 for each in (before, after)) / count)
    is_clear = after.mean() - before.mean() > (_STANDARD_ERRORS + 1) * error  # one more, as the error is an estimate
    return ("training reward", float(before.mean()), float(after.mean())) if is_clear else None


def _fault_in_saved(model: Any, adapted: Mapping[str, Any], folder: Path, is_whole: bool) -> str | None:
    """The case of the finding. `adapted` are the adapter's layers, and `is_whole` says that no weight is sharded."""
    if is_peft_model(model) and (folder / _active_adapter(model) / SAFETENSORS_WEIGHTS_NAME).is_file():
        folder /= _active_adapter(model)  # PEFT gives each adapter but "default" a folder of its own.
    has_adapter_file = (folder / SAFETENSORS_WEIGHTS_NAME).is_file()
    stored = tensors_in([folder / SAFETENSORS_WEIGHTS_NAME]) if has_adapter_file else stored_tensors(str(folder))
    if (has_adapter_file and not stored) or sum(0 in each.get_shape() for each in stored.values()) > len(stored) / 2:
        return "empty"
    if not (is_whole and stored):
        return None
    if has_adapter_file:
        trained = _adapter_weights(model) if getattr(model, "peft_config", None) else {}
        return "other_weights" if _most_differ(trained, stored) else None
    if not adapted:
        trained = {_plain(name): each for name, each in model.named_parameters() if each.requires_grad}
        return "other_weights" if _most_differ(trained, stored) else None
    # The whole model was saved, so the adapter must have been merged into it.
    base = {f"{name}.weight": getattr(each, "weight", None) for name, each in adapted.items() if not each.merged}
    compared = _compared(base, stored)
    is_left_unmerged = any(".base_layer." in name for name in stored)
    return "not_merged" if is_left_unmerged or (compared and not any(compared)) else None


def _adapter_weights(model: Any) -> dict[str, Any]:
    weights = get_peft_model_state_dict(model, adapter_name=_active_adapter(model), save_embedding_layers=False)
    return {_plain(name): tensor for name, tensor in weights.items()}


def _most_differ(weights: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Some may differ in a sound save, as transformers converts a few layouts back to those of the Hub."""
    compared = _compared(weights, stored)
    return sum(compared) > len(compared) / 3


def _compared(weights: Mapping[str, Any], stored: Mapping[str, Any]) -> list[bool]:
    """For some of the tensors that both have, whether they differ."""
    names = [name for name, each in weights.items() if _can_compare(each, stored.get(name))]
    chosen = names[:: len(names) // _COMPARED_TENSORS + 1 | 1]  # An even stride would meet only one half of each LoRA.
    return [differs_from_stored(weights[name], stored[name], exactly=True) for name in chosen]


def _without_wrappers(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if is_peft_model(model) else model


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _active_adapter(model: Any) -> str:
    return (model.active_adapters if is_peft_model(model) else model.active_adapters())[0]


def _not_in_adapter_or_base(model: Any, base_name: str) -> Iterator[str]:
    adapter = _active_adapter(model)
    config = model.peft_config[adapter]
    base = model.get_base_model() if is_peft_model(model) else model
    in_adapter = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    saved = {tensor.data_ptr() for tensor in in_adapter.values()}
    is_redone = getattr(config, "init_lora_weights", True) not in _LEAVE_THE_BASE
    on_disk = stored_tensors(base_name, config.revision)
    for path, parameter in base.named_parameters():
        parts, name = set(path.split(".")), path.replace(".base_layer", "")
        if parameter.data_ptr() in saved or parts & {*model.peft_config, "original_module"}:
            continue
        if "base_layer" in parts and (is_redone or _EMBEDDINGS.search(name)):  # PEFT saves adapted embeddings whole.
            continue
        stored = on_disk.get(name, on_disk.get(name.removeprefix(f"{base.base_model_prefix}.")))
        if stored is not None and list(parameter.shape) != stored.get_shape():
            continue  # It is quantized, or is a resized embedding, which PEFT saves too.
        if parameter.requires_grad or (_can_compare(parameter, stored) and differs_from_stored(parameter, stored)):
            yield name


def _can_compare(parameter: Any, stored: Any) -> bool:
    """Not where either is quantized: an FP8 checkpoint may have been scaled back to 16 bits on loading."""
    is_plain = (
        type(parameter) in (torch.nn.Parameter, torch.Tensor) and parameter.element_size() > 1 and not parameter.is_meta
    )
    return is_plain and stored is not None and stored.get_dtype() in ("BF16", "F16", "F32", "F64")


def _not_in_the_architecture(model: Any) -> list[str]:
    """Those that a model built from the config expects, and the saved files would not hold."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "is_quantized", False):
        return []
    try:
        with torch.device("meta"):
            expected = type(model)(copy.deepcopy(model.config)).state_dict()
    except Exception:  # A class of the user's own may take more than a config.
        return []
    shapes = {_plain(name): tensor.shape for name, tensor in model.state_dict().items()}
    return [name for name, tensor in expected.items() if shapes.get(name) != tensor.shape]
