import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.audio_steps import FULL_SIZE
from model import GPT, GPTConfig
from tests.gpt.test_model import AUDIO, OPTIONS, WINDOW, random_model
from tests.helpers import read_jsonl, refused, run, write_jsonl
from tests.peers import save_tiny
from tests.rows import bare_layout, generate
from utils.data.batch import Segment, pack
from utils.data.contexts import Given
from utils.data.folder import open_data
from utils.errors import UserError
from utils.gpt.loaded_model import LoadedModel
from utils.layouts.layout import Prompt, Request
from utils.nn.attention import SegmentAttention
from utils.nn.frozen import FrozenLinear
from utils.nn.generation import Sampler, Sampling, draw

PROMPTS = [[1, 5, 9, 2, 7], [3], [1, 5, 9, 2, 7], [8, 8], [4, 6, 2]]
BATCH_SIZES = [None, 1, 2, 3]


@torch.no_grad()
def next_logits(model, tokens, stream):
    tokens = torch.tensor(tokens)
    hidden = model.hidden(tokens, torch.arange(len(tokens)), SegmentAttention((Segment(len(tokens)),)))
    return model.head(stream).logits(hidden[-1])[: model.head(stream).n_ids]


def uncached_text(model, prompt, ends, guidance):
    ids = []
    while len(prompt + ids) <= model.config.block_size and not set(ids) & set(ends):
        prompted, blank = (next_logits(model, [[i] for i in start + ids], "text") for start in (prompt, [0]))
        ids.append((blank + guidance * (prompted - blank)).argmax().item())
    return ids


def uncached_audio(model, prompt, context, n_most):
    config = model.config
    sizes, frames, length = list(config.audio_streams.values()), {}, len(context) + n_most
    tokens = [[token] + [-1] * len(sizes) for token in prompt] + [[-1] + [size + 1 for size in sizes]]
    for step in range(100):
        row = [-1]
        for s, (stream, shift) in enumerate(zip(config.audio_streams, config.delays, strict=True)):
            frame = step - shift
            if 0 <= frame < len(context):
                frames[frame, s] = context[frame][s]
            elif 0 <= frame < length:
                may_end = s == 0 and frame > len(context)
                frames[frame, s] = next_logits(model, tokens, stream)[: sizes[s] + may_end].argmax().item()
                length = frame if frames[frame, s] == sizes[s] else length
            row.append(frames[frame, s] if 0 <= frame < length else sizes[s] + (frame != length))
        tokens.append(row)
    return [[frames[frame, s] for s in range(len(sizes))] for frame in range(length)]


@pytest.mark.parametrize(("options", "guidance"), [({}, 1), (OPTIONS | WINDOW, 1), (OPTIONS, 2)])
def test_cached_text_equals_uncached_token_for_token(options, guidance):
    model, ends = random_model(**options).eval(), [11, 12, 13]
    expected = [uncached_text(model, p, ends, guidance) for p in PROMPTS]
    for batch_size in BATCH_SIZES:
        requests = [Request(p, [0], [0]) for p in PROMPTS]
        results = generate(model, requests, Sampling(0, guidance_scale=guidance), ends, batch_size)
        assert [ids[:, 0].tolist() for ids in results] == expected, batch_size
    assert len({len(ids) for ids in results}) > 1


@pytest.mark.parametrize("options", [{"coarse_n_codebooks": 0}, {"coarse_n_codebooks": 3} | WINDOW, {}])
def test_cached_audio_equals_uncached_keeps_its_context_and_holds_only_real_codes(options):
    model = random_model(**AUDIO | options).eval()
    model.heads["semantic_0"].weight.data[30] *= 3  # so that some clips end by themselves
    n_streams = len(model.config.audio_streams)
    contexts = [np.random.default_rng(n).integers(20, size=(n, n_streams)) for n in (0, 1, 0, 6, 0)]
    requests = [
        Request(prompt, [], [0], Given(c, c, c[:0], False)) for prompt, c in zip(PROMPTS, contexts, strict=True)
    ]
    expected = [uncached_audio(model, p, c, 12)[len(c) :] for p, c in zip(PROMPTS, contexts, strict=True)]
    for batch_size in BATCH_SIZES:
        results = generate(model, requests, Sampling(0, max_new_tokens=12), [], batch_size)
        assert [codes.tolist() for codes in results] == expected, batch_size
    assert all((codes < list(model.config.audio_streams.values())).all() for codes in results)
    assert len({len(codes) for codes in results}) > 1


