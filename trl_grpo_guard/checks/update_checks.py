"""Checks on the reference model and on what the optimizer did."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord, Update
from .base import Fatal, NotChecked, Outcome, Passed, check

_MOST_ROUNDED_AWAY, _ALL_BUT_FROZEN = 1 / 3, 0.05  # shares of the weights that an update changes
_STEPS_TO_CLIMB = 30  # for adaptive_learning_rate
_IN_A_ROW = 3
_MOVED_BETWEEN_STEPS = 2  # times as far as in the update before
_TO_MATCH_THE_REFERENCE = {
    "model": "TRL loads the reference from disk, so set reference_from_policy=True.",
    "sharded model": "TRL loads the reference from disk, so save the policy, and pass its folder as the model.",
    "adapter off": "the adapter changes the model from the start, and the reference is the model without it. Call "
    "peft.get_peft_model yourself and pass the result in place of peft_config: TRL then keeps a copy as the reference.",
}


def measure(history: History, record: StepRecord) -> None:
    update, logged = record.update, record.logged
    if record.reference_gap is not None:
        history.notes["reference was compared"] = True
    if not history.has(Evidence.MODEL):
        history.add("non-finite", None if logged.grad_norm is None else float(not math.isfinite(logged.grad_norm)), 1)
    # An empty batch says nothing about the gradients.
    elif update is not None and not update.gradient_not_checked and (update.non_finite or not update.skipped):
        history.add("non-finite", float(update.non_finite), 1)
    if logged.grad_norm == 0:
        history.add("log chance of no advantages", math.log(_chance_of_no_advantages(history, record)), 1)
    if update is not None and update.changed_share is not None:
        history.add("changed share", update.changed_share, 1)
        record.metrics["update/changed_share"] = update.changed_share
    if update is not None and update.moved_between > _MOVED_BETWEEN_STEPS:
        history.add("moved between steps", update.moved_between)


@check("reference", Evidence.MODEL)
def reference(history: History) -> Iterator[Outcome]:
    record, facts = history.latest, history.facts
    if record.reference_changed:
        kls = history["kl"].tail(2)
        jump = f", and the KL went from {kls[0]:.2g} to {kls[1]:.2g}" if len(kls) == 2 else ""
        yield Finding(
            "reference.mismatch",
            "warning",
            history.step,
            "The reference model is not the one that the run had before it was resumed.",
            {"summary": f"checkpoints do not hold the reference, so one that was synced is lost{jump}."},
            "with sync_ref_model, pass the checkpoint's folder as the model too, so that the reference starts from "
            "there. Otherwise give the trainer the model that the run started with.",
        )
    elif record.reference_gap is None:
        if "reference was compared" not in history.notes:
            why = facts.blind_spot or "it can only be compared before the first update"
            yield NotChecked(why if facts.objective.beta else "beta is 0")
    elif (gap := record.reference_gap[0]) <= record.reference_gap[1]:
        yield Passed(f"it matched the policy before the first update (gap {gap:.2g})")
    else:
        yield Finding(
            "reference.mismatch",
            "warning",
            history.step,
            "The reference model differs from the policy before any update, so the KL term pulls toward another model.",
            {"summary": f"in eval mode their log-probs differ by {gap:.2g} on average.", "gap": gap},
            _TO_MATCH_THE_REFERENCE[facts.reference],
        )


@check("updates")
def non_finite_update(history: History) -> Iterator[Outcome]:
    update, series = history.latest.update, history["non-finite"]
    in_a_row = min(series.streak(bool).points, history.step - history.resumed_at)
    if not history.has(Evidence.MODEL):
        if series.latest == 0:
            yield Passed()
        elif in_a_row >= (1 if history.final else _IN_A_ROW):  # An fp16 scaler overflows now and then by design.
            yield Finding(
                "update.non_finite",
                "error" if in_a_row >= 2 * _IN_A_ROW else "warning",
                history.step,
                "The gradient is not finite, so updates are being skipped or the weights are spoiled.",
                {"summary": f"the latest {in_a_row} logged gradient norms were inf or NaN."},
                "go back to a checkpoint from before, and lower learning_rate. In fp16, use bf16 instead.",
            )
    elif update is not None and update.non_finite_weights and not update.non_finite:
        yield _spoiled_weights(history, update.non_finite_weights)
    elif update is None or update.gradient_not_checked:
        yield NotChecked(update.gradient_not_checked if update else "no update was made")
    elif update.non_finite:
        yield _spoiled_gradient(history, update, in_a_row)
    elif not update.skipped:
        yield Passed()


@check("updates")
def no_gradient(history: History) -> Iterator[Outcome]:
    norms, update = history["grad_norm"], history.latest.update
    if update is not None and update.trainable == 0:
        proof = "no parameter of the model has requires_grad."
    elif norms.latest == 0:
        log_chance = (
            history["log chance of no advantages"].between(norms.streak(lambda norm: norm == 0).since - 1).total
        )
        if math.exp(log_chance) >= (2e-9 if norms.highest > 0 else 0.15 if history.final else 2e-3):
            return
        proof = "rewards differed within groups, and the gradient norm was exactly 0."
    else:
        yield from [Passed()] if norms.count else []
        return
    yield Finding(
        "update.no_gradient",
        "error",
        history.step,
        "The gradient is 0 although there is something to learn, so the model cannot change.",
        {"summary": proof},
        "load an adapter with is_trainable=True. Otherwise look for frozen parameters, a detach() in the loss, or a "
        "mask or an importance weight that is 0 everywhere.",
    )


@check("updates")
def update_effect(history: History) -> Iterator[Outcome]:
    def finding(why: str, proof: str, fix: str, **evidence: float) -> Finding:
        message = f"{why}, so the weights stand still."
        return Finding("update.no_effect", "warning", history.step, message, {"summary": proof, **evidence}, fix)

    update, rates = history.latest.update, history["learning_rate"]
    at_zero = rates.streak(lambda rate: rate == 0).points
    # A warm-up starts at 0, and a decay ends there.
    if at_zero >= _IN_A_ROW or (history.final and at_zero == rates.count > 1):
        fix = "set learning_rate above 0. After a resume, the restored schedule may have run out."
        yield finding("The learning rate is 0", f"it has been for {at_zero} logged steps.", fix)
    elif update is not None and update.trainable and update.optimized == 0:
        proof = f"none of the {update.trainable:,} trainable tensors is among its parameters."
        fix = "build the optimizer after the adapter has wrapped the model, or let the trainer build it."
        yield finding("The optimizer holds other parameters than those being trained", proof, fix)
    elif update is None or update.changed_share is None:
        if update is None or rates.tail(2)[:1] == [0]:
            yield Passed()
    elif (share := history["changed share"].median(5)) >= _MOST_ROUNDED_AWAY:
        yield Passed(f"an update changed {share:.0%} of the weights sampled")
    elif not history.facts.settings.adaptive_learning_rate or history.step > _STEPS_TO_CLIMB:
        proof = f"{share:.1%} of the sampled weights with a gradient changed."
        fix = (
            "keep the weights in float32, or raise learning_rate. Under continuous batching, bf16=True and fp16=True "
            "make TRL cast all weights to 16 bits, so set them or use_transformers_continuous_batching to False."
            if history.facts.sampler == "continuous batching"
            else "keep the weights in float32 (bf16=True still computes in 16 bits), train a LoRA adapter, or raise "
            "learning_rate."
        )
        rounded = finding("Updates are rounded away", proof, fix, changed_share=share)
        if share >= _ALL_BUT_FROZEN:
            # The small weights still move, and may be enough. Whether they are is for `progress.slow` to say.
            rounded = replace(rounded, message="Most of each update is rounded away.", severity="info")
        yield rounded


@check("updates", Evidence.MODEL)
def interference(history: History) -> Iterator[Outcome]:
    """Between two steps the gradient should be cleared, and the weights should be left alone."""
    if (update := history.latest.update) is None:
        return
    # Neither clears: a callback that does this every hundred steps is quiet in between.
    if update.had_old_gradient:
        message = "The gradient of the step before was still there, so each update repeats all earlier ones."
        fix = "look for an override of zero_grad, in the model or a wrapper."
        evidence = {"summary": "it was not 0 when this step began."}
        yield Finding("update.interference", "warning", history.step, message, evidence, fix, "gradient")
    if update.moved_between > _MOVED_BETWEEN_STEPS:
        yield Finding(
            "update.interference",
            "warning" if history["moved between steps"].count >= _IN_A_ROW else "info",  # Once or twice may be meant.
            history.step,
            "Something other than the optimizer changed the weights between two steps.",
            {"summary": f"they moved {update.moved_between:.2g} times as far as in the update before."},
            "look for a callback that loads or averages weights. A copy made with state_dict() shares its memory with "
            "the model, so it restores nothing unless it is cloned.",
            subject="weights",
        )


def _chance_of_no_advantages(history: History, record: StepRecord) -> float:
    logged, loss = record.logged, record.loss
    if history.has(Evidence.MODEL):
        return 0.1 if loss is not None and loss.has_advantages and not loss.clipped else 1.0
    tied = logged.tied if logged.tied is not None else 0.5 if logged.reward_std else 1.0
    # A trainer may mask what is cut off, and it logs the norm of one step beside the means of many.
    if tied >= 1 or (logged.truncated or 0) > 0.9 or record.run.objective.scales_by_batch:
        return 1.0
    return max(0.1, tied * (logged.steps > 1), logged.truncated or 0)


def _spoiled_weights(history: History, share: float) -> Outcome:
    finding = Finding(
        "update.non_finite",
        "error",
        history.step,
        "The update left weights that are inf or NaN, although the gradient was finite.",
        {"summary": f"{share * 100:.3g}% of the trained weights are.", "share": share},
        "keep the weights in float32 or bf16: in fp16, Adam's epsilon rounds to 0. Otherwise lower learning_rate.",
        subject="weights",
    )
    return Fatal(finding) if history.facts.settings.skip_non_finite else finding


def _spoiled_gradient(history: History, update: Update, in_a_row: int) -> Outcome:
    gave_up = update.skipped and in_a_row >= history.facts.settings.max_skipped_updates
    if gave_up:
        message = f"The gradient was not finite {in_a_row} times in a row, so the run saves and stops."
    elif update.skipped:
        message = "The gradient was not finite. The update was skipped, and weights and optimizer are untouched."
    else:
        message = "The gradient was not finite, and with skip_non_finite=False it was applied."
    finding = Finding(
        "update.non_finite",
        "warning" if update.skipped and not gave_up else "error",
        history.step,
        message,
        {
            "summary": f"the batch is saved in {update.saved_batch}." if update.saved_batch else "see earlier batches.",
            "batch": update.saved_batch,
            "in_a_row": in_a_row,
        },
        "look in the batch for extreme advantages or log-probs. Lower learning_rate, or set kl_clamp.",
    )
    return Fatal(finding) if gave_up else finding
