"""The rows of a batch as a tree that holds each distinct prefix once, and attention over that tree.

Sorted, each row shares a start with the one before it, and adds a *branch* of new nodes. The branches lie one after
another in one packed row. A branch's queries attend to the keys of its row's whole *path*, of which it is the end.

    rows       s s p a a        packed row    s s p a a | b | q c
               s s p b          branches      5, 1 and 2 nodes
               s s q c          paths         0 1 2 3 4 | 0 1 2 5 | 0 1 6 7
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..routing.batches import shared_length
from .compat import patched

Attention = Callable[..., tuple[Tensor, Any]]  # as in transformers' `AttentionInterface`


def sorted_rows(ids: np.ndarray, is_real: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """Return the order that puts rows with a common start next to each other, and each row without its padding."""
    rows = [row[real] for row, real in zip(ids, is_real, strict=True)]
    return sorted(range(len(rows)), key=lambda row: rows[row].tobytes()), rows


class PrefixTree:
    """It is built on the host. It is no dataclass, as FSDP would take one apart.

    Attributes:
        node_of: (rows, width). The node of each position. Padding points at node 0.
        tokens: (nodes,). `positions` counts from each row's first real token.
        windows: The sliding windows that attention was called with.
    """

    def __init__(self, ids: np.ndarray, is_real: np.ndarray) -> None:
        self.node_of = np.zeros(ids.shape, dtype=np.int64)
        self.branch_sizes: list[int] = []
        self.size = 0
        self._paths: list[np.ndarray] = []
        order, rows = sorted_rows(ids, is_real)
        before = path = np.zeros(0, dtype=np.int64)
        for row in order:
            common = shared_length(before, rows[row])
            added = len(rows[row]) - common
            before, path = rows[row], np.concatenate([path[:common], np.arange(self.size, self.size + added)])
            self.node_of[row, is_real[row]] = path
            if added:
                self.branch_sizes.append(added)
                self._paths.append(path)
                self.size += added
        self.path_sizes = [len(path) for path in self._paths]
        self.tokens, self.positions = np.zeros((2, self.size), dtype=np.int64)
        self.tokens[self.node_of[is_real]] = ids[is_real]
        self.positions[self.node_of[is_real]] = (is_real.cumsum(axis=1) - 1)[is_real]
        self.windows: set[int | None] = set()

    def prepare(self, device: torch.device) -> None:
        """Make what attention needs. In a layer, a copy from the host would wait for the device."""
        self.paths = torch.from_numpy(np.concatenate(self._paths)).to(device)  # one after another
        starts = np.cumsum([[0, *self.branch_sizes], [0, *self.path_sizes]], axis=1)
        self.bounds = torch.from_numpy(starts).to(device, torch.int32)  # of the branches, and of the paths
        self.causal_masks = list(map(_causal_mask, self.branch_sizes, self.path_sizes))


def _causal_mask(queries: int, keys: int) -> CausalBias:
    """It only tells SDPA to align the queries with the last keys, but torch would allocate it in full."""
    mask = causal_lower_right(1, 1)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


@contextmanager
def tree_attention() -> Iterator[None]:
    """Meanwhile, a model that is called with `prefix_tree` attends along that tree. No other call is changed.

    The model's config keeps the name of its own attention, which layers and kernels read.
    """
    if "get_interface" in vars(ALL_ATTENTION_FUNCTIONS):  # An outer scope has done it.
        yield
        return
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(name: str, default: Attention) -> Attention:
        return partial(_attend, name, look_up(name, default))

    with patched(ALL_ATTENTION_FUNCTIONS, get_interface=get_interface):
        yield


def _attend(name: str, own: Attention, *args: Any, prefix_tree: PrefixTree | None = None, **options: Any) -> Any:
    if prefix_tree is None:
        return own(*args, **options)
    module, query, key, value = args[:4]  # (1, heads, nodes, head size)
    options.pop("attention_mask", None)
    prefix_tree.windows.add(options.get("sliding_window"))
    paths = prefix_tree.paths.to(key.device)
    key, value = key.index_select(2, paths), value.index_select(2, paths)
    if "flash" in name:
        return own(module, query, key, value, None, **options | _varlen_arguments(prefix_tree, key.device))

    queries = query.split(prefix_tree.branch_sizes, dim=2)
    keys, values = key.split(prefix_tree.path_sizes, dim=2), value.split(prefix_tree.path_sizes, dim=2)
    if name == "sdpa":
        outputs = list(map(partial(_sdpa_branch, **options), queries, keys, values, prefix_tree.causal_masks))
    else:
        outputs = list(map(partial(_eager_branch, own, module, **options), queries, keys, values))
    return torch.cat(outputs, dim=1), None


def _varlen_arguments(tree: PrefixTree, device: torch.device) -> dict[str, Any]:
    """Flash attention aligns its causal mask with the last key, which is what a branch needs."""
    branch_bounds, path_bounds = tree.bounds.to(device)
    return {
        "cu_seq_lens_q": branch_bounds,
        "cu_seq_lens_k": path_bounds,
        "max_length_q": max(tree.branch_sizes),
        "max_length_k": max(tree.path_sizes),
    }


def _sdpa_branch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, /, **options: Any) -> Tensor:
    device, window = query.device.type, options.get("sliding_window")
    if torch.is_autocast_enabled(device):  # A `CausalBias` calls its kernels past autocast.
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    is_windowed = window is not None and window < key.size(2)
    if is_windowed:
        mask = _visible(query.size(2), key.size(2), window, query.device)
    if device != "cpu" and (
        is_windowed or not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))
    ):
        # The memory-efficient kernel wants a key for each head.
        key, value = (each.repeat_interleave(query.size(1) // key.size(1), dim=1) for each in (key, value))
    is_grouped = query.size(1) != key.size(1)
    output = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"), enable_gqa=is_grouped)
    return output.transpose(1, 2)


def _eager_branch(own: Attention, module: Any, query: Tensor, key: Tensor, value: Tensor, /, **options: Any) -> Tensor:
    """The model's own function, so that its soft cap and its sinks apply."""
    visible = _visible(query.size(2), key.size(2), options.get("sliding_window"), query.device)
    mask = query.new_zeros(1, 1, *visible.shape).masked_fill(~visible, torch.finfo(query.dtype).min)
    return own(module, query, key, value, mask, **options)[0]


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """(queries, keys) of one branch."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return visible if window is None else visible.triu(keys - queries - window + 1)
