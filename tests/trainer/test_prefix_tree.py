"""The tree of a batch's prefixes, and attention over it."""

import numpy as np
import pytest
import torch
from transformers import modeling_flash_attention_utils as flash

from tests.support.sharing import traced, worst_error
from tests.support.tiny import model_folder
from trl_grpo_guard.trainer.prefix_tree import PrefixTree


def test_a_tree_by_hand():
    ids = np.array([[0, 5, 5, 7, 3, 0], [5, 5, 6, 1, 1, 0], [0, 0, 5, 5, 6, 2], [0, 5, 5, 7, 0, 0]])
    tree = PrefixTree(ids, ids > 0)
    tree.prepare(torch.device("cpu"))
    assert tree.tokens.tolist() == [5, 5, 6, 1, 1, 2, 7, 3] and tree.positions.tolist() == [0, 1, 2, 3, 4, 3, 2, 3]
    assert tree.paths.tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 5, 0, 1, 6, 0, 1, 6, 7]
    assert tree.bounds.tolist() == [[0, 5, 6, 7, 8], [0, 5, 9, 12, 16]]


@pytest.mark.parametrize("seed", range(5))
def test_each_distinct_prefix_is_one_node(seed):
    chance = np.random.default_rng(seed)
    ids = chance.choice([1, 256, 257], size=(40, 7))
    starts, ends = chance.integers(0, 3, (40, 1)), chance.integers(2, 8, (40, 1))
    is_real = (np.arange(7) >= starts) & (np.arange(7) < ends)
    tree = PrefixTree(ids, is_real)
    nodes = {}
    for row, real, node_of in zip(ids, is_real, tree.node_of, strict=True):
        for length, node in enumerate(node_of[real], start=1):
            assert nodes.setdefault(tuple(row[real][:length]), node) == node
    assert sorted(nodes.values()) == list(range(tree.size))


@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_gets_one_varlen_call_a_layer(tmp_path, monkeypatch, window):
    """Only the kernel is a stand-in. `tests/cuda` has the real one."""
    calls = []

    def attend(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), dropout_p=0.0):
        behind = torch.arange(k.size(1) - q.size(1), k.size(1))[:, None] - torch.arange(k.size(1))
        visible = ((behind >= 0) | (not causal)) & ((behind <= window_size[0]) | (window_size[0] < 0))
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=softmax_scale)
        return output.transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size=(-1, -1), **options):
        queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert (max(queries), max(keys)) == (max_seqlen_q, max_seqlen_k) and cu_seqlens_q.dtype == torch.int32
        calls.append(torch.is_grad_enabled() and queries != keys)
        parts = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
        return torch.cat([attend(*part, window_size=window_size, **options) for part in parts], dim=1)[0]

    def with_flash_attention(trainer):
        trainer.model.config._attn_implementation = "flash_attention_2"

    kernels = attend, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    options = {"model": model_folder("mistral", sliding_window=window), "max_steps": 1}
    ours = traced(tmp_path / "ours", with_flash_attention, **options)
    assert worst_error(ours, traced(tmp_path / "stock", stock=True, **options)) < 2e-5
    assert sum(calls) == 4  # two layers, each run again for the backward pass
