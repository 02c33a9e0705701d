"""A model that follows its prompt: its rows, its sampler, and its way through the scripts."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests import plain
from tests.gpt.test_model import AUDIO, random_model
from tests.helpers import TINY, VOICE, metrics, read_jsonl, refused, run, write_jsonl
from tests.rows import drawn_row, generate, row_of, stored
from utils.data.batch import pack
from utils.data.contexts import ARTIST, Given, marked
from utils.data.folder import open_data
from utils.files import read_json
from utils.gpt.generator import load
from utils.gpt.loaded_model import LoadedModel
from utils.layouts.layout import Prompt, Request
from utils.nn.generation import Sampling, moves_on

SHAPE = {"semantic_n_codebooks": 1, "semantic_codebook_size": 2, "is_aligned": True, "semantic_shift_factor": 2}
SHAPE |= {"block_size": 68, "t_text": 8, "t_audio": 60}


@pytest.mark.parametrize("hears_itself", [True, False])
@pytest.mark.parametrize("n_context", [0, 3])
def test_samples_say_each_token_once_and_training_reads_them_as_the_sampler_did(hears_itself, n_context):
    model = random_model(**AUDIO | SHAPE, hears_itself=hears_itself)
    config = model.config
    ends = np.array(list(config.audio_streams.values()))
    context = marked(np.ones((n_context, len(ends)), int), ARTIST, ends)[: 4 * n_context]
    given = Given(context, context[:0], context[:0], False) if n_context else None
    requests = [Request(prompt, [], [i], given) for i, prompt in enumerate([[4, 4, 1], [2], [1, 2, 3, 4, 5]])]
    clips = generate(model, requests, Sampling(5.0, coarse_temperature=0), batch_size=2)
    for request, codes in zip(requests, clips, strict=True):
        assert codes[:, 0].sum() == len(request.prompt) + 1
        frames = np.vstack([context, codes])
        row = row_of(config, stored(frames, len(context), request.prompt))
        drawn = drawn_row(config, request, codes)
        assert np.array_equal(drawn.tokens, row.tokens[: len(drawn.tokens)])
        expected = plain.audio_losses(model.state_dict(), config, request.prompt, frames, len(context))
        assert model(pack([row], config))[0].tolist() == pytest.approx([float(sum(x)) for x in expected], rel=1e-4)
        hidden, _ = plain._audio_hidden(model.state_dict(), config, request.prompt, frames, len(context))
        logits = hidden[len(request.prompt) + 2 + len(context) :] @ model.heads["coarse_0"].weight[: ends[1]].T
        assert logits.argmax(dim=1)[: len(codes)].tolist() == codes[:, 1].tolist()


def durations(chances_of_staying, temperature, n):
    """Of the first token in each of n rows. The last chance is 0."""
    patience, generator = torch.zeros(n), torch.Generator().manual_seed(0)
    logits = (torch.tensor([stay, (1 - stay) / 2, (1 - stay) / 2]).log().expand(n, -1) for stay in chances_of_staying)
    moves = [moves_on(one, torch.rand(n, generator=generator), patience, temperature) for one in logits]
    return torch.stack(moves).int().argmax(dim=0) + 1


def test_durations_are_the_models_own_at_a_temperature_of_1_and_typical_at_0():
    chances = [0.8, 0.6, 0.6, 0.9, 0.0]  # no frame before the last is likelier to move on than to stay
    shares = durations(chances, 1.0, 20_000).bincount()[1:] / 20_000
    assert shares.tolist() == pytest.approx([0.2, 0.32, 0.192, 0.0288, 0.2592], abs=0.01)
    assert durations(chances, 0.0, 50).unique().tolist() == [3]  # the first at which under 1 / e of them are left


def test_a_voices_samples_keep_a_steady_pace_in_any_batch(voice):
    def frames(**settings):
        rows = load(voice / "run").generate(["abcd", "ca", "dcbadcb"], num_samples=6, **settings)
        return [row["token_frames"] for row in rows]

    steady, free = frames(), frames(temperature=1)
    assert steady == frames(batch_size=4) and free == frames(temperature=1, batch_size=4)
    assert np.std(steady[:6], axis=0).mean() < np.std(free[:6], axis=0).mean() / 2


def test_the_side_that_guidance_steers_away_from_reads_no_token():
    model, blank = random_model(**AUDIO | SHAPE), Sampling(5.0, guidance_scale=0, max_new_tokens=5)
    one, other = (generate(model, [Request([i] * 8, [], [0])], blank)[0] for i in (1, 2))
    assert np.array_equal(one, other)


def test_a_voice_learns_to_say_words_that_it_has_not_seen(voice):
    words = ["dcbadcb", "acacbdb"]
    run("sample.py", checkpoint=voice / "run", prompts=write_jsonl(voice / "new.jsonl", [{"prompt": w} for w in words]))
    codec = open_data(voice / "data", "").processor.codec
    for word, sample in zip(words, read_jsonl("out/samples/samples.jsonl"), strict=True):
        parts = np.split(codec.decode(np.array(sample["codes"])), np.cumsum(sample["token_frames"]) * 320)[1:-2]
        pitches = [np.abs(np.fft.rfft(part, 8000)).argmax() for part in parts]
        assert "".join("abcd"[int(np.clip(round(pitch / 500) - 1, 0, 3))] for pitch in pitches) == word


def test_samples_and_recordings_become_pairs_and_both_tuners_run(voice, tmp_path):
    (tmp_path / "short.py").write_text("def score(sample):\n    return -len(sample['audio'])\n")
    run("sample.py", checkpoint=voice / "run", prompts=voice / "data", num_samples=4, out_dir="samples")
    run("rank.py", samples="samples", reward="short.py:score")
    run("prepare_memmap.py", input="samples/pairs.jsonl", out_dir="pairs", val_fraction=0)
    run("train_dpo.py", data_dir="pairs", preload_checkpoint=voice / "run", out_dir="dpo", max_iters=1, dpo_beta=0.5)
    assert metrics(tmp_path / "dpo")[0]["train/loss"] == pytest.approx(1, abs=1e-4)
    first = read_jsonl(voice / "clips.jsonl")[0]
    pair = {"prompt": first["text"], "chosen_audio": str(voice / "0.wav"), "rejected_audio": str(voice / "1.wav")}
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "p.jsonl", [pair]), like=voice / "run", out_dir="recorded")
    sides = open_data(tmp_path / "recorded", "").splits["train"]
    assert [sides[i].frames[:, 0].sum() for i in (0, 1)] == [len(first["text"]) + 1] * 2
    online = {"preload_checkpoint": voice / "run", "prompts": voice / "data", "reward": "short.py:score"}
    run("train_grpo.py", **online, max_iters=12, learning_rate=3e-3, out_dir="grpo")
    lengths = [row["val/length"] for row in metrics(tmp_path / "grpo") if "val/length" in row]
    assert lengths[-1] < lengths[0] - 1


def test_a_voice_that_goes_on_with_unaligned_data_hears_itself(voice, audio):
    start = {"preload_checkpoint": voice / "run", "preload_strict": False}
    run("train_pretrain.py", **start, data_dir=audio / "clips", out_dir="run", max_iters=1)
    assert read_json(Path("run/model/config.json"))["hears_itself"]


def test_what_would_part_a_row_from_its_prompt_is_refused(voice, audio):
    training = TINY | {"data_dir": voice / "data", "max_iters": 1}
    assert "infill_augment=True can't" in refused("train_pretrain.py", **training, infill_augment=True)
    assert "--align=True" in refused("train_pretrain.py", data_dir=audio / "clips", hears_itself=False)
    assert "can't continue" in refused("sample.py", checkpoint=voice / "run", prompt="a", continue_from=voice / "0.wav")
    assert "nothing to say" in refused("sample.py", checkpoint=voice / "run")
    preparing = VOICE | {"input": voice / "clips.jsonl", "out_dir": "data"}
    assert "window_seconds" in refused("prepare_memmap.py", **preparing, window_seconds=1)
    assert "align would have no effect" in refused("prepare_memmap.py", input=voice, align=True, codec="kyutai/mimi")
    assert "another tokenizer" in refused("prepare_memmap.py", input=voice / "data", tokenizer="bytes", out_dir="data")
    wrong = [{"file_name": str(voice / "0.wav"), "text": "ab" * 99}]
    assert "line 1" in refused("prepare_memmap.py", input=write_jsonl(voice / "x.jsonl", wrong), like=voice / "run")


def test_a_voice_that_would_stay_on_a_sound_for_ever_moves_on(voice):
    layout = LoadedModel.open(voice / "run" / "model", torch.device("cpu"), "float32").layout
    drafts, row = layout.drafts(layout.requests([Prompt("", "a", {})], print), None), np.zeros(1, int)
    for step in range(drafts.n_steps):
        drafts.append(row, np.array([step]), np.zeros((1, len(layout.n_drawn_ids)), int))
    assert np.bincount(drafts.result(0)[:, 0].cumsum()).tolist() == [20, 21, 21]
