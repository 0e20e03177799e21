"""Mends the faults that can be proved and have one right answer: dropout, left padding and a wrong reference.

Each has a setting. `True` applies the repair, `False` keeps stock TRL's behaviour, and by default a proof decides.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..monitor.catalogue import wording
from ..monitor.errors import InputError
from ..monitor.findings import Finding, FindingLog, make_finding
from ..monitor.records import Cause
from ..ratio.rounding import noise_floor
from .compat import TRLTrainer, cannot_work
from .distributed import Ranks, own_randomness
from .scoring import draws_random_numbers, in_mode, rounding_of
from .weights import fingerprint, has_weights_of, same_but_for_rounding

DROPOUT, POSITIONS, REFERENCE = "disable_all_dropout", "score_with_positions", "reference_from_policy"
_CODES = {DROPOUT: "ratio.dropout", POSITIONS: "ratio.padding", REFERENCE: "reference.mismatch"}
_RATE = re.compile("dropout|layerdrop|jitter")
_PROBE_TOKENS = 8
_CLEAR_FACTOR = 4  # Made-up tokens round worse than real ones. What this misses, the audit of a real batch proves.


class Repairs:
    """Every rank calls each method and makes the same repairs. They last for as long as the trainer does.

    Attributes:
        made: The settings that were switched on because their fault was proved.
    """

    def __init__(self, trainer: TRLTrainer, adds_the_adapter: bool) -> None:
        """Make the repairs that the user asked for. With `adds_the_adapter`, TRL was given a `peft_config`."""
        self._adds_the_adapter = adds_the_adapter
        self._trainer = trainer
        self._ranks = Ranks(trainer.accelerator)
        self._asked = {name: getattr(trainer._settings, name) for name in _CODES}
        self.made: list[str] = []
        asked_of_the_reference = [name for name in (POSITIONS, REFERENCE) if self._asked[name]]
        if not hasattr(trainer, "ref_model"):
            if asked_of_the_reference:
                raise cannot_work(asked_of_the_reference, "this trainer has no ref_model")
            self._asked |= {POSITIONS: False, REFERENCE: False}
        # An earlier trainer has mended this model, as when a notebook's cell is run again.
        if _counts_real_tokens(trainer.model):
            self._make(POSITIONS)
        if self._asked[REFERENCE] is None and trainer._settings.beta_is_chosen and self._can_copy_the_policy:
            self._copy_the_policy()
        for name, is_asked in self._asked.items():
            if is_asked:
                self._apply(name)
        self._reference_as_built = self._reference_identity()

    def before_loading(self, checkpoint: Path | None, stored: Collection[str] | None) -> None:
        """Mend the reference while the policy is still the one that the user passed in.

        Args:
            checkpoint: The one that is about to be loaded.
            stored: The repairs that it names. `None` if it is of stock TRL or of an earlier release.
        """
        if not (self._is_left_to_us(REFERENCE) and self._can_copy_the_policy):
            return
        if stored is not None:
            is_needed = REFERENCE in stored
        else:
            # Some scripts load the checkpoint into the model themselves, and then the reference is right as it is.
            is_needed = self._reference_differs() and not has_weights_of(self._trainer.model, checkpoint)
        if any(self._ranks.objects(is_needed)):
            self._make(REFERENCE)

    def would_mend_the_reference(self) -> bool:
        """At the start of a new run. Only `train` knows whether it is one, so only `train` copies the policy."""
        is_mendable = self._is_left_to_us(REFERENCE) and self._can_copy_the_policy
        return is_mendable and any(self._ranks.objects(self._reference_differs()))

    def before_sampling(self, stored: Collection[str] = ()) -> None:
        """Try the model on a few made-up tokens, once it is ready to run. Most models need no such pass."""
        for name, is_proved in ((DROPOUT, self._draws_random_numbers), (POSITIONS, self._padding_moves_positions)):
            if self._is_left_to_us(name) and (name in stored or any(self._ranks.objects(is_proved()))):
                self._make(name)

    def mend(self, causes: Collection[Cause]) -> bool:
        """Repair what the audit of a real batch has proved and no probe showed. Return whether anything changed."""
        count, model = len(self.made), self._trainer.model
        for cause in causes:
            if cause.code == _CODES[DROPOUT] and self._is_left_to_us(DROPOUT) and _has_dropout(model):
                self._make(DROPOUT)
            is_of_the_model = cause.code == _CODES[POSITIONS] and not cause.details["in_prompt_ids"]
            if is_of_the_model and self._is_left_to_us(POSITIONS):
                self._make(POSITIONS)
        return len(self.made) > count

    def refuse_wrong_reference(self, gap: float, kind: str) -> None:
        """For a gap that is still there at the first batch. `kind` is `RunFacts.reference`."""
        if self._is_left_to_us(REFERENCE) or REFERENCE in self.made:
            advice = wording(_CODES[REFERENCE], "sharded model" if kind == "model" else kind)["fix"]
            raise InputError(
                f"The reference model differs from the policy before any update (their log-probs by {gap:.2g}), and "
                f"the guard cannot mend that here, so no update was made: {advice} If the KL term is meant to pull "
                f"toward that other model, set {REFERENCE}=False in GuardedGRPOConfig."
            )

    def say_once(self, log: FindingLog, step: int) -> None:
        """Add a note of each repair to the run's findings, unless they have one from before a restart."""
        for finding in self.as_findings(step):
            if not any(each.key == finding.key for each in log.findings):
                log.add_past(finding)

    def as_findings(self, step: int, also: Collection[str] = ()) -> list[Finding]:
        names = [*self.made, *also]
        return [make_finding(_CODES[name], step, "repaired", severity="info", subject=name) for name in names]

    def _is_left_to_us(self, name: str) -> bool:
        if name == REFERENCE and self._reference_identity() != self._reference_as_built:
            return False  # The user has put another model there on purpose.
        return self._asked[name] is None and name not in self.made

    def _make(self, name: str) -> None:
        self._apply(name)
        self.made.append(name)

    def _apply(self, name: str) -> None:
        trainer = self._trainer
        if name == DROPOUT:
            _disable_dropout(trainer.model)
        elif name == POSITIONS:
            if _reads_images(trainer.model):
                raise InputError(
                    f"{POSITIONS} cannot work with a vision-language model, which places positions itself. If left "
                    f"padding moves them, give the prompts of a batch one length, or set {POSITIONS}=False to go on."
                )
            for model in filter(None, (trainer.model, self._reference())):
                if not _counts_real_tokens(model):
                    model.register_forward_pre_hook(count_real_tokens, with_kwargs=True)
        elif self._can_copy_the_policy:
            self._copy_the_policy()
        else:
            self._refuse_to_copy()

    def _reference(self) -> Any:
        """The model that TRL has loaded as the reference. An adapter's reference is the policy without it."""
        reference = getattr(self._trainer, "ref_model", None)
        return reference and self._trainer.accelerator.unwrap_model(reference)

    def _reference_identity(self) -> tuple[int, Any] | None:
        reference = self._reference()
        if reference is None:
            return None
        return id(reference), None if self._trainer._is_sharded else fingerprint(list(reference.parameters()))

    @property
    def _can_copy_the_policy(self) -> bool:
        return self._reference() is not None and not self._trainer._is_sharded

    def _reference_differs(self) -> bool:
        ours, theirs = _weights_by_name(self._trainer.model), self._reference().state_dict()
        return any(name in ours and not same_but_for_rounding(ours[name], theirs[name]) for name in theirs)

    def _copy_the_policy(self) -> None:
        policy, reference = self._trainer.model, self._reference()
        tokens = len(policy.get_input_embeddings().weight)  # type: ignore[arg-type]
        if len(reference.get_input_embeddings().weight) != tokens:
            with own_randomness(self._ranks.device):
                reference.resize_token_embeddings(tokens, mean_resizing=False)
        # What has another shape stays as it is, and the first batch then shows whether that matters.
        shapes = {name: tensor.shape for name, tensor in reference.state_dict().items()}
        weights = {name: each for name, each in _weights_by_name(policy).items() if shapes.get(name) == each.shape}
        reference.load_state_dict(weights, strict=False)

    def _refuse_to_copy(self) -> None:
        if self._reference() is not None:
            raise InputError(
                f"{REFERENCE} cannot work with a sharded model. Save the policy and pass its folder instead."
            )
        adapters: Any = getattr(self._trainer.model, "peft_config", {})
        if self._adds_the_adapter and "ref" not in adapters and not starts_as_identity(adapters["default"]):
            raise InputError(
                f"{REFERENCE} cannot work with a peft_config whose adapter changes the model from the start. Call "
                "peft.get_peft_model yourself and pass the result: TRL then copies the adapter as the reference."
            )

    def _draws_random_numbers(self) -> bool:
        """Then sampler and trainer are two models."""
        if not _has_dropout(self._trainer.model):
            return False
        ids = self._made_up_tokens()
        with in_mode(self._trainer.model, training=True):
            return draws_random_numbers(lambda: self._log_probs(ids, torch.ones_like(ids)), self._ranks.device)

    def _padding_moves_positions(self) -> bool:
        """Whether left padding changes the log-probs, and counting positions without it puts them back."""
        model = self._trainer.model
        is_rotary = getattr(model.config.get_text_config(), "rope_parameters", None)
        has_virtual_tokens = any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values())
        if is_rotary or has_virtual_tokens or _reads_images(model):
            return False
        ids = self._made_up_tokens()
        padded = ids.repeat(1, 2)
        mask = torch.cat([torch.zeros_like(ids), torch.ones_like(ids)], dim=1)
        with own_randomness(self._ranks.device), in_mode(model, training=False):
            plain = self._log_probs(ids, torch.ones_like(ids))
            before = (self._log_probs(padded, mask) - plain).abs().mean()
            with model.register_forward_pre_hook(count_real_tokens, with_kwargs=True):
                after = (self._log_probs(padded, mask) - plain).abs().mean()
        floor = noise_floor(rounding_of(model, self._trainer.accelerator))
        return bool(before > _CLEAR_FACTOR * max(floor, float(after)))

    def _made_up_tokens(self) -> Tensor:
        """One row, from the middle of the vocabulary, where there are no special tokens."""
        size = self._trainer.model.config.get_text_config().vocab_size
        return torch.linspace(size / 3, 2 * size / 3, _PROBE_TOKENS).long()[None].to(self._trainer.accelerator.device)

    def _log_probs(self, ids: Tensor, mask: Tensor) -> Tensor:
        with self._trainer.accelerator.autocast():
            logits = self._trainer.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return logits[0, -_PROBE_TOKENS:].float().log_softmax(dim=1)


