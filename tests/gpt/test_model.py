import numpy as np
import pytest
import torch

from model import GPT, GPTConfig
from tests import plain
from tests.rows import row_of, stored
from utils.data.batch import pack
from utils.nn import scoring
from utils.nn.attention import SegmentAttention

BASE = {"n_layer": 2, "n_head": 4, "n_kv_head": 2, "d_head": 8, "n_embd": 24, "d_mlp": 40, "block_size": 48}
BASE |= {"text_codebook_size": 70}
AUDIO = {"semantic_n_codebooks": 1, "semantic_codebook_size": 30, "coarse_n_codebooks": 12, "coarse_codebook_size": 20}
AUDIO |= {"semantic_shift_factor": 3, "coarse_shift_factor": 1, "t_text": 8, "t_audio": 40}
WINDOW = {"attention_sliding_window_size": 4, "global_every_n_layers": 2}
OPTIONS = {"bias": True, "use_qk_norm": True, "tie_word_embeddings": False, "embed_scale_factor": 2.0}
OPTIONS |= {"activation_f": "gelu", "rope_theta": 100.0}
VARIANTS = {
    "text": {},
    "text with a window": WINDOW,
    "text with every option": OPTIONS,
    "13 streams": AUDIO,
    "13 streams with a window": AUDIO | WINDOW,
    "semantic alone, and the prompt": AUDIO
    | {"coarse_n_codebooks": 0, "semantic_n_codebooks": 2, "use_text_loss": True},
}


def random_model(**options):
    torch.manual_seed(0)
    model = GPT(GPTConfig(**BASE | options))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.2 + (parameter.dim() == 1)
    return model


def random_sides(config):
    """Pairs of (prompt, continuation, frames of context)."""
    rng = np.random.default_rng(0)

    def draw(n):
        return rng.integers(20, size=(n, max(1, len(config.audio_streams))))

    prompt, other, start = [1, 5, 9, 2, 7], [3, 4], draw(3)
    return [
        *((prompt, draw(5), 0), (prompt, draw(9), 0)),
        *((prompt, draw(9), 0), (other, draw(2), 0)),  # different prompts
        *((prompt, np.vstack([start, draw(4)]), 2), (prompt, np.vstack([start, draw(1)]), 2)),  # a shared context
        *((other, np.vstack([start, draw(2)]), 0), (other, start, 0)),  # one side begins the other
        *((prompt, draw(6), 0), (prompt, draw(6), 0), (prompt, draw(6), 0), (prompt, draw(6), 0)),  # equal shapes
    ]


def flat_batch(config, sides, paired):
    if config.audio_streams:
        rows = [stored(frames, context, prompt) for prompt, frames, context in sides]
    else:
        rows = [stored([*prompt, *frames[:, 0]], len(prompt) + context) for prompt, frames, context in sides]
    return pack([row_of(config, row) for row in rows], config, 2 if paired else 1)


def plain_losses(model, sides):
    w, config, rows = dict(model.named_parameters()), model.config, []
    for prompt, frames, context in sides:
        if config.audio_streams:
            losses = plain.audio_losses(w, config, prompt, frames, context)
        else:
            losses = plain.text_losses(w, config, prompt + frames[:, 0].tolist(), len(prompt) + context)
        rows.append(torch.stack([torch.stack(stream).mean() for stream in losses]))
    return torch.stack(rows)


def gradients(model, losses):
    mix = torch.randn(losses.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((losses * mix).mean(), list(model.parameters()))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_flat_batch_gives_the_losses_and_gradients_of_padded_rows(variant, paired):
    model = random_model(**VARIANTS[variant])
    sides = random_sides(model.config)
    batch = flat_batch(model.config, sides, paired)
    losses, expected = (model(batch) / batch.counts).float(), plain_losses(model, sides)
    torch.testing.assert_close(losses, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, losses), gradients(model, expected), atol=1e-5, rtol=0)


