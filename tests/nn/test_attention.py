import random

import pytest
import torch

from utils.data.batch import Branch, Segment
from utils.nn import attention
from utils.nn.attention import SegmentAttention

CPU = torch.device("cpu")


def random_segments(seed):
    rng, segments = random.Random(seed), []
    for _ in range(4):
        trunk = rng.randint(1, 700)
        kinds = [(0, 0), (0, 40), (trunk, 3), (trunk, 0), (rng.randint(0, trunk), rng.randint(1, 400))]
        branches = tuple(Branch(*rng.choice(kinds)) for _ in range(rng.choice([0, 1, 1, 3])))
        segments += [Segment(trunk, branches)] * rng.choice([1, 1, 2])
    return (*segments, Segment(300, (Branch(200, 290), Branch(90, 70))))


def visible(segments, window):
    """By a loop over each row's own positions."""
    paths, n = [], 0
    for trunk, branches in segments:
        paths.append(on_trunk := [*range(n, n + trunk)])
        n += trunk
        for shared, length in branches:
            paths.append([*on_trunk[:shared], *range(n, n + length)])
            n += length
    mask = torch.zeros(n, n, dtype=torch.bool)
    for path in paths:
        for i, query in enumerate(path):
            mask[query, path[max(0, i + 1 - (window or n)) : i + 1]] = True
    return mask


def dense(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v)


def as_flash_documents_it(q, k, v, query_bounds, key_bounds, most_queries, most_keys, window_size):
    """The kernel itself runs only on CUDA, where tests/gpt/test_on_device.py checks it."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    n_queries, n_keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert min(n_queries) > 0 and (max(n_queries), max(n_keys)) == (most_queries, most_keys)
    outputs = []
    for q_part, k_part, v_part in zip(q.split(n_queries), k.split(n_keys), v.split(n_keys), strict=True):
        distance = torch.arange(len(k_part))[-len(q_part) :, None] - torch.arange(len(k_part))
        outputs.append(dense(q_part, k_part, v_part, (distance >= 0) & (distance <= window_size[0])))
    return torch.cat(outputs)


@pytest.mark.parametrize("path", ["cpu", "any device", "varlen", "padded"])
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 1), (3, 100), (4, 300)])
def test_every_path_equals_dense_attention_under_a_mask_made_row_by_row(monkeypatch, path, seed, window):
    monkeypatch.setattr(attention, "_has_fused_kernel", lambda q: path == "cpu")
    monkeypatch.setattr(attention, "_has_flash", lambda *_: path == "varlen")
    monkeypatch.setattr(attention, "_varlen_kernel", lambda: as_flash_documents_it)
    monkeypatch.setattr(attention, "_are_short_and_uneven", lambda _: path == "padded")
    segments = random_segments(seed)
    mask = visible(segments, window)
    torch.manual_seed(seed)
    inputs = [torch.randn(len(mask), heads, 8, requires_grad=True) for heads in (2, 1, 1)]
    found, expected = SegmentAttention(segments).of_layer(0, window, 8, CPU)(*inputs), dense(*inputs, mask)
    d_output = torch.randn_like(found)
    gradients = [torch.autograd.grad(x, inputs, d_output) for x in (found, expected)]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], atol=2e-5, rtol=1e-4)


def scores_computed(segment, window):
    tiles = attention._tiles((segment,), window, is_fused=False)
    return sum((t.queries.stop - t.queries.start) * sum(s.stop - s.start for s in t.keys) for t in tiles)


@pytest.mark.parametrize("window", [128, 1024])
def test_a_window_costs_what_it_covers(window):
    assert scores_computed(Segment(32_768, (Branch(100, 32_000),)), window) < 1.5 * 64_768 * window


@pytest.mark.parametrize("is_fused", [True, False])
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_length(monkeypatch, is_fused):
    monkeypatch.setattr(attention, "_has_fused_kernel", lambda q: is_fused)

    def n_kept(length):
        kept, x = [], torch.randn(2 * length - 10, 1, 4, requires_grad=True)
        attend = SegmentAttention((Segment(length, (Branch(10, length - 10),)),)).of_layer(0, None, 4, CPU)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            attend(x, x, x)
        return sum(kept) + attend._band.numel()

    assert n_kept(4096) < 2.01 * n_kept(2048)


def test_no_call_gets_more_sequences_than_a_cuda_kernel_takes(monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    attend = SegmentAttention((Segment(2),) * 70_000).of_layer(0, None, 2, torch.device("cpu"))
    q, k, v = torch.randn(3, 140_000, 1, 2)
    torch.testing.assert_close(attend(q, k, v)[-2:], dense(q[-2:], k[-2:], v[-2:], visible((Segment(2),), None)))
    assert [tile.n for tile in attend.tiles] == [65_535, 4_465]
