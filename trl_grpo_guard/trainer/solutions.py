"""Puts solutions through TRL in place of samples, and trains on them.

TRL renders the prompt, resets the environment, runs the tools and calls the rewards, all as for a rollout. So a
solution is taught with the replies that the tools give today, and only if the reward passes it.
"""

import copy
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from trl import GRPOTrainer

from ..doctor.probes import read_solution, text_of
from ..monitor.records import RunFacts
from ..monitor.rollouts import as_sample
from ..monitor.text import private
from ..routing import batches
from ..routing.batches import Batch
from ..routing.groups import success_column, weighted_total
from ..routing.stages import Row
from ..routing.teaching import ScoredSolution
from . import compat, scoring
from .compat import TRLTrainer, patched
from .distributed import Ranks
from .rollouts import Trace, without_logging

if TYPE_CHECKING:
    from .observer import Observer

Message = dict[str, Any]
_NOT_OF_A_SOLUTION = ("advantages", "old_per_token_logps", "ref_per_token_logps")


class Turn(NamedTuple):
    """What the model is to write in one go, and the replies that stand before it in the solution."""

    replies: list[int]
    ids: list[int]


class SolutionScorer:
    """Scores the solutions that a `Teacher` chooses, in environments of its own."""

    def __init__(self, trainer: TRLTrainer, facts: RunFacts, ranks: Ranks) -> None:
        self._trainer = trainer
        self._facts = facts
        self._ranks = ranks
        self._environments: dict[Any, list[Any]] = {}

    def score(self, rows: list[Row]) -> tuple[Batch, list[ScoredSolution]]:
        """Take all ranks' rows. Return this rank's batch, and all ranks' solutions."""
        batch, solutions, has_raised = self._score_together(rows)
        for_each_rank = len(rows) // self._ranks.count
        if not has_raised or for_each_rank == 1:
            return batch, solutions
        # A reward that raises on one row has scored none. So each rank puts its rows through one by one.
        singles = []
        for row in range(for_each_rank):
            single, solutions[row::for_each_rank], _ = self._score_together(rows[row::for_each_rank])
            singles.append(single)
        return batches.concatenate(singles, self._trainer._pad_id), solutions

    def _score_together(self, rows: list[Row]) -> tuple[Batch, list[ScoredSolution], bool]:
        """Also return whether a reward raised on any rank."""
        trainer, mine = self._trainer, self._ranks.my_part(len(rows))
        script = Script(trainer, rows[mine], str(self._facts.settings.solution_column))
        errors: list[str] = []
        trace = Trace(skip_scoring=True, errors=errors)
        with (
            without_logging(trainer, len(rows), self._environments),
            patched(trainer, _generate_single_turn=script.next_turn, num_generations=1),
            patched(trainer, use_vllm=False, rollout_func=None, mask_truncated_completions=False),
            # TRL would print a row that no reward scores, and the console may go to a tracker.
            patched(logging.getLogger(GRPOTrainer.__module__), disabled=True),
        ):
            batch = trainer._roll_out(trainer.data_collator(copy.deepcopy(rows[mine])), trace)
            prompts = trainer._latest_logs("prompt", len(rows))
            completions = trainer._latest_logs("completion", len(rows))
        trainer.model.train()  # A reward function may have left it otherwise.

        batch = {key: value for key, value in batch.items() if key not in _NOT_OF_A_SOLUTION}
        if not trainer.tools:
            batch["tool_mask"] = script.own_tokens(batch["completion_mask"])
        raised = f"made a reward raise {private(errors[0].strip().splitlines()[-1][:200])}" if errors else ""
        lengths = batches.loss_mask(batch).sum(dim=1).tolist()
        by_rank = self._ranks.objects((script.faults, lengths, raised))
        lengths = [length for _, of_a_rank, _ in by_rank for length in of_a_rank]
        faults = [fault or raised for of_a_rank, _, raised in by_rank for fault in of_a_rank]

        assert trace.rewards is not None
        rewards = trace.rewards[:, 0]
        column = success_column(self._facts.settings, self._facts.reward_names)
        scores = weighted_total(rewards, self._facts.reward_weights) if column is None else rewards[:, column]
        solutions = [
            ScoredSolution(score, length, fault, as_sample(prompt, completion, reward=float(score)))
            for score, length, fault, prompt, completion in zip(
                scores, lengths, faults, prompts, completions, strict=True
            )
        ]
        return batch, solutions, any(raised for _, _, raised in by_rank)


