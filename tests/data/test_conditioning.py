import csv
import json

import numpy as np
import pytest
import soundfile
import torch

from tests import plain
from tests.helpers import TINY, metrics, read_jsonl, refused, run, tone, weights, write_jsonl
from tests.rows import bare_layout
from utils.data.batch import RowShape
from utils.data.conditioning import Chances, Conditioning, read_artists, read_originals
from utils.data.contexts import ARTIST, room_for
from utils.data.folder import open_data
from utils.data.stand_ins import stage_share
from utils.gpt.storage import open_model
from utils.layouts.delay import undo_delay
from utils.prepare.splits import hold_out, joined_by

END, FILLER, PLACES = 16, 17, np.arange(24)


def conditioning(songs, block_size=64, **chances):
    data = open_data(songs / "data", "")
    shifts = {"semantic_shift_factor": 2, "coarse_shift_factor": 1}
    layout = bare_layout(RowShape(**data.streams, **shifts, block_size=block_size, t_text=8, t_audio=block_size - 8))
    links = (read_artists(data, "train"), read_originals(data, "train"))
    return Conditioning(data.splits["train"], layout, 1, Chances(**chances), *links, takes_any_window=True)


def unpack(row, layout):
    """A row's frames before its target, and the target's frames, as lists."""
    audio = row.tokens[:, 0] == -1
    targets = undo_delay(row.targets[audio, 1:], layout.shape.delays)
    inputs = undo_delay(np.vstack([row.tokens[audio, 1:][1:], [[0] * 3]]), layout.shape.delays)
    n_context = int((targets[:, 0] == -1).sum())
    assert (targets[:n_context] == -1).all() and (targets[n_context:] != -1).all()
    return inputs[:n_context].tolist(), targets[n_context:].tolist()


def holds(whole, part):
    return any(whole[i : i + len(part)] == part for i in range(len(whole) + 1))


def frames_of(c):
    return [c.split[i].frames.tolist() for i in PLACES]


def test_an_artists_row_starts_with_an_excerpt_of_another_of_theirs(songs):
    c = conditioning(songs, artist=1)
    frames, artists = frames_of(c), [meta["artist"] for meta in read_jsonl(songs / "data" / "metas_tr.jsonl")]
    for i, row in enumerate(c.rows(PLACES, 0)):
        (*excerpt, mark), target = unpack(row, c.layout)
        assert mark == [END] * 3 and target == [*frames[i], [END] * 3] and 0 < len(excerpt) <= 13
        assert any(holds(frames[j], excerpt) for j in PLACES if j != i and artists[j] == artists[i])


def test_a_cover_starts_with_its_original_and_an_original_with_nothing(songs):
    c = conditioning(songs, cover=1)
    frames = frames_of(c)
    for i, row in enumerate(c.rows(PLACES, 0)):
        expected = [*frames[i - i % 3], [FILLER] * 3, [END] * 3] if i % 3 else []
        assert unpack(row, c.layout) == (expected, [*frames[i], [END] * 3])


@pytest.mark.parametrize("block_size", [64, 20])
def test_an_infilled_row_is_its_clip_with_the_span_last(songs, block_size):
    c = conditioning(songs, block_size, infill=1)
    for frames, row in zip(frames_of(c), c.rows(PLACES, 0), strict=True):
        context, (*span, end) = unpack(row, c.layout)
        mark = context.index([END] * 3)
        assert context[mark - 2 : mark] == [[FILLER] * 3] * 2 and end == [END] * 3 and span
        rebuilt = context[mark + 1 :] + span + context[: mark - 2]
        assert rebuilt == frames if block_size == 64 else holds(frames, rebuilt)


@pytest.mark.parametrize("block_size", [64, 20])
def test_draws_depend_on_epoch_and_row_alone_and_sizes_are_exact(songs, block_size):
    c = conditioning(songs, block_size, artist=0.4, cover=0.5, infill=0.5, no_semantic=0.3, no_prompt=0.25)
    epochs = [c.rows(PLACES, epoch) for epoch in range(30)]
    for epoch, rows in enumerate(epochs):
        assert c.sizes(PLACES, epoch).tolist() == [len(row.tokens) for row in rows]
        assert max(len(row.tokens) for row in rows) <= block_size
    assert all(np.array_equal(c.rows(PLACES[i : i + 1], 3)[0].tokens, epochs[3][i].tokens) for i in PLACES)
    assert len({row[0].tokens.tobytes() for row in epochs}) > 5
    rows = [row for rows in epochs for row in rows]
    assert np.mean([row.tokens[0, 0] == -1 for row in rows]) == pytest.approx(0.25, abs=0.05)
    assert np.mean([not np.isin(row.tokens[:, 1], range(END)).any() for row in rows]) == pytest.approx(0.3, abs=0.05)
    assert all((row.targets[:, 1] >= 0).any() for row in rows)


