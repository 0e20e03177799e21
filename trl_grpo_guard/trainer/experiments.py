"""Controlled experiments that explain a gap between sampler and trainer.

Weights, modes and random streams stay as they are. Every rank makes as many forward passes, as sharded models require.
The passes that the sampler and the loss are compared with share no prefixes, so they check that sharing too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.func import functional_call
from transformers import PreTrainedTokenizerBase

from ..monitor.records import Cause, GapDiagnosis
from ..objective.loss import turn_numbers
from ..ratio.causes import EarlierGaps, Places, Trials, diagnose_gap
from ..ratio.logps import shifted_by_one
from ..ratio.processors import PROCESSED, Request, distance, named_by_settings
from ..ratio.rounding import BF16_ROUNDING, EXACT_FLOOR, ExperimentSchedule, judge_by_size, noise_floor
from ..ratio.sampler_fit import Observations
from ..routing import batches
from ..routing.batches import SAMPLER_LOGPS, TRAINER_LOGPS, Batch, shared_length
from . import compat, scoring
from .compat import TRLTrainer
from .distributed import own_randomness
from .gaps import PROBED_ROWS, WorstRows, compared_mask, gap_profile, telling_numbers
from .rollouts import TRLPolicy, hash_of
from .sampler import SamplerCapture, VllmSettings
from .scoring import in_mode, rounding_of

T = TypeVar("T")
_MOST_TOKENS = 512
_MOST_LOGITS = 16_000_000  # 64 MB, whatever the vocabulary
_HALF_TYPES = (torch.bfloat16, torch.float16)
_NOT_MODEL_INPUTS = ("num_images", "num_tiles", "sampling_mask")


class Experiments:
    """Decides when a gap is worth experiments, and runs them on all ranks. It also compares the reference."""

    def __init__(self, policy: TRLPolicy) -> None:
        trainer = self._trainer = policy.trainer
        self._ranks = policy.ranks
        self._monitor = policy.monitor
        self._given_prompts = policy.given_prompts
        self._samples_itself = policy.facts.sampler == "generate"
        self._capture = policy.capture
        self._vllm = None
        if trainer.use_vllm:
            stop_ids = trainer._stop_ids.tolist()
            self._vllm = VllmSettings(trainer.args, trainer.vllm_generation, stop_ids, trainer._is_vlm, policy.ranks)
        self._agreed_rows: Batch | None = None  # from when the sampler last agreed
        self.start_again()

    def start_again(self) -> None:
        """After a repair, whatever gap is left is a new one."""
        self._schedule = ExperimentSchedule()
        self._earlier = EarlierGaps()
        self._latest: GapDiagnosis | None = None

    def explain_gap(self, step: int, batch: Batch, totals: Mapping[str, Any], obstacle: str) -> GapDiagnosis | None:
        """`totals` are the ratio's sums over all ranks, so all of them take the same branch."""
        gap = float(totals["gap"] / totals["count"])
        # A server that reports raw log-probs agrees with the trainer whatever it does to them afterwards.
        may_hide = self._logprobs_mode != PROCESSED and self._latest is None
        is_examined = self._schedule.is_due(step, gap) or may_hide
        if is_examined:
            self._latest = self._examine(step, batch, gap, totals, obstacle)
            self._schedule.note(self._latest)
        if not self._samples_itself and self._schedule.is_at_its_best(gap):
            self._agreed_rows = batches.moved_to(_telling_rows(batch), "cpu")
        if gap > EXACT_FLOOR:
            return self._latest if is_examined else None

        self._earlier = EarlierGaps(gap if self._earlier.baseline is None else self._earlier.baseline)
        if self._latest is None:
            return None
        hidden = [cause for cause in self._latest.causes if "logprobs_mode" in cause.details]
        return replace(self._latest, gap=gap, causes=hidden) if hidden else None

    def score_dropped(self, step: int, batch: Batch) -> Batch | None:
        """A few rows that no loss will see, with the trainer's log-probs. A broken sampler may spoil every group."""
        if self._monitor.is_off("experiments"):
            return None
        count = len(batch["prompt_ids"])
        rows = scoring.select(batch, range(count)[:: max(count // PROBED_ROWS, 1)][:PROBED_ROWS])

        def score() -> None:
            with in_mode(self._trainer.model, training=True):
                rows[TRAINER_LOGPS] = scoring.score(self._trainer, rows).float()

        self._on_all_ranks(step, score)
        return None if self._monitor.is_off("experiments") else rows

    def compare_reference(self, step: int, batch: Batch, gap: float) -> tuple[float, float] | None:
        """The gap and its floor. Dropout and a batch's shape make a gap too, so one that shows is measured again."""
        trainer = self._trainer
        rounding = reference_rounding(trainer)
        can_measure = trainer.ref_model is not None or compat.REFERENCE not in trainer._missing_parts
        floor = EXACT_FLOOR if can_measure and _rounds_as_its_reference(trainer) else rounding
        if gap <= floor:
            return gap, floor
        if not can_measure:
            return None

        def measure() -> float:
            rows = scoring.select(batch, range(min(PROBED_ROWS, len(batch["prompt_ids"]))))
            rows = batches.moved_to(rows, self._ranks.device)
            with in_mode(trainer.model, training=False), trainer._sharing.paused():
                difference = scoring.score(trainer, rows) - scoring.score_reference(trainer, rows)
            return float(difference.abs()[rows["completion_mask"].bool()].mean().nan_to_num())

        gaps = self._on_all_ranks(step, measure)
        return (max(gaps), floor) if gaps else None

    def state_dict(self) -> dict[str, Any]:
        return {"schedule": asdict(self._schedule), "history": asdict(self._earlier)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A restart is when settings get changed, so any gap is examined afresh.
        self._schedule = replace(ExperimentSchedule(**state["schedule"]), examined_gap=0.0, runs=0)
        self._earlier = EarlierGaps(**state["history"])

    @property
    def _settings(self) -> SamplerCapture | VllmSettings | None:
        """The sampler's, where they are known."""
        if self._samples_itself:
            return self._capture
        return None if self._vllm is None or self._vllm.is_greedy else self._vllm

    @property
    def _logprobs_mode(self) -> str | None:
        return PROCESSED if self._vllm is None else self._vllm.logprobs_mode

    def _examine(self, step: int, batch: Batch, gap: float, totals: Mapping[str, Any], obstacle: str) -> GapDiagnosis:
        if not obstacle and not self._monitor.is_off("experiments"):
            if self._is_within_rounding(batch, gap):
                diagnosis = self._without_experiments(step, batch, gap, totals, why="")
                if [cause.code for cause in diagnosis.causes] == ["ratio.precision"]:
                    return diagnosis
            results = self._on_all_ranks(step, lambda: self._diagnose(batch))
            if results:
                diagnosis, self._earlier = max(results, key=lambda result: result[0].gap)
                return replace(diagnosis, gap=gap)
        return self._without_experiments(step, batch, gap, totals, obstacle or "the experiments failed")

    def _is_within_rounding(self, batch: Batch, gap: float) -> bool:
        """Spare a sound 16-bit run the experiments, which take as long as a step with shared prefixes, or longer.

        In so small a gap they could only find dropout or padding, which the trials of shared prefixes have ruled out,
        or one of `generate`'s processors, which its settings show.
        """
        trainer = self._trainer
        floor = noise_floor(rounding_of(trainer.model, trainer.accelerator))
        is_small = gap <= floor / 2  # The experiments' own floor may be lower.
        if not (is_small and self._samples_itself and trainer._sharing.passed_its_trials):
            return False
        rows = _telling_rows(batch)
        worst = distance(rows[TRAINER_LOGPS][compared_mask(rows)], rows[SAMPLER_LOGPS][compared_mask(rows)])
        return max(self._ranks.objects(worst)) <= floor

    def _without_experiments(
        self, step: int, batch: Batch, gap: float, totals: Mapping[str, Any], why: str
    ) -> GapDiagnosis:
        """Name the causes that the sampler's settings suggest, or else judge the gap by its size."""
        trainer, count = self._trainer, float(totals["count"])
        rounding = rounding_of(trainer.model, trainer.accelerator) if self._samples_itself else BF16_ROUNDING
        diagnosis = judge_by_size(gap, why, rounding, float(totals["log_ratio"] / count), count)
        settings = self._settings
        if settings is None or trainer.rollout_func is not None or self._monitor.is_off("experiments"):
            return diagnosis

        def read_settings() -> list[Cause]:
            chain = settings.processors_after(batch["prompt_ids"][0].to(self._ranks.device))
            return named_by_settings(chain, self._logprobs_mode, trainer.args.temperature, max(gap, EXACT_FLOOR))

        named = self._on_all_ranks(step, read_settings)
        return replace(diagnosis, causes=named[0]) if named and named[0] else diagnosis

    def _diagnose(self, batch: Batch) -> tuple[GapDiagnosis, EarlierGaps] | None:
        trainer = self._trainer
        may_round = self._earlier.was_exact and not (self._samples_itself or trainer._is_sharded)
        rounded_to = _HALF_TYPES if may_round else ()
        trials = run_trials(trainer, batch, self._agreed_rows, self._settings, self._given_prompts, rounded_to)
        if trials is None:
            return None
        diagnosis, earlier = diagnose_gap(trials, self._earlier)
        worst = [asdict(token) for token in WorstRows.of(batch).tokens(trainer._tokenizer)]
        return replace(diagnosis, profile=gap_profile(batch) | {"worst_tokens": worst}), earlier

    def _on_all_ranks(self, step: int, experiment: Callable[[], T | None]) -> list[T]:
        with own_randomness(self._ranks.device, seed=step):
            results, error = self._ranks.attempt(experiment)
        if error:
            self._monitor.switch_off("experiments", error)
        return [result for result in results if result is not None]


def reference_rounding(trainer: TRLTrainer) -> float:
    """The largest gap that rounding can make between the policy and an equal reference."""
    models = [model for model in (trainer.model, trainer.ref_model) if model is not None]
    return noise_floor(max(rounding_of(model, trainer.accelerator) for model in models))


def _rounds_as_its_reference(trainer: TRLTrainer) -> bool:
    """With the same kernels and dtypes, equal weights give equal log-probs for the same rows, even in 16 bits."""
    policy: Any = trainer.model
    if trainer.ref_model is None:  # A fresh LoRA adds exact zeros, and a copy of one adds the same.
        adapters = getattr(policy, "peft_config", {}).values()
        is_lora = all(each.peft_type == "LORA" and not each.use_dora for each in adapters)
        return is_lora and len({each.dtype for name, each in policy.named_parameters() if "lora_" in name}) <= 1

    def arithmetic(model: Any) -> list[Any]:
        dtypes = [tensor.dtype for tensor in (*model.parameters(), *model.buffers())]
        layers = [type(module).__name__ for module in model.modules()]
        return [dtypes, layers, model.config._attn_implementation, getattr(model, "use_kernels", False)]

    has_own_kernels = trainer.args.use_liger_kernel or trainer.args.torch_compile
    return not has_own_kernels and arithmetic(policy) == arithmetic(trainer.accelerator.unwrap_model(trainer.ref_model))


def _telling_rows(batch: Batch) -> Batch:
    return scoring.select(batch, telling_numbers(batch))


def run_trials(
    trainer: TRLTrainer,
    batch: Batch,
    agreed_rows: Batch | None,
    settings: SamplerCapture | VllmSettings | None,
    given_prompts: Mapping[tuple[int, int], Any],
    rounded_to: Sequence[torch.dtype],
) -> Trials | None:
    """`agreed_rows` are from when the sampler last agreed. `settings` are the sampler's, where they are known."""
    rows = batches.moved_to(_telling_rows(batch), trainer.accelerator.device)
    vocabulary = trainer.model.config.get_text_config().vocab_size
    chosen = _thinned(compared_mask(rows), max(min(_MOST_TOKENS, _MOST_LOGITS // vocabulary) // PROBED_ROWS, 4))
    with in_mode(trainer.model, training=True):
        first, second = scoring.score(trainer, rows), scoring.score(trainer, rows)
    with in_mode(trainer.model, training=False), trainer._sharing.paused():
        in_eval = scoring.score(trainer, rows)
        drift = None if agreed_rows is None else _drift(trainer, agreed_rows)
        rounded = [_with_rounded_weights(trainer, rows, dtype)[chosen] for dtype in rounded_to]
        places = _places(trainer, rows, chosen, given_prompts)
        bare = rows | {"prompt_mask": _without_leading_pads(rows, trainer._tokenizer)} if trainer.rollout_func else rows
        logits, contexts, misread = _score_alone(trainer, bare, chosen)
    if not chosen.any():
        return None

    seen = torch.zeros_like(logits, dtype=torch.bool)
    for index, context in enumerate(contexts):
        seen[index, context] = True
    if "sampling_mask" in rows:  # Both vLLM and the trainer normalise over the candidates alone.
        candidates = torch.zeros(len(logits), logits.size(1) + 1, dtype=torch.bool, device=logits.device)
        candidates.scatter_(1, rows["sampling_mask"][chosen] + 1, True)
        logits = logits.masked_fill(~candidates[:, 1:], -1e4)
    neighbours = shifted_by_one(rows[SAMPLER_LOGPS], compared_mask(rows))
    chains = None if settings is None else _processors(settings, rows, chosen, contexts)
    request = None
    if chains is not None and isinstance(settings, VllmSettings):
        request = Request(chains, settings.logprobs_mode, was_sent=trainer.rollout_func is None)
    return Trials(
        data=Observations(logits, seen, rows["completion_ids"][chosen], rows[SAMPLER_LOGPS][chosen]),
        temperature=trainer.args.temperature,
        in_loss=rows[TRAINER_LOGPS][chosen],
        train_mode=(first[chosen], second[chosen]),
        eval_mode=in_eval[chosen],
        left_padded=(bare["prompt_mask"][:, :1] == 0).expand_as(chosen)[chosen],
        pads_in_prompts=not torch.equal(bare["prompt_mask"], rows["prompt_mask"]),
        contexts=contexts,
        rounding=rounding_of(trainer.model, trainer.accelerator),
        with_rounded_weights=rounded,
        processors=None if request else chains,
        request=request,
        neighbours={offset: logps[chosen] for offset, logps in neighbours.items()},
        misread=misread,
        drift=drift,
        places=places,
        repeatable=_is_repeatable(batch),
    )


def _places(trainer: TRLTrainer, rows: Batch, chosen: Tensor, given_prompts: Mapping[tuple[int, int], Any]) -> Places:
    """`given_prompts` are the rows' own, by the hashes of the prompt and the completion that came back."""
    lengths = rows["prompt_mask"].sum(dim=1, keepdim=True).expand_as(chosen)[chosen]
    places = Places(turn_numbers(batches.loss_mask(rows))[chosen], lengths)
    if trainer.rollout_func is None or trainer._is_vlm or trainer.environment_factories:
        return places
    returned = batches.without_padding(rows, "prompt")
    completions = batches.without_padding(rows, "completion")
    keys = zip(map(hash_of, returned), map(hash_of, completions), strict=True)
    given = [_tokenized(trainer, given_prompts.get(key)) or ids for key, ids in zip(keys, returned, strict=True)]
    prompts = batches.moved_to(batches.padded_prompts(given, trainer._pad_id), chosen.device)
    logps = scoring.score(trainer, rows | prompts)[chosen]
    common = [shared_length(*pair) for pair in zip(given, returned, strict=True) if pair[0] != pair[1]]
    if not common:
        return places
    return replace(places, given_length=max(map(len, given)), given_logps=logps, differs_from=min(common))


def _tokenized(trainer: TRLTrainer, prompt: Any) -> list[int] | None:
    try:
        return None if prompt is None else list(trainer._tokenize_prompts([prompt])[0][0])
    except Exception:  # Rollout code may take prompts that the chat template cannot render.
        return None


def _without_leading_pads(rows: Batch, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    leading = (rows["prompt_ids"] == tokenizer.pad_token_id).long().cumprod(dim=1).bool()
    leading[:, -1] = False
    if tokenizer.pad_token_id == tokenizer.bos_token_id and (leading & rows["prompt_mask"].bool()).any(dim=1).all():
        leading = leading & leading.roll(-1, dims=1)  # Every prompt starts with one, so the last is its BOS.
    return rows["prompt_mask"].masked_fill(leading, 0)


def _thinned(mask: Tensor, most: int) -> Tensor:
    """At most `most` tokens of each row, evenly spread."""
    stride = (mask.sum(dim=1, keepdim=True) + most - 1) // most
    return mask & ((mask.cumsum(dim=1) - 1) % stride.clamp(min=1) == 0)


def _score_alone(trainer: TRLTrainer, rows: Batch, chosen: Tensor) -> tuple[Tensor, list[Tensor], dict[int, Tensor]]:
    """With no padding: the logits and context of each chosen token, and its log-prob under the logits next to those."""
    logits, contexts = [], []
    misread: dict[int, list[Tensor]] = {-1: [], 1: []}
    for number in range(len(chosen)):
        row = scoring.select(rows, [number])
        real = torch.cat([row["prompt_mask"], row["completion_mask"]], dim=1)[0].bool()
        ids = torch.cat([row["prompt_ids"], row["completion_ids"]], dim=1)[:, real]
        places = chosen[number].nonzero()[:, 0] + row["prompt_mask"].sum()
        # The last layers may be on another device than the ids, and only an index on the CPU suits any.
        wanted = torch.cat([places - 1, (places - 2).clamp(min=0), places, places.new_zeros(1)]).cpu()
        extra = {key: value for key, value in scoring.extra_inputs(row).items() if key not in _NOT_MODEL_INPUTS}
        extra = {key: value[:, real] if key.endswith("token_type_ids") else value for key, value in extra.items()}
        if "images" in extra:
            extra |= trainer._get_image_inputs(extra.pop("images"), ids)
        with trainer.accelerator.autocast():
            kept = trainer.model(
                input_ids=ids, attention_mask=torch.ones_like(ids), logits_to_keep=wanted, use_cache=False, **extra
            ).logits[0]
        if len(kept) != len(wanted):  # The model does not know `logits_to_keep`.
            kept = kept[wanted]
        own, before, after = kept[:-1].float().to(ids.device).view(3, len(places), kept.size(1))
        logits.append(own.clone())
        contexts += [ids[0, :place] for place in places.tolist()]
        for offset, scores in ((-1, before), (1, after)):
            logps = (scores / trainer.args.temperature).log_softmax(dim=1)
            misread[offset].append(logps.gather(1, ids[0, places, None])[:, 0])
    return torch.cat(logits), contexts, {offset: torch.cat(parts) for offset, parts in misread.items()}


def _processors(
    settings: SamplerCapture | VllmSettings, rows: Batch, chosen: Tensor, contexts: list[Tensor]
) -> list[Any]:
    """Each turn was one call of the sampler, and some processors count from where that call began."""
    mask = batches.loss_mask(rows).tolist()
    chains: dict[tuple[int, int], Any] = {}
    by_token = []
    for (row, position), context in zip(chosen.nonzero().tolist(), contexts, strict=True):
        start = position
        while start and mask[row][start - 1]:
            start -= 1
        if (row, start) not in chains:
            chains[row, start] = settings.processors_after(context[: len(context) - (position - start)])
        by_token.append(chains[row, start])
    return by_token


def _with_rounded_weights(trainer: TRLTrainer, rows: Batch, dtype: torch.dtype) -> Tensor:
    """It takes a copy of the trained weights, so the model's own are never written to."""
    trained = {name: each for name, each in trainer.model.named_parameters() if each.requires_grad}
    rounded = {name: each.to(dtype).to(each.dtype) for name, each in trained.items()}
    return scoring.score(trainer, rows, lambda **inputs: functional_call(trainer.model, rounded, (), inputs))


def _drift(trainer: TRLTrainer, agreed_rows: Batch) -> float:
    rows = batches.moved_to(agreed_rows, trainer.accelerator.device)
    return distance(scoring.score(trainer, rows)[compared_mask(rows)], rows[TRAINER_LOGPS][compared_mask(rows)])


def _is_repeatable(batch: Batch) -> bool:
    """An older policy gives one log-prob to one token after one context. Noise does not."""
    differences = (batch[SAMPLER_LOGPS] - batch[TRAINER_LOGPS]).masked_fill(~compared_mask(batch), math.nan)
    tolerance = 1e-3 + 0.1 * float(differences.abs().nanmean())
    first_seen: dict[tuple[int, ...], float] = {}
    disagreements = []
    starts = torch.cat([batch["prompt_ids"], batch["completion_ids"][:, :1]], dim=1).tolist()
    for start, logp in zip(map(tuple, starts), batch[SAMPLER_LOGPS][:, 0].tolist(), strict=True):
        if start in first_seen:
            disagreements.append(abs(first_seen[start] - logp) > tolerance)
        first_seen.setdefault(start, logp)
    # With no such pair, nothing speaks against it. One pair of two may agree by chance.
    return not disagreements or sum(disagreements) < len(disagreements) / 2