def test_samples_of_one_prompt_are_independent_from_the_first_token_and_of_their_batch():
    model = random_model().eval()
    requests = [Request([1, 5], [0], [7, i]) for i in range(4000)]
    results = generate(model, requests, Sampling(0.8, max_new_tokens=2), [])
    shares = np.bincount([ids[0, 0] for ids in results], minlength=70) / 4000
    assert shares == pytest.approx((next_logits(model, [[1], [5]], "text") / 0.8).softmax(0).numpy(), abs=0.02)
    assert np.array_equal(generate(model, requests[5:8], Sampling(0.8, max_new_tokens=2), []), results[5:8])


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0), Sampling(top_k=3)])
def test_logits_that_are_not_finite_are_refused(sampling):
    model = random_model()
    model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="aren't finite"):
        generate(model, [Request([1], [], [0])], sampling, [])


def test_coarse_streams_can_have_their_own_temperature():
    model = random_model(
        **AUDIO | {"semantic_shift_factor": 0}
    ).eval()  # the first frame's two streams are drawn at once
    requests = [Request([1, 5], [], [i]) for i in range(30)]
    for temperatures, is_varied in (((1, 0), [True, False]), ((0, 1), [False, True])):
        sampling = Sampling(temperatures[0], max_new_tokens=1, coarse_temperature=temperatures[1])
        first_frames = np.stack([codes[0] for codes in generate(model, requests, sampling, [])])
        assert [len(set(column)) > 1 for column in first_frames.T[:2]] == is_varied
    with pytest.raises(UserError, match="no coarse streams"):
        bare_layout(random_model().config).refuse(vars(sampling))


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(None, 1, {0, 1, 2, 3}), (3, 1, {1, 2, 3}), (None, 0.7, {1, 3}), (2, 0.55, {1}), (9, 1e-9, {1})],
)
def test_top_k_then_top_p_leave_at_least_one_id(top_k, top_p, kept):
    logits = torch.tensor([0.05, 0.5, 0.15, 0.3, 0]).log().expand(101, -1)
    picks = draw(logits[:, None], torch.linspace(0, 1, 101)[:, None], torch.ones(1), top_k, top_p)
    assert set(picks[:, 0].tolist()) == kept


def test_greedy_text_equals_transformers_generate(text, tmp_path):
    theirs = save_tiny(tmp_path / "m", text / "corpus", family="Mistral", sliding_window=6)
    run("sample.py", checkpoint=tmp_path / "m", prompt="the cat", temperature=0, max_new_tokens=40, out_dir="s")
    expected = theirs.generate(torch.tensor([list(b"the cat")]), max_new_tokens=40, do_sample=False)[0, 7:]
    assert read_jsonl(tmp_path / "s" / "samples.jsonl")[0]["ids"] == expected.tolist()


def test_overfit_clips_of_6_and_11_frames_stop_at_those_lengths(tmp_path):
    clips = {name: np.random.default_rng(n).integers(16, size=(n, 3)) for name, n in (("a", 6), ("b", 11))}
    for name, codes in clips.items():
        np.save(f"{name}.npy", codes)
    write_jsonl(tmp_path / "m.jsonl", [{"file_name": f"{name}.npy", "text": name} for name in clips])
    run(
        "prepare_memmap.py",
        input="m.jsonl",
        out_dir="d",
        val_fraction=0,
        semantic_codebook_size=16,
        coarse_codebook_size=16,
    )
    run(
        "train_pretrain.py",
        data_dir="d",
        out_dir="run",
        max_iters=120,
        learning_rate=0.01,
        n_layer=2,
        d_head=8,
        block_size=32,
    )
    run("sample.py", checkpoint="run", prompts="m.jsonl", temperature=0, out_dir="s")
    for sample in read_jsonl(tmp_path / "s" / "samples.jsonl"):
        assert (
            sample["codes"]
            == np.load(tmp_path / "s" / sample["file_name"]).tolist()
            == clips[sample["prompt"]].tolist()
        )


def test_a_prompt_past_t_text_is_refused_in_training_and_in_sampling_unless_it_may_be_cut(audio, pretrain):
    output = refused("train_pretrain.py", **pretrain, t_text=2)
    lengths = open_data(audio / "clips", "").splits["train"].index["prompt_length"]
    assert f"{(lengths > 2).sum()} have a prompt longer than t_text=2" in output and "--t_text=3" in output
    run("train_pretrain.py", **pretrain | {"max_iters": 1}, t_text=2, long_rows="force")
    settings = {"checkpoint": pretrain["out_dir"], "max_new_tokens": 3}
    assert "--cut_prompts=True" in refused("sample.py", **settings, prompt="cat")
    assert "1 prompts are cut" in run("sample.py", **settings, prompt="cat", cut_prompts=True, out_dir="cut")
    run("sample.py", **settings, prompt="ca", out_dir="short")
    assert read_jsonl("cut/samples.jsonl")[0]["codes"] == read_jsonl("short/samples.jsonl")[0]["codes"]


