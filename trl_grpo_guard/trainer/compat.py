"""All that the guard relies on in TRL and transformers beyond their documented interface.

Each part of the guard declares its foreign names and keys here. A release that lacks one loses that part and no more,
and a test finds any private name that is used and not declared.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, cast

import torch
import trl
from packaging.version import Version
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProgressCallback, Trainer
from transformers.integrations.neftune import deactivate_neftune
from trl import GRPOConfig, GRPOTrainer

from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..settings import RunSettings
from .distributed import tensor_parallel_size

if TYPE_CHECKING:
    from .observer import Observer
    from .prefixes import PrefixSharing

TESTED_TRL = "1.15 to 1.21"


@dataclass(frozen=True)
class Part:
    """What a part of the guard needs of the trainer.

    Attributes:
        lost: What the user does without where it cannot attach.
        methods: Each with the first parameters that the guard counts on.
        names: Attributes that TRL's trainer uses.
        keys: Keys of its batches and logs.
        helpers: Functions in `trl.trainer.utils`.
    """

    lost: str
    methods: dict[str, tuple[str, ...]] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()


ROLLOUTS, SAMPLER, LOSS, REFERENCE = "rollouts", "sampler", "loss", "reference"
ROUTING, TEACHING, EXTRA_ROLLOUTS, ROLLBACK = "routing", "teaching", "extra rollouts", "rollback"
PREFIXES = "prefixes"
PARTS = {
    ROLLOUTS: Part(
        "only the logs and the gradients are watched, as by GuardCallback",
        methods={
            "_generate_and_score_completions": ("inputs",),
            "_generate": ("prompts",),
            "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
            "_save_checkpoint": ("model", "trial"),
            "_maybe_log_save_evaluate": (),
            "_get_output_dir": ("trial",),
            "_push_from_checkpoint": ("checkpoint_folder",),
            "_log_metric": (),
        },
        names=(
            *("_is_vlm", "_logs", "_metrics", "_step", "_tokenizer", "beta", "environments", "eos_token_ids"),
            *("importance_sampling_level", "mask_truncated_completions", "num_generations", "num_generations_eval"),
            *("ref_model", "reward_func_names", "reward_funcs", "reward_weights", "rollout_func", "tools", "use_vllm"),
        ),
        keys=("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"),
    ),
    SAMPLER: Part("the sampler's log-probs are not compared with the trainer's", {"_generate_single_turn": ()}),
    LOSS: Part(
        "the ratio, the KL, the reference and the loss's mask are not checked",
        methods={
            "compute_loss": ("model", "inputs"),
            "_get_per_token_logps_and_entropies": ("model", "input_ids", "attention_mask", "logits_to_keep"),
        },
        names=(
            *("epsilon_low", "epsilon_high", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"),
            *("vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max"),
        ),
        keys=("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    ),
    REFERENCE: Part("an adapter's reference is not compared with the policy", helpers=("use_adapter",)),
    ROUTING: Part(
        "groups cannot be routed",
        methods={"_prepare_inputs": ("generation_batch",), "_get_train_sampler": ("dataset",)},
        names=("_last_world_entropy", "entropy_coef", "shuffle_dataset", "use_adaptive_entropy"),
        keys=("num_items_in_batch",),
    ),
    TEACHING: Part(
        "solutions cannot be taught",
        methods={"_generate_single_turn": ("prompt_ids",)},
        names=("_environment_pool", "chat_template", "chat_template_kwargs", "current_gradient_accumulation_steps"),
    ),
    EXTRA_ROLLOUTS: Part(
        "there is no shadow evaluation, swap or diagnosis",
        methods={"_tokenize_prompts": ("prompts",)},
        names=(
            *("_entropy_window_stats", "_environment_pool", "_last_world_entropy", "_pending_extra_logs"),
            *("_pending_metrics", "current_gradient_accumulation_steps", "environment_factories"),
        ),
    ),
    PREFIXES: Part(
        "no prefixes are shared",
        methods={"_prepare_inputs": ("generation_batch",)},
        names=("_buffered_inputs", "_entropy_bonus_enabled", "aux_loss_enabled", "loss_type", "top_entropy_quantile"),
    ),
    ROLLBACK: Part(
        "the run cannot be rolled back",
        names=("_buffered_inputs", "_entropy_window_stats", "_last_loaded_step", "_pending_metrics"),
    ),
}
# Used where they exist, by the path of their class.
OPTIONAL = {
    "trl.GRPOTrainer": ("_compute_loss", "_get_image_inputs", "_get_grad_norm", "_determine_best_metric"),
    "transformers.GenerationMixin": ("_get_logits_processor",),
    "transformers.integrations.PeftAdapterMixin": ("_hf_peft_config_loaded",),
    "trl.generation.vllm_client.VLLMClient": ("_get",),  # where TRL is too old to have `get_server_info`
}
# Keywords of the head that TRL adds to a model. If they change, the head is not spared, or the trial of it fails.
FUSED_HEAD, SHIFTED_LABELS, CANDIDATES, OTHER_SCORED = "fused_lm_head", "shift_labels", "support_ids", "score_ids"
# Places in the tuple that `_generate` returns. What follows them has moved in two releases.
PROMPT_IDS, COMPLETION_IDS, TOOL_MASK, SAMPLER_LOGPS = 0, 1, 2, 4


class TRLTrainer(GRPOTrainer):
    """`GRPOTrainer` as the modules of this package see it."""

    # Narrower than transformers declares them, as they are once `GRPOTrainer` is built.
    args: GRPOConfig
    model: PreTrainedModel
    optimizer: torch.optim.Optimizer
    num_generations: int
    data_collator: Callable[[list[Any]], Any]
    _logs: dict[str, Any]
    _tokenizer: PreTrainedTokenizerBase

    _settings: RunSettings
    _missing_parts: dict[str, str]  # why each cannot attach
    _reshaping: list[str]  # the settings in use that change what goes into TRL's loss
    _sharing: "PrefixSharing"
    _observer: "Observer"  # the run's, or for a while that of a diagnosis
    _roll_out: Callable[..., dict[str, Any]]
    _unclipped_norm: Tensor | float | None = None

    @property
    def _run_folder(self) -> Path:
        return Path(str(self.args.output_dir))

    @property
    def _pad_id(self) -> int:
        return cast(int, self._tokenizer.pad_token_id)

    @property
    def _groups_per_generation(self) -> int:
        return cast(int, self.args.generation_batch_size) // self.num_generations

    @property
    def _is_sharded(self) -> bool:
        return bool(self.is_deepspeed_enabled or self.is_fsdp_enabled or tensor_parallel_size(self.accelerator) > 1)

    @property
    def _random_stream(self) -> int:
        """The number to seed this rank with. Ranks that sample with one model between them must draw alike, or hang."""
        is_colocated = self.use_vllm and self.args.vllm_mode == "colocate"
        engine_ranks = self.args.vllm_tensor_parallel_size if is_colocated else 1
        return int(self.accelerator.process_index // math.lcm(engine_ranks, tensor_parallel_size(self.accelerator)))

    @cached_property
    def _stop_ids(self) -> Tensor:
        given = cast(dict[str, Any], self.args.generation_kwargs or {}).get("eos_token_id") or []
        ids = {*self.eos_token_ids, *([given] if isinstance(given, int) else given)} - {None}
        return torch.tensor(sorted(ids), dtype=torch.long, device=self.accelerator.device)

    def _latest_logs(self, column: str, count: int) -> list[Any]:
        """The last entries in a column of TRL's table of completions, which holds those of all ranks."""
        return list(self._logs[column])[-count:]

    def _leave_the_loop(self) -> None:
        """After an exception, undo what the end of training would have, and what TRL carries to the next step."""
        self._step, self._buffered_inputs, self._entropy_window_stats = 0, None, None
        self._last_loaded_step = -1  # vLLM gets the weights whenever the step is another than this.
        self._metrics["train"].clear()
        self._pending_metrics.clear()
        if self.neftune_noise_alpha is not None:
            deactivate_neftune(self.model, self.neftune_hook_handle, self.accelerator)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.close()