def count_real_tokens(module: torch.nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
    """A forward pre-hook that counts positions from each row's first real token, as `generate` does."""
    if inputs.get("position_ids") is not None:
        return None
    return with_positions_of_real_tokens(module, args, inputs)


def _counts_real_tokens(model: torch.nn.Module) -> bool:
    return count_real_tokens in model._forward_pre_hooks.values()


def with_positions_of_real_tokens(module: torch.nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
    """The same hook, where the positions that were given are to be replaced."""
    mask = inputs.get("attention_mask")
    candidates = (inputs.get("inputs_embeds"), inputs.get("input_ids"), *args[:1])
    new_tokens = next((each for each in candidates if each is not None), None)
    if not isinstance(mask, Tensor) or mask.dim() != 2 or new_tokens is None:
        return None
    positions = (mask.long().cumsum(dim=1) - 1).clamp(min=0)
    return args, inputs | {"position_ids": positions[:, -new_tokens.size(1) :]}


def starts_as_identity(peft_config: Any) -> bool:
    return getattr(peft_config, "init_lora_weights", True) in (True, "gaussian")


def _reads_images(model: Any) -> bool:
    return getattr(model.config, "vision_config", None) is not None


def _weights_by_name(model: torch.nn.Module) -> dict[str, Tensor]:
    """Under the names that they have without `torch.compile`."""
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in model.state_dict().items()}


def _has_dropout(model: torch.nn.Module) -> bool:
    return any(
        (isinstance(module, torch.nn.Dropout) and module.p > 0) or _rates_in(module) or _rates_in(_config_of(module))
        for module in model.modules()
    )


def _disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        # Other layers keep a rate as a plain number, or read it from their config at each pass.
        for name in _rates_in(module):
            setattr(module, name, 0.0)
        if _rates_in(_config_of(module)):
            vars(module)["config"] = _ConfigWithoutRates(_config_of(module))


def _config_of(module: torch.nn.Module) -> Any:
    """That of a layer. A model's own is saved with it, so it stays as it was."""
    return None if isinstance(module, PreTrainedModel) else vars(module).get("config")


def _rates_in(owner: object) -> list[str]:
    attributes = getattr(owner, "__dict__", {}).items()
    return [name for name, value in attributes if isinstance(value, float) and value and _RATE.search(name)]


class _ConfigWithoutRates:
    """A layer's view of the config."""

    def __init__(self, config: Any) -> None:
        vars(self).update(dict.fromkeys(_rates_in(config), 0.0), _config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_config"), name)