def test_splitting_and_staging_keep_a_family_whole(songs, tmp_path):
    with (songs / "metadata.csv").open() as file:
        rows = [
            {
                "file_name": str(songs / r["file_name"]),
                "text": "a",
                "cover_of": r["cover_of"] and str(songs / r["cover_of"]),
            }
            for r in csv.DictReader(file)
        ]
    rows[2]["cover_of"] = rows[1]["file_name"]  # a cover of a cover
    run(
        "prepare_memmap.py",
        input=write_jsonl(tmp_path / "r.jsonl", rows),
        like=songs / "data",
        out_dir="d",
        val_fraction=0.4,
    )
    held = [int(meta["file_name"][:-4]) // 3 for meta in read_jsonl(tmp_path / "d" / "metas_val.jsonl")]
    assert held and all(held.count(family) == 3 for family in held)

    data = open_data(songs / "data", "x")
    assert json.loads((data.path / "info_val.json").read_text())[songs.name]["idx_map"] == {"0": [1, 2], "3": [4, 5]}
    shares = [
        open_data(*stage_share(data, tmp_path, node, 2, False)).splits["train"].index["number"] for node in (0, 1)
    ]
    assert sorted(np.concatenate(shares)) == list(PLACES)
    assert all(set(np.bincount(share // 3)) == {0, 3} for share in shares)


@pytest.mark.parametrize(
    ("change", "cause"), [({"cover_of": "none.wav"}, "no other row"), ({"split": "val"}, "different splits")]
)
def test_a_cover_without_its_original_is_refused_with_its_line(tmp_path, change, cause):
    rows = [{"file_name": tone(tmp_path / f"{i}.wav", 300, 0.3), "text": "a", "split": "train"} for i in range(2)]
    rows[1] |= {"cover_of": "0.wav"} | change
    message = refused("prepare_memmap.py", input=write_jsonl(tmp_path / "r.jsonl", rows))
    assert "line 2" in message and cause in message


def test_a_setting_that_the_data_cannot_support_names_the_column(pretrain, text, dpo):
    assert "'artist'" in refused("train_pretrain.py", **pretrain, allow_artist=True)
    assert "'cover_of'" in refused("train_pretrain.py", **pretrain, allow_cover=True)
    assert "documents" in refused("train_pretrain.py", **pretrain, sentence_windows=True)
    for name in ("infill_augment", "dropout_semantic", "suppress_text"):
        assert "recordings" in refused("train_pretrain.py", **pretrain | {"data_dir": text / "corpus", name: True})
    assert "prepared" in refused("train_dpo.py", **dpo, allow_artist=True)


def test_with_suppress_text_the_prompts_make_no_difference(songs, pretrain, tmp_path):
    (tmp_path / "m.csv").write_text(
        (songs / "metadata.csv")
        .read_text()
        .replace("tune", "another")
        .replace("\n", f"\n{songs}/")
        .replace(",0", f",{songs}/0")
        .removesuffix(f"{songs}/")
    )
    run("prepare_memmap.py", input=tmp_path / "m.csv", like=songs / "data", out_dir="d")
    for name, data in (("a", songs / "data"), ("b", "d")):
        run("train_pretrain.py", **pretrain | {"data_dir": data, "out_dir": name, "suppress_text": True})
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b")
    assert "reads none" in refused("sample.py", checkpoint="a", prompt="tune")


@pytest.fixture(scope="module")
def trained(songs):
    settings = {"allow_artist": True, "infill_augment": True, "allow_cover": 0.5, "max_iters": 5, "block_size": 80}
    run("train_pretrain.py", data_dir=songs / "data", out_dir=songs / "run", **TINY | settings)
    return songs / "run"


@pytest.mark.parametrize("seconds", [0.6, 4])
def test_an_infilled_clip_keeps_the_codes_outside_its_span(trained, tmp_path, seconds):
    tone(tmp_path / "in.wav", 300, seconds)
    span = {"infill_audio": "in.wav", "infill_start": 0.2, "infill_end": 0.4}
    output = run("sample.py", checkpoint=trained, out_dir="s", num_samples=3, max_new_tokens=7, **span)
    codes = open_model(trained / "model").processor.codec.encode(soundfile.read("in.wav")[0]).tolist()
    for sample in read_jsonl(tmp_path / "s" / "samples.jsonl"):
        start, stop = sample["new_frames"]
        assert 5 == start < stop <= 12 and sample["codes"][:start] + sample["codes"][stop:] == codes[:5] + codes[10:]
    assert ("reads only" in output) == (seconds == 4) and "warning" not in output
    assert "infill_end" in refused("sample.py", checkpoint=trained, infill_audio="in.wav", infill_start=0.2)


def test_samples_with_a_reference_become_pairs_that_hold_it(trained, songs, audio, tmp_path):
    prompts = [{"prompt": "a", "reference_audio": str(songs / f"00{i}.wav")} for i in (0, 1)]
    run("sample.py", checkpoint=trained, prompts=write_jsonl(tmp_path / "p.jsonl", prompts), out_dir="s", num_samples=2)
    (tmp_path / "mine.py").write_text("def first(sample): return sample['id'].endswith('0')")
    run("rank.py", samples="s", reward="mine.py:first")
    run("prepare_memmap.py", input="s/pairs.jsonl", out_dir="d", val_fraction=0)
    rows, clips = (open_data(path, "").splits["train"] for path in (tmp_path / "d", songs / "data"))
    for i, sample in enumerate(read_jsonl(tmp_path / "s" / "samples.jsonl")):
        reference = clips[i // 2].frames[: room_for(ARTIST, open_model(trained / "model").config.max_frames)].tolist()
        assert rows[i ^ 1].frames.tolist() == [*reference, [END] * 3, *sample["codes"]]
        assert rows[i ^ 1].spans[0, 0] == len(reference) + 1
    output = run("sample.py", checkpoint=audio / "run", out_dir="t", original_audio=songs / "000.wav")
    assert "wasn't pretrained with allow_cover" in output


def test_a_pairs_context_is_read_once_and_never_scored(trained, songs, dpo, tmp_path):
    names = ("original_audio", "rejected_audio", "chosen_audio")
    pair = {"prompt": "ab"} | {name: str(songs / f"00{i}.wav") for i, name in enumerate(names)}
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "p.jsonl", [pair]), like=trained, out_dir="d", val_fraction=0)
    output = run("train_dpo.py", **dpo | {"data_dir": "d", "preload_checkpoint": trained, "dry_run": True})
    original, *sides = (open_data(songs / "data", "").splits["train"][i].frames.tolist() for i in range(3))
    context = [*original, [FILLER] * 3, [END] * 3]
    n_positions = int(output.split("tokens (")[1].split(",")[0])
    assert n_positions <= 2 + len(context) + sum(len(side) + 3 for side in sides)

    run("train_dpo.py", **dpo | {"data_dir": "d", "preload_checkpoint": trained})
    cache = json.loads(next(dpo["cache_dir"].glob("*.json")).read_text())["train"]
    config = open_model(trained / "model").config
    for row, side in enumerate(sides):
        losses = plain.audio_losses(weights(trained), config, [97, 98], context + side, len(context))
        assert list(cache[str(row)].values()) == pytest.approx([torch.stack(s).mean().item() for s in losses], abs=1e-5)


def test_contexts_stay_out_of_a_plan_on_random_rows_and_true_is_not_one(songs, pretrain):
    plan = run("train_pretrain.py", "config/pretrain_music.py", dry_run=True, allow_artist=True)
    assert "on random rows these have no effect: allow_artist" in plan
    pretrain |= {"data_dir": songs / "data"}
    run("train_pretrain.py", **pretrain, allow_artist=True)
    assert "allow_artist was 0.5" in refused("train_pretrain.py", **pretrain, allow_artist=1)


def test_one_large_family_is_never_the_validation_split():
    originals = np.where((np.arange(200) > 0) & (np.arange(200) < 150), 0, -1)
    for seed in range(20):
        held = hold_out(joined_by(np.arange(200, dtype=np.uint64), originals[:, None]), np.zeros(200), 0.1, seed)
        assert held.sum() == 20 and not held[:150].any()