def test_a_step_in_bfloat16_casts_no_weight(text):
    model = LoadedModel.open(text / "run" / "model", torch.device("cpu"), "bfloat16")
    prompts, casts = [Prompt("", "the", {})], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if (
                "to" in function.name().replace("::", "_").replace(".", "_").split("_")
                and result.dtype != args[0].dtype
            ):
                casts.append(result.numel())
            return result

    with Watch():
        model.sample(model.layout.requests(prompts, print), [(0, 0)], Sampling(0, max_new_tokens=5), 0)
    assert casts and max(casts) < 500


def test_rows_leave_when_they_end_others_enter_and_each_prompt_is_computed_once(monkeypatch):
    model, passes = random_model().eval(), []
    hidden = model.hidden
    monkeypatch.setattr(model, "hidden", lambda tokens, *rest: passes.append(len(tokens)) or hidden(tokens, *rest))
    requests = [Request([1, 5, 9, 2, 7, 3, 4 + i // 12], [0], [i]) for i in range(24)]
    lengths = [len(ids) for ids in generate(model, requests, Sampling(), list(range(10)), batch_size=4)]
    assert max(lengths) > 3 * np.median(lengths)
    assert sum(n for n in passes if n <= 4) == sum(lengths)  # no step has a row that has ended
    assert sum(n for n in passes if n > 4) <= 3 * 6  # a prompt may be in the two passes around its group's start
    assert len(passes) < sum(lengths) / 4 + max(lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_linear_layer_gives_the_plain_product_for_any_number_of_rows(dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(301, 256), torch.randn(301)
    layer = FrozenLinear(weight, bias, torch.device("cpu"), dtype)
    for x in (torch.randn(n, 256).to(dtype) for n in (1, 7, 300)):
        torch.testing.assert_close(
            layer(x), torch.nn.functional.linear(x, weight.to(dtype), bias.to(dtype)), rtol=0.02, atol=1e-3
        )


def test_8_bit_weights_are_within_half_a_step_of_their_own_for_any_number_of_rows():
    torch.manual_seed(0)
    weight, bias = torch.rand(70, 24), torch.randn(70)
    layer = FrozenLinear(weight, bias, torch.device("cpu"), torch.int8)
    held = (layer(torch.eye(24)) - bias).T
    assert 0.4 / 255 < (held - weight).abs().max() < 0.501 / 255
    for x in (torch.randn(n, 24) for n in (0, 1, 7, 300)):
        torch.testing.assert_close(layer(x), x @ held.T + bias)


def test_8_bit_weights_are_refused_where_they_cannot_work(text):
    assert "only on a CPU" in refused("sample.py", checkpoint=text / "run", prompt="a", dtype="int8", compile=True)
    assert "dtype" in refused("train_grpo.py", preload_checkpoint=text / "run", dtype="int8")


@pytest.mark.parametrize("narrow", ["float16", "int8"])
def test_narrow_weights_on_a_cpu_give_the_float32_models_losses_and_tokens(text, narrow):
    ours, exact = (LoadedModel.open(text / "run/model", torch.device("cpu"), dtype) for dtype in (narrow, "float32"))
    requests = exact.layout.requests([Prompt("", "the cat", {})], print)
    samples = [model.sample(requests, [(0, 0), (0, 1)], Sampling(max_new_tokens=8), 0) for model in (ours, exact)]
    batch = pack([exact.layout.drawn_row(0, requests[0], one) for one in samples[1]], exact.layout.shape)
    assert samples[0] == samples[1]
    torch.testing.assert_close(ours.losses(batch), exact.losses(batch), rtol=1e-3, atol=0)


def test_compiled_blocks_that_are_wide_enough_to_be_packed_give_the_uncached_tokens():
    torch.manual_seed(0)
    config = GPTConfig(
        text_codebook_size=30, block_size=12, n_layer=1, n_head=4, n_kv_head=1, d_head=64, n_embd=256, d_mlp=256
    )
    model = GPT(config).eval()
    sampler = LoadedModel(
        config, model.get_parameter, bare_layout(config), torch.device("cpu"), torch.float32, True
    ).sampler
    results = sampler.generate([Request(prompt, [], [0]) for prompt in PROMPTS[:1] * 2], Sampling(0))
    assert [ids.ravel().tolist() for ids in results] == [uncached_text(model, PROMPTS[0], [], 1)] * 2


def test_a_step_of_the_full_size_model_reads_nothing_back_but_its_ids(monkeypatch):
    """Reading a value back fails on the meta device."""
    copies = []

    def to_host(picks):
        copies.append(tuple(picks.shape))
        return torch.zeros(picks.shape, dtype=picks.dtype)

    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    monkeypatch.setattr(Sampler, "autocast", lambda _: contextlib.nullcontext())
    with torch.device("meta"):
        model = GPT(replace(FULL_SIZE, n_layer=1, semantic_shift_factor=1, coarse_shift_factor=0))
    generate(model, [Request([1, 2], [], [i]) for i in range(3)], Sampling(top_p=0.9, max_new_tokens=2))
    assert copies == [(3, 13)] * 3