def test_a_pairs_prefix_is_computed_once_and_nothing_is_padded():
    config = random_model().config
    batch = flat_batch(config, random_sides(config)[:2], paired=True)
    assert batch.n_positions == 5 + (5 - 1) + (9 - 1)  # a side's last token is only a target
    assert batch.counts.tolist() == [[5], [9]]


def test_swapping_the_sides_negates_the_margin():
    model = random_model(**AUDIO)
    sides = random_sides(model.config)[:2]
    first, second = (model(flat_batch(model.config, order, True)).diff(dim=0) for order in (sides, sides[::-1]))
    torch.testing.assert_close(first, -second)
    assert first.abs().min() > 0.1


def test_chunked_logits_change_nothing_and_are_not_kept(monkeypatch):
    model = random_model(text_codebook_size=5000)
    batch = flat_batch(model.config, random_sides(model.config), paired=True)

    def losses_and_logits_kept():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            losses = model(batch)
        return losses, sum(
            x.numel() for x in kept if x.dim() == 2 and x.shape[1] >= 5000 and len(x) > model.config.n_embd
        )

    whole, n_kept = losses_and_logits_kept()
    assert n_kept >= batch.n_targets * 5000
    monkeypatch.setattr(scoring, "MAX_LOGITS", 30 * 5056)
    chunked, n_kept = losses_and_logits_kept()
    assert n_kept == 0
    torch.testing.assert_close(chunked, whole, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, chunked), gradients(model, whole))


def test_z_loss_adds_its_gradient_and_leaves_the_reported_loss():
    model = random_model()
    batch = flat_batch(model.config, random_sides(model.config), paired=False)
    hidden = model.hidden(batch.tokens, batch.position_ids, SegmentAttention(batch.segments))
    logits = hidden[batch.targets["text"][0]] @ model.embeddings["text"].weight[:70].T
    expected = model(batch).sum() + 0.1 * (logits.exp().sum(-1).log() ** 2).sum()
    with_z = model(batch, z_loss_scale=0.1)
    assert torch.equal(with_z, model(batch))
    torch.testing.assert_close(gradients(model, with_z.sum()), gradients(model, expected), atol=1e-4, rtol=1e-4)


def test_padding_ids_and_filler_have_no_probability():
    model = random_model(**AUDIO)
    for stream, n_real in (("text", 70), ("semantic_0", 31), ("coarse_11", 21)):
        probabilities = model.head(stream).logits(torch.randn(3, 24)).softmax(-1)
        assert probabilities.shape[1] % 64 == 0
        assert (probabilities > 0).sum(dim=1).tolist() == [n_real] * 3


def test_a_batch_with_nothing_to_score_gives_every_parameter_a_zero_gradient():
    model = random_model(**AUDIO)
    model(pack([], model.config, group_size=2)).sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_long_sums_keep_their_precision_in_bfloat16():
    model = random_model(**AUDIO | {"coarse_n_codebooks": 7, "t_audio": 1600, "block_size": 1608, "n_layer": 1})
    batch = flat_batch(model.config, [([1], np.random.default_rng(0).integers(20, size=(1500, 8)), 0)], paired=False)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rough = model(batch)
    assert rough.dtype == torch.float64
    torch.testing.assert_close(rough, model(batch), atol=0, rtol=1e-3)  # a bfloat16 sum is off by 4e-3 at best


def test_flops_agree_with_torchs_counter_on_the_matrix_products():
    from torch.utils.flop_counter import FlopCounterMode

    model = random_model(text_codebook_size=64)
    batch = flat_batch(model.config, random_sides(model.config)[:1], paired=False)
    with FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()
    attention = 2 * (9 * 10 // 2) * 12 * 32  # layers x visible pairs x 12 x heads' width
    counted = counter.get_flop_counts()["Global"]
    assert model.flops(batch) == counted[torch.ops.aten.mm] + attention
