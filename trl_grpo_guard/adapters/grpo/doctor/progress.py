"""Keeps each batch of a row audit on disk, so that an interrupted audit goes on where it stopped."""

import functools
import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from ....audit.doctor.rows import RowTally
from ....audit.doctor.verifier import disagree
from ....core.findings import Finding
from ....core.rollouts import Rollouts
from ....core.storage import to_plain
from ....reporting.audit_files import AuditFiles
from ....routing.feeds import content_key
from ...ranks import Ranks
from ..tapped import TappedTrainer
from .dataset import Numbered
from .scorer import TRLScorer

WITNESSES = 4  # groups
# The batch size and the number of ranks are not among them: running out of memory is one way to be interrupted.
_DECIDING_SETTINGS = (
    *("seed", "num_generations", "max_completion_length", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "generation_kwargs", "chat_template_kwargs", "use_vllm", "vllm_structured_outputs_regex"),
    *("max_tool_calling_iterations", "group_routing", "min_group_std", "task_column", "success_reward"),
)
_SAMPLED_TENSORS, _SAMPLED_WEIGHTS = 64, 64


class Progress:
    """Rank 0 reads and writes, and every rank goes by what it read. A write that fails does not end the audit."""

    def __init__(self, trainer: TappedTrainer, asked: Sequence[Any]) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._is_main = trainer.accelerator.is_main_process
        self.files = AuditFiles(trainer._run_folder, f"{content_key([*asked, _identity(trainer)]) % 2**64:016x}")
        self._error: OSError | None = None
        self._has_header = False

    def resume(self, rows: Iterator[Numbered], tally: RowTally) -> Iterator[Numbered]:
        """Tally the stored batches whose rows and rewards are still the same, and return the rows that are left."""
        header, *entries = self._ranks.objects(self.files.stored_lines() if self._is_main else None)[0] or [{}]
        kept: list[dict[str, Any]] = []
        for entry in entries:
            batch = list(islice(rows, len(entry["tasks"])))
            if content_key(batch) != entry["key"] or not (kept or self._scores_as_before(header, batch)):
                rows = chain(batch, rows)
                break
            tally.add(entry)
            kept.append(entry)
        if kept:
            self._has_header = True
            self.write(lambda: self.files.begin([header, *kept]))
        return rows

    def add(self, batch: Sequence[Numbered], sampled: Sequence[int], rollouts: Rollouts | None, entry: Any) -> None:
        """`sampled` are the places in `batch` of the rows that `rollouts` starts with."""
        if not self._has_header:
            self._has_header, size = True, self._trainer.num_generations
            texts = rollouts.completions if rollouts else []
            witnesses = [[place, texts[n * size : (n + 1) * size]] for n, place in enumerate(sampled[:WITNESSES])]
            header = {"witnesses": witnesses, "rewards": self._score(witnesses, batch)}
            self.write(lambda: self.files.begin([header]))
        self.write(lambda: self.files.add(entry | {"key": content_key(batch)}))

    def write(self, action: Callable[[], Any]) -> Any:
        try:
            return action() if self._is_main else None
        except OSError as error:
            self._error = error
            return None

    def failures(self, step: int) -> list[Finding]:
        if not (error := self._ranks.objects(self._error and str(self._error))[0]):
            return []
        message, fix = "The audit's files could not be written.", "make room in output_dir, or choose another."
        return [Finding("guard.write_failed", "warning", step, message, {"summary": f"{error}."}, fix)]

    def _score(self, witnesses: Sequence[Any], batch: Sequence[Numbered]) -> np.ndarray:
        functions = range(len(self._trainer.reward_funcs))
        groups = [({"prompt": []} | batch[place][1], completions) for place, completions in witnesses]
        return np.concatenate([np.zeros((0, len(functions))), *TRLScorer(self._trainer)(groups, functions, False)])

    def _scores_as_before(self, header: dict[str, Any], batch: Sequence[Numbered]) -> bool:
        """A reward can change with no change to its own code, so a few stored rollouts are scored again."""
        now = self._score(header["witnesses"], batch)
        before = np.array(header["rewards"], float).reshape(now.shape)
        return not any(map(disagree, before.T, now.T))


def _identity(trainer: TappedTrainer) -> list[Any]:
    """What decides a row's result."""
    settings = {name: getattr(trainer.args, name, None) for name in _DECIDING_SETTINGS}
    code = [*trainer.reward_funcs, trainer.rollout_func, *trainer.tools]
    return [
        to_plain(settings),
        trainer.reward_func_names,
        trainer.reward_weights.tolist(),
        [_source_of(each) for each in code],
        str(getattr(trainer.processing_class, "chat_template", None)),
        trainer.state.global_step,
        _weights_key(trainer.model),
    ]


def _source_of(function: Any, depth: int = 3) -> list[Any]:
    """Its code, and that of the functions that it wraps."""
    if function is None or isinstance(function, torch.nn.Module):
        return [getattr(function, "name_or_path", None)]
    if isinstance(function, functools.partial):
        return [_source_of(function.func, depth), function.args, function.keywords]
    source: list[Any] = []
    with suppress(OSError, TypeError, SyntaxError):
        source.append(inspect.getsource(function if inspect.isroutine(function) else type(function)))
    for cell in (getattr(function, "__closure__", None) or ()) if depth else ():
        with suppress(ValueError):  # The cell is empty.
            held = cell.cell_contents if isinstance(cell.cell_contents, tuple) else [cell.cell_contents]
            source += [_source_of(each, depth - 1) for each in held if inspect.isfunction(each)]
    return source


@torch.no_grad()
def _weights_key(model: torch.nn.Module) -> int:
    """From the start of a few tensors, which rank 0 holds however they are sharded. A fresh adapter is random."""
    tensors = [each for name, each in model.named_parameters() if "lora_A" not in name and "lora_emb" not in name]
    key = 0
    for each in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1 | 1]:
        local: Any = getattr(each, "ds_tensor", each)
        local = local.to_local() if hasattr(local, "to_local") else local
        if not local.is_meta:
            key = zlib.crc32(local.reshape(-1)[:_SAMPLED_WEIGHTS].cpu().float().numpy().tobytes(), key)
    return key
