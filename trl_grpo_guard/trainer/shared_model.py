"""Runs a model on the tree of a batch's prefixes, and returns what its plain pass would."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from .compat import CANDIDATES, FUSED_HEAD, OTHER_SCORED, SHIFTED_LABELS, head_in_tiles_of, patched
from .prefix_tree import PrefixTree, tree_attention

LEAST_SAVING = 1.2  # positions of the plain pass for each node
# What the calls themselves cost, in positions × the hidden size: one of attention for a branch, and a whole pass.
BRANCH_COST, PASS_COST = 2048, 65536
_UNSCORED = -100
TILE_ON_A_CPU = 1024  # TRL sizes them for GPUs. On a CPU each is then fresh memory, which triples the head's time.
_ROOM = 32  # tokens by which a cache grows
_UNDERSTOOD = {"position_ids", "use_cache", "return_dict", "output_router_logits"}


@dataclass
class Work:
    """Positions that went through the backbone in passes over whole rows, and those that plain passes would have."""

    computed: int = 0
    plain: int = 0
    had_more_than_text: bool = False


class SharedModel:
    """Args:
    model: A causal language model, with or without an adapter.
    contain: Runs a shared pass. Where it returns `None`, the plain pass is taken.
    is_forced: Share however little that saves.
    """

    def __init__(
        self, model: Any, work: Work, contain: Callable[[Callable[[], Any]], Any], is_forced: bool = False
    ) -> None:
        self._language_model = model.get_base_model() if is_peft_model(model) else model
        self.backbone = self._language_model.base_model
        self._work, self._contain, self._is_forced = work, contain, is_forced
        self._thread, self._is_attached = threading.get_ident(), False
        self.is_paused = False  # Then only the head is spared.
        self.config = self._language_model.config.get_text_config()
        self._wanted: tuple[Tensor, Tensor] | None = None  # the rows and columns that the head is about to read

    @property
    def rope_follows_the_width(self) -> bool:
        """These kinds of RoPE take their frequencies from the largest position in the batch."""
        rope = str(getattr(self.config, "rope_parameters", None))
        return "'dynamic'" in rope or "'longrope'" in rope

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """The model is changed only meanwhile. A backward pass that recomputes layers needs `tree_attention` too."""
        if self._is_attached or threading.get_ident() != self._thread:  # A `rollout_func` may score, or start threads.
            yield
            return
        with (
            tree_attention(),
            patched(self, _is_attached=True),
            self._around_forward(self.backbone, self._run_backbone),
            self._around_forward(self._language_model, self._run_with_head),
        ):
            yield

    def _around_forward(self, module: torch.nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        plain = module.forward

        @wraps(plain)  # `generate` reads its signature.
        def forward(*args: Any, **inputs: Any) -> Any:
            return wrapper(plain, *args, **inputs) if threading.get_ident() == self._thread else plain(*args, **inputs)

        return patched(module, forward=forward)

    def is_worth(self, plain: int, ours: int, branches: int = 0, passes: int = 0) -> bool:
        """Whether to compute `ours` positions in place of `plain`. It goes by sizes, so a resumed run chooses alike."""
        saved = (plain - ours) * self.config.hidden_size
        pays_for_the_calls = saved >= BRANCH_COST * branches + PASS_COST * passes
        return self._is_forced or (plain >= LEAST_SAVING * ours and pays_for_the_calls)

    def _run_with_head(self, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        """Have the backbone return only the positions that the head needs."""
        ids, labels, keep = inputs.get("input_ids"), inputs.get("labels"), inputs.get("logits_to_keep")
        if inputs.get(FUSED_HEAD) and labels is not None and not {SHIFTED_LABELS, OTHER_SCORED} & inputs.keys():
            return self._run_fused_head(forward, *args, **inputs)
        if labels is not None or ids is None or not isinstance(keep, int) or not 0 < keep < ids.size(1):
            return forward(*args, **inputs)
        rows, columns = (torch.arange(size, device=ids.device) for size in ids.shape)
        with patched(self, _wanted=(rows[:, None], columns[None, -keep:])):
            return forward(*args, **inputs)

    def _run_fused_head(self, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        """Give TRL's head the scored positions as one row. Left to itself, on a CPU it reads prompts and padding."""
        labels = inputs["labels"][:, 1:]
        if not self.is_worth(labels.numel(), 0, len(labels)):
            return forward(*args, **inputs)
        rows, columns = (labels != _UNSCORED).nonzero().T[:, None]
        if not rows.numel():
            return forward(*args, **inputs)
        inputs |= {"labels": None, SHIFTED_LABELS: labels[rows, columns]}
        if inputs.get(CANDIDATES) is not None:
            inputs[CANDIDATES] = inputs[CANDIDATES][:, 1:][rows, columns]
        tiles = head_in_tiles_of(TILE_ON_A_CPU) if labels.device.type == "cpu" else nullcontext()
        with patched(self, _wanted=(rows, columns)), tiles:
            output = forward(*args, **inputs)
        for name, packed in list(output.items()):
            if packed.dim():
                places = rows.to(packed.device), columns.to(packed.device)
                output[name] = packed.new_zeros(labels.shape).index_put(places, packed)
        return output

    def _run_backbone(self, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        output = None if self.is_paused else self._contain(partial(self._run_shared, forward, args, inputs))
        if output is not None:
            return output
        output = forward(*args, **inputs)
        if self._wanted is not None:
            hidden = output.last_hidden_state
            output["last_hidden_state"] = hidden[tuple(each.to(hidden.device) for each in self._wanted)]
        return output

    def _run_shared(self, forward: Callable[..., Any], args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        given = {name: value for name, value in inputs.items() if value is not None and value is not False}
        given |= dict(zip(["input_ids"], args, strict=False))
        cache_name = next((name for name, value in given.items() if isinstance(value, Cache)), None)
        cache = given.pop(cache_name) if cache_name else None
        is_prefill = type(cache) is DynamicCache and not cache.get_seq_length()
        is_scoring = cache is None and inputs.get("use_cache") is False
        tree = self._tree_of(**given) if len(args) <= 1 and (is_prefill or is_scoring) else None
        return None if tree is None else self._run_tree(forward, tree, given, cache_name, cache)

    def _tree_of(self, input_ids: Any = None, attention_mask: Any = None, **others: Any) -> PrefixTree | None:
        """`None` where that saves little, or the call has more to it than rows of text, such as images."""
        if input_ids is None:
            return None
        self._work.plain += input_ids.numel()
        self._work.computed += input_ids.numel()
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        positions = others.get("position_ids")
        has_plain_shapes = all(
            getattr(each, "ndim", 0) == 2 for each in (mask, mask if positions is None else positions)
        )
        if not has_plain_shapes or mask.shape != input_ids.shape or others.keys() - _UNDERSTOOD:
            self._work.had_more_than_text = True
            return None
        if not self.is_worth(input_ids.numel(), 0, len(input_ids)):
            return None

        is_real = mask.cpu().numpy().astype(bool)
        has_a_hole = (np.diff(is_real, axis=1, prepend=False) & is_real).sum(axis=1).max() > 1
        tree = PrefixTree(input_ids.cpu().numpy(), is_real)
        if has_a_hole or not tree.size or not self.is_worth(input_ids.numel(), tree.size, len(tree.branch_sizes)):
            return None
        if positions is not None and (positions.cpu().numpy() != tree.positions[tree.node_of])[is_real].any():
            return None
        self._work.computed -= input_ids.numel() - tree.size
        return tree

    def _run_tree(
        self, forward: Callable[..., Any], tree: PrefixTree, given: dict[str, Any], cache_name: str | None, cache: Any
    ) -> Any:
        device, positions = given["input_ids"].device, tree.positions
        tree.prepare(device)
        if self.rope_follows_the_width and "position_ids" not in given:  # The plain pass counts the padding.
            positions = positions + len(tree.node_of[0]) - max(tree.path_sizes)
        inputs = given | {
            "input_ids": torch.from_numpy(tree.tokens).to(device)[None],
            "position_ids": torch.from_numpy(positions).to(device)[None],
            # A mask with four dimensions is passed on as it is, so the model builds none.
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
            "use_cache": cache is not None,
        }
        packed_cache = DynamicCache()
        if cache_name:
            inputs[cache_name] = packed_cache
        output = forward(**inputs, prefix_tree=tree)
        self._require_the_window(tree)

        node_of = torch.from_numpy(tree.node_of).to(device)
        wanted = node_of if self._wanted is None else node_of[self._wanted]
        output["last_hidden_state"] = _by_node(output.last_hidden_state[0], wanted)
        if output.get("router_logits"):  # The auxiliary loss counts a prompt once for each of its rows.
            output["router_logits"] = tuple(_by_node(each, node_of.flatten()) for each in output.router_logits)
        if cache_name:
            _unpack_cache(packed_cache, node_of, cache)
            output[next(name for name, value in output.items() if value is packed_cache)] = cache
        return output

    def _require_the_window(self, tree: PrefixTree) -> None:
        """A few short rows would not show a window that is only in the mask, which the tree replaces."""
        layers = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        if "sliding_attention" in layers and getattr(self.config, "sliding_window", None) and not any(tree.windows):
            raise NotImplementedError("its layers do not pass on their sliding window")


def _by_node(values: Tensor, nodes: Tensor) -> Tensor:
    """`values[nodes]`, with a backward pass that adds up in float32 and in a fixed order."""
    nodes = nodes.to(values.device)
    if not values.requires_grad:
        return values[nodes]
    return torch.nn.functional.embedding(nodes, values.float()).to(values.dtype)


def _unpack_cache(packed: Any, node_of: Tensor, cache: Cache) -> None:
    """Give each row the keys and values of its path, as its own prefill would have."""
    if not (cache.offloading or torch.is_grad_enabled()):
        cache.layers = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    for index, layer in enumerate(packed.layers):
        nodes = node_of.to(layer.keys.device)
        cache.update(layer.keys[0][:, nodes].transpose(0, 1), layer.values[0][:, nodes].transpose(0, 1), index)
        layer.keys = layer.values = None


class _GrowingLayer(DynamicLayer):
    """Writes each token in place. `DynamicLayer` copies every row's whole prompt again for each new token."""

    _room: list[Tensor]  # for the keys and for the values
    _filled: Tensor | None = None  # `keys` as this class left them. Beam search puts others in their place.

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.size(2)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if self.keys is not self._filled or end > self._room[0].size(2):
            self._room = [_with_room(self.keys, key_states, start), _with_room(self.values, value_states, start)]
        self._room[0][:, :, start:end], self._room[1][:, :, start:end] = key_states, value_states
        self.keys = self._filled = self._room[0][:, :, :end]
        self.values = self._room[1][:, :, :end]
        return self.keys, self.values


def _with_room(old: Any, new: Tensor, length: int) -> Tensor:
    rows, heads, added, size = new.shape
    room = new.new_empty(rows, heads, length + added + _ROOM, size)
    if length:
        room[:, :, :length] = old
    return room