def installed_trl() -> tuple[int, ...]:
    return Version(trl.__version__).release[:2]


def missing_parts() -> dict[str, str]:
    """Return the parts that cannot attach to the installed trainer, each with the reason."""
    if trl.GRPOTrainer is not GRPOTrainer:
        warnings.warn(
            f"trl.GRPOTrainer was replaced by {trl.GRPOTrainer.__name__} after the guard was imported, so "
            "GuardedGRPOTrainer trains without it. To keep it, use that trainer itself, with "
            "callbacks=[trl_grpo_guard.GuardCallback()].",
            stacklevel=3,
        )
    owner = replacement() or f"TRL {trl.__version__}"
    used = _words_in_code(GRPOTrainer)
    missing = {}
    for name, part in PARTS.items():
        lacks = [f"method {each}" for each, parameters in part.methods.items() if not _has_method(each, parameters)]
        lacks += [f"attribute {each}" for each in part.names if each not in used]
        lacks += [f"key {each!r}" for each in part.keys if repr(each) not in used]
        lacks += [f"helper {each}" for each in part.helpers if not hasattr(_utils(), each)]
        if lacks:
            missing[name] = f"{owner} lacks the {lacks[0]} as the guard knows it from TRL {TESTED_TRL}"
    return missing


def logs_the_reward() -> bool:
    return repr("reward") in _words_in_code(GRPOTrainer)