class Script:
    """Stands in for the sampler. Without tools of TRL's to reply, a solution's own replies are kept.

    Attributes:
        faults: For each row, why its solution cannot be taught, or "".
    """

    def __init__(self, trainer: TRLTrainer, rows: Sequence[Row], column: str) -> None:
        self._trainer = trainer
        self._longest = trainer.max_completion_length
        self._solutions: list[list[Turn]] = [[] for _ in rows]
        self.faults = [""] * len(rows)
        for index, row in enumerate(rows):
            try:
                self._solutions[index] = turns_of(trainer, row, column)
            except Exception as error:  # A chat template can raise anything, and one bad row must not end the run.
                self.faults[index] = f"cannot be read: {private(str(error)[:200])}"
        self._written: dict[int, list[int]] = {}  # by row, all tokens so far, of those that took the latest turn
        self._turn = 0
        self._prompt_lengths: list[int] = []

    def next_turn(self, prompt_ids: list[list[int]], *_: Any, **__: Any) -> tuple[Any, ...]:
        """As `_generate_single_turn`. After the first turn, TRL passes on only the rows that called a tool."""
        if self._turn:
            rows = self._rows_that_go_on(prompt_ids)
        else:
            rows = list(range(len(prompt_ids)))
            self._prompt_lengths = [len(ids) for ids in prompt_ids]
        completions = []
        self._written = {}
        for row, before in zip(rows, prompt_ids, strict=True):
            ids = self._ids(row)
            self._written[row] = [*before, *ids]
            if self._longest and len(self._written[row]) - self._prompt_lengths[row] > self._longest:
                self.faults[row] = f"is longer than max_completion_length={self._longest}"
            completions.append(ids[: self._longest])
        self._turn += 1
        return compat.as_a_turn(completions)

    def own_tokens(self, completion_mask: Tensor) -> Tensor:
        """Return the `tool_mask` of solutions that kept their own replies."""
        mask = torch.ones_like(completion_mask)
        for row, turns in enumerate(self._solutions):
            start = 0
            for turn in turns:
                mask[row, start : start + len(turn.replies)] = 0
                start += len(turn.replies) + len(turn.ids)
        return mask

    def _ids(self, row: int) -> list[int]:
        turns = self._solutions[row]
        if self._turn >= len(turns):  # It ends with a call, so the model is to stop once that is answered.
            return turns[-1].ids[-1:] if turns else self._trainer.eos_token_ids[:1]
        if self._trainer.tools:
            return list(turns[self._turn].ids)
        return [token for turn in turns for token in turn.replies + turn.ids]

    def _rows_that_go_on(self, prompt_ids: list[list[int]]) -> list[int]:
        waiting = iter(self._written.items())  # TRL keeps them in order.
        return [next(row for row, written in waiting if ids[: len(written)] == written) for ids in prompt_ids]


def turns_of(trainer: TRLTrainer, row: Row, column: str) -> list[Turn]:
    """Return the tokens of the row's solution, as the model would have to write them."""
    messages = as_messages(row[column])
    if isinstance(row.get("prompt"), str):
        if len(messages) > 1 or messages[0].get("tool_calls"):
            raise ValueError("it has several messages or a tool call, and the prompt is no chat")
        return [Turn([], _until_it_stops(trainer, text_of(messages), trainer.eos_token_ids[0]))]

    turns: list[Turn] = []
    rendered = ""  # up to the end of the latest turn
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before = _rendered(trainer, messages[:index], add_generation_prompt=True)
        after = _rendered(trainer, messages[: index + 1], add_generation_prompt=False)
        text = _beyond(before, after)
        content = text_of([message])
        # Some templates drop or rewrite the thoughts in a message, or open them in the generation prompt.
        if not message.get("tool_calls") and not (after.startswith(before) and content.strip() in text):
            text = content
        stops = [token for token in _tokens(trainer, after) if token in trainer.eos_token_ids]
        replies = _tokens(trainer, _beyond(rendered, before)) if turns else []
        turns.append(Turn(replies, _until_it_stops(trainer, text, stops[-1] if stops else trainer.eos_token_ids[0])))
        rendered = after.rstrip()
    return turns


def as_messages(value: Any) -> list[Message]:
    """Read a cell of the solution column: text, a number, a message or a list of them, which may be in JSON."""
    messages = value
    if isinstance(value, str) and value.lstrip().startswith("["):  # as a CSV file holds them
        with suppress(ValueError):
            messages = json.loads(value)
    if isinstance(messages, Mapping):
        messages = [messages]
    is_chat = isinstance(messages, list) and messages and all(isinstance(m, Mapping) and "role" in m for m in messages)
    if not is_chat:
        solution = read_solution(value)
        if solution is None:
            raise ValueError("it is empty")
        return [{"role": "assistant", "content": solution.text}]
    if messages[0]["role"] != "assistant":
        raise ValueError("its first message is not the assistant's. Leave the prompt out of it")
    messages = [{"content": ""} | _without_none(message) for message in messages]
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            function["arguments"] = json.loads(arguments) if isinstance(arguments, str) else arguments
    return messages


def _without_none(value: Any) -> Any:
    """Arrow gives every message and every call the keys of all the others, filled with None."""
    if isinstance(value, Mapping):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value


def _rendered(trainer: TRLTrainer, messages: list[Message], add_generation_prompt: bool) -> str:
    """A turn's text does not depend on the prompt, which an environment may not even have made yet."""
    chat: list[Message] = [{"role": "user", "content": "?"}, *copy.deepcopy(messages)]
    for message in chat:
        if trainer._is_vlm and isinstance(message["content"], str):  # Their templates want a list of parts.
            message["content"] = [{"type": "text", "text": message["content"]}]
    processor: Any = trainer.processing_class
    options: Any = trainer.chat_template_kwargs
    return processor.apply_chat_template(
        chat,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        chat_template=trainer.chat_template,
        **options,
    )


def _beyond(start: str, text: str) -> str:
    """Return `text` from where it first differs from `start`."""
    return text[batches.shared_length(list(map(ord, start)), list(map(ord, text))) :]


def _tokens(trainer: TRLTrainer, text: str) -> list[int]:
    return trainer._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _until_it_stops(trainer: TRLTrainer, text: str, stop: int) -> list[int]:
    ids = [*_tokens(trainer, text), stop]
    return ids[: 1 + next(place for place, token in enumerate(ids) if token in trainer.eos_token_ids)]


def solution_loss(trainer: TRLTrainer, observer: "Observer", model: torch.nn.Module, batch: Batch) -> Tensor:
    """Return the loss of a micro-batch of solutions. As in TRL, a step takes the mean over its generations."""
    logps = scoring.log_probs(trainer, batch, model)
    observer.tally.micro_batches.append(batch | {batches.TRAINER_LOGPS: logps.detach().float()})
    by_row = torch.where(batches.loss_mask(batch), logps, 0.0).sum(dim=1)
    if observer.teacher is not None and batches.IS_REHEARSED not in batch:
        observer.teacher.note_log_probs(batch, by_row)
    loss = -by_row.sum() * batch[batches.SOLUTION_WEIGHT]
    return loss * (trainer.args.steps_per_generation or 1) / trainer.current_gradient_accumulation_steps


def accumulate_gradient(trainer: TRLTrainer, observer: "Observer", solutions: Batch) -> None:
    """Add the solutions' gradient to that of the step under way.

    They get passes of their own. Among the rollouts they would enlarge a micro-batch, enter TRL's ratios and metrics,
    and under vLLM be held to the tokens that it could have sampled.
    """
    accelerator, size = trainer.accelerator, trainer.args.per_device_train_batch_size
    rows = range(len(solutions["prompt_ids"]))
    weight = {batches.SOLUTION_WEIGHT: solutions[batches.SOLUTION_WEIGHT]}
    for start in rows[::size]:
        part = scoring.select(solutions, rows[start : start + size]) | weight
        with trainer.compute_loss_context_manager():
            loss = solution_loss(trainer, observer, trainer.model_wrapped, part)
        # DeepSpeed would take this for the last micro-batch of the step, and update.
        with patched(accelerator.gradient_state, sync_gradients=False):
            accelerator.backward(loss, **({"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}))