def _has_method(name: str, parameters: tuple[str, ...]) -> bool:
    method = getattr(GRPOTrainer, name, None)
    if not callable(method):
        return False
    present = inspect.signature(method).parameters
    takes_anything = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in present.values())
    return takes_anything or tuple(present)[1 : len(parameters) + 1] == parameters


def _words_in_code(cls: type) -> set[str]:
    """The attribute names, and the `repr` of the constants, in the methods that TRL adds to transformers' trainer."""
    members = [member for owner in cls.__mro__ if owner not in Trainer.__mro__ for member in vars(owner).values()]
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    waiting: list[Any] = [function.__code__ for function in functions if inspect.isfunction(function)]
    words: set[str] = set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, CodeType):
            words.update(item.co_names)
            waiting += item.co_consts
        elif isinstance(item, tuple):
            waiting += item
        elif isinstance(item, str):
            words.add(repr(item))
    return words


def helper(name: str) -> Callable[..., Any]:
    """A function of `trl.trainer.utils`, looked up only when it is needed."""
    return cast(Callable[..., Any], getattr(_utils(), name))


def _utils() -> ModuleType | None:
    try:
        return import_module("trl.trainer.utils")
    except ImportError:
        return None


def head_in_tiles_of(columns: int) -> AbstractContextManager[None]:
    """Have TRL's head take so much of the vocabulary at a time. A release without this constant is only slower."""
    utils = _utils()
    return patched(utils, _CHUNKED_LOGPROB_CHUNK_SIZE=columns) if utils else nullcontext()


def extra_fields(generated: tuple[Any, ...]) -> dict[str, Any]:
    """What `rollout_func` returned beside the tokens. It is the only dict in the tuple of `_generate`."""
    return next(value for value in generated[SAMPLER_LOGPS + 1 :] if isinstance(value, dict))


def as_a_turn(completion_ids: list[list[int]]) -> tuple[Any, ...]:
    """What `_generate_single_turn` returns where there are no log-probs."""
    return (completion_ids, None, None) if _has_candidate_sets() else (completion_ids, None)


@cache
def _has_candidate_sets() -> bool:
    """Whether this release of TRL passes on the tokens that vLLM could have sampled."""
    return repr("sampling_mask") in _words_in_code(GRPOTrainer)


def images_by_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Up to TRL 1.20 a batch holds the pixels of all its images in one tensor. Later ones hold each row's images."""
    return helper("split_pixel_values_by_grid")(batch) if "pixel_values" in batch else batch


def images_joined(batch: dict[str, Any]) -> dict[str, Any]:
    """Undo `images_by_row`."""
    return helper("unsplit_pixel_values_by_grid")(batch) if "pixel_values" in batch else batch


def replacement() -> str | None:
    """The name of the class that a library such as Unsloth has put in the place of TRL's."""
    return None if GRPOTrainer.__module__.startswith("trl.") else GRPOTrainer.__name__


def overriding_classes(cls: type, method: str) -> list[type]:
    """The subclasses of `GRPOTrainer` among the bases of `cls`, other than the guard's, that define `method`."""
    subclasses = cls.__mro__[: cls.__mro__.index(GRPOTrainer)]
    return [each for each in subclasses if method in vars(each) and not each.__module__.startswith(__package__)]


def class_with_its_own_loss(cls: type) -> str | None:
    """The name of the class that computes the loss in place of TRL's, and not around it."""
    names = {"compute_loss", "_compute_loss"}
    for name in sorted(names):
        for owner in overriding_classes(cls, name):
            function = inspect.unwrap(vars(owner)[name])
            if inspect.isfunction(function) and names.isdisjoint(function.__code__.co_names):
                return owner.__name__
    return replacement()


def reduced(part: str, reason: str, step: int) -> Finding:
    return make_finding("guard.reduced", step, subject=part, lost=PARTS[part].lost, reason=reason)


def cannot_work(settings: list[str], reason: str) -> InputError:
    return InputError(
        f"{', '.join(settings)} cannot work here, as {reason}. Switch that off: the guard can still watch."
    )


@contextmanager
def patched(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes on one instance for a while."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
