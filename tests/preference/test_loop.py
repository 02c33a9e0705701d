"""Sample, rank, prepare, tune and evaluate."""

import json
import math

import numpy as np
import pytest
import soundfile
import torch
import transformers

from tests import plain
from tests.data.reading import prepare, rows_of
from tests.helpers import launch, metrics, read_jsonl, refused, run, snapshot, summary, weights, write_jsonl
from tests.rows import bare_layout
from utils.audio.melodies import pitch_accuracy, play, write_melodies
from utils.audio.recordings import Clip, read_recording
from utils.data.folder import open_data
from utils.data.selection import examples_of
from utils.gpt.storage import open_model
from utils.preference.comparison import share_with_interval
from utils.rewards.judges import Rewards
from utils.rewards.recogniser import Recogniser

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture
def sampling(audio, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfcat\r\n\r\ndog\r\n")
    (tmp_path / "mine.py").write_text("def length(s):\n    return len(s.get('audio', s.get('text')))\n")
    return {
        "checkpoint": audio / "run",
        "prompts": "prompts.txt",
        "num_samples": 5,
        "batch_size": 3,
        "out_dir": tmp_path / "s",
    }


def test_sampling_over_ranks_or_across_an_interruption_gives_the_same_samples(sampling, tmp_path):
    run("sample.py", **sampling)
    path = sampling["out_dir"] / "samples.jsonl"
    whole = path.read_bytes()
    assert [row["prompt"] for row in read_jsonl(path)] == ["cat"] * 5 + ["dog"] * 5
    assert soundfile.info(path.with_name("00001_004.wav")).frames == 320 * len(read_jsonl(path)[-1]["codes"])
    path.write_bytes(whole[: len(whole) // 2])
    assert "there already" in run("sample.py", **sampling)
    assert path.read_bytes() == whole
    launch("sample.py", **sampling | {"out_dir": tmp_path / "two"}, ranks=2)
    assert (tmp_path / "two" / "samples.jsonl").read_bytes() == whole
    before = snapshot(sampling["out_dir"])
    assert "temperature" in refused("sample.py", **sampling, temperature=0.5)
    assert "dtype was float32, now int8" in refused("sample.py", **sampling, dtype="int8")
    assert "the prompts changed" in refused("sample.py", **sampling | {"prompts": None, "prompt": "mat"})
    assert snapshot(sampling["out_dir"]) == before


@pytest.mark.parametrize("kind", ["audio", "continued audio", "text"])
def test_ranked_samples_are_prepared_with_their_ids_unchanged_and_train(sampling, audio, text, dpo, tmp_path, kind):
    sampling |= {"text": {"checkpoint": text / "run"}, "continued audio": {"continue_from": audio / "0.wav"}}.get(
        kind, {}
    )
    run("sample.py", **sampling)
    run("rank.py", samples=sampling["out_dir"], reward="mine.py:length*2", out_dir="ranked", pairs_per_prompt=1)
    samples, pairs = read_jsonl(sampling["out_dir"] / "samples.jsonl"), read_jsonl(tmp_path / "ranked" / "pairs.jsonl")
    rows = rows_of(prepare("ranked/pairs.jsonl", tmp_path / "d", val_fraction=0))
    for pair, group, sides in zip(pairs, (samples[:5], samples[5:]), (rows[:2], rows[2:]), strict=True):
        lengths = [len(s["text"]) if kind == "text" else 320 * len(s["codes"]) for s in group]
        assert (pair["rejected_reward"], pair["chosen_reward"]) == (2 * min(lengths), 2 * max(lengths))
        for side, row in zip(("rejected", "chosen"), sides, strict=True):
            (sample,) = (s for s in group if s["id"] == pair[f"{side}_id"])
            expected = [[i] for i in sample["prompt_ids"] + sample["ids"]] if kind == "text" else sample["codes"]
            assert row.frames.tolist() == expected
            assert row.spans[0, 0] == {"audio": 0, "text": 3}.get(
                kind, len(rows_of(open_data(audio / "clips", ""))[0].frames) - 1
            )
    run("train_dpo.py", **dpo | {"data_dir": "d", "preload_checkpoint": sampling["checkpoint"]})
    assert metrics(dpo["out_dir"])[0]["train/loss"] == pytest.approx(0.01, abs=1e-5)
    other = audio / "run" if kind == "text" else text / "run"
    assert "another tokenizer or codec" in refused("prepare_memmap.py", input="ranked/pairs.jsonl", like=other)


def test_ties_and_small_margins_make_no_pair_and_rewards_add_up(sampling, tmp_path):
    write_jsonl(tmp_path / "own.jsonl", [{"prompt": "p", "text": "x" * n} for n in (1, 9, 4, 6, 5, 5)])
    (tmp_path / "other.py").write_text("def one(s):\n    return 1\ndef broken(s):\n    return s['nope']\n")
    for min_margin, expected in ((0, [(9, 1), (6, 4)]), (2.5, [(9, 1)])):
        run("rank.py", samples="own.jsonl", reward="mine.py:length,other.py:one*-0.5", min_margin=min_margin)
        pairs = read_jsonl(tmp_path / "pairs.jsonl")
        assert [(pair["chosen_reward"] + 0.5, pair["rejected_reward"] + 0.5) for pair in pairs] == expected
    assert len(rows_of(prepare("pairs.jsonl", tmp_path / "d"))) == 2
    assert "other.py, line 4" in refused("rank.py", samples="own.jsonl", reward="other.py:broken")
    assert "No pair" in refused("rank.py", samples="own.jsonl", reward="other.py:one")
    assert len(read_jsonl(tmp_path / "pairs.jsonl")) == 1


def test_a_reward_writes_the_filter_of_prepared_pairs(sampling, text, dpo, tmp_path):
    run("rank.py", data_dir=text / "pairs", reward="mine.py:length", filtered_indices_path="keep.json", min_margin=2)
    rows = read_jsonl(text / "pairs.jsonl")[:23]
    kept = [2 * i + s for i, row in enumerate(rows) if len(row["chosen"]) >= len(row["rejected"]) + 2 for s in (0, 1)]
    assert json.loads((tmp_path / "keep.json").read_text())["train"] == kept
    assert f"keeps {len(kept)} of 46" in run("train_dpo.py", **dpo, filtered_indices_path="keep.json")


def test_pitch_accuracy_counts_the_right_notes():
    wave = play(list("CEFB"), timbre=1)
    assert [pitch_accuracy(wave, 16_000, prompt) for prompt in ("C E F B", "C F F B", "C E F B A")] == [1, 0.75, 0.8]


def test_the_demos_clips_have_fumbles_and_its_pairs_differ_by_one(tmp_path):
    def accuracy(name, prompt):
        return pitch_accuracy(*soundfile.read(tmp_path / name), prompt)

    clips, pairs = write_melodies(tmp_path, 0)
    rows = [line.split(",") for line in clips.read_text().splitlines()[1:101]]
    assert np.mean([accuracy(*row) for row in rows]) == pytest.approx(0.7, abs=0.07)
    for pair in read_jsonl(pairs)[:20]:
        assert [accuracy(pair[side], pair["prompt"]) for side in ("chosen_audio", "rejected_audio")] == [1, 0.75]


@pytest.mark.download
def test_whisper_scores_equal_its_own_forward_pass_and_both_recognisers_hear_real_digits(real_data):
    waves = [
        read_recording(Clip(real_data / f"speech/recordings/{digit}_theo_1.wav"), 16_000) for digit in (0, 1, 4, 7)
    ]
    waves = [wave / np.abs(wave).max() for wave in waves]
    for name in ("openai/whisper-tiny", "facebook/wav2vec2-base-960h"):
        recogniser = Recogniser(name, torch.device("cpu"))
        for is_whole in (False, True):
            heard = recogniser.log_likelihoods(waves, WORDS, is_whole).argmax(dim=1)
            assert (heard == torch.tensor([0, 1, 4, 7])).sum() >= 3
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    features = processor(waves[3], sampling_rate=16_000, return_tensors="pt").input_features
    spellings = []
    for spelling in ("Seven more", "seven more"):
        opened = f"<|startoftranscript|><|en|><|transcribe|><|notimestamps|> {spelling}"
        ids = processor.tokenizer.encode(opened, add_special_tokens=False)
        logp = model(features, decoder_input_ids=torch.tensor([ids])).logits[0].log_softmax(dim=1)
        spellings.append((logp[3, ids[4]] + logp[4, ids[5]]).item())
    recogniser = Recogniser("openai/whisper-tiny", torch.device("cpu"), 30)
    ours = recogniser.log_likelihoods(waves[3:], ["Seven more", "SEVEN MORE"], False)
    assert ours[0].tolist() == pytest.approx([np.logaddexp(*spellings)] * 2, abs=1e-3)


@pytest.mark.download
def test_a_text_reward_model_prefers_what_it_was_trained_to(real_data, tmp_path):
    rewards = Rewards(["model:distilbert/distilbert-base-uncased-finetuned-sst-2-english"], torch.device("cpu"))
    good, bad = rewards.score(
        [{"id": 0, "prompt": "The film was", "text": word} for word in ("superb", "awful")], tmp_path
    )
    assert good["reward"] > math.log(0.9) and bad["reward"] < math.log(0.1)
    padded, _ = rewards.score([bad, good | {"text": "much longer than the other one"}])
    assert padded["reward"] == pytest.approx(bad["reward"], abs=1e-4)


def evaluate(**settings):
    return json.loads(run("evaluate.py", **settings))


def test_evaluate_agrees_with_the_trainers_and_counts_bits_by_character(text, audio, dpo):
    result = evaluate(checkpoint=audio / "run", data_dir=audio / "clips")["data"]
    assert result["loss"] == pytest.approx(summary(audio / "run")["val/loss"], abs=1e-6)
    assert result["streams"]["coarse_1"] == pytest.approx(summary(audio / "run")["val/loss_coarse_1"], abs=1e-6)
    result = evaluate(checkpoint=text / "run", data_dir=text / "corpus")["data"]
    content = (text / "corpus.txt").read_text()
    held_out = content[int(len(content) * 0.8) :]
    assert result["perplexity"] == pytest.approx(math.exp(summary(text / "run")["val/loss"]), rel=1e-5)
    assert result["bits_per_character"] == pytest.approx(
        result["loss"] * (len(held_out.encode()) + 1) / math.log(2) / len(held_out)
    )
    run("train_dpo.py", **dpo)
    result = evaluate(checkpoint=dpo["out_dir"], baseline=text / "run", data_dir=text / "pairs")["data"]
    assert result["reward_accuracy_mean"]["value"] == summary(dpo["out_dir"])["val/reward_accuracy"]


def test_reranking_gives_the_plain_models_top_1_and_reciprocal_rank(text, tmp_path):
    config, candidates = open_model(text / "run" / "model").config, [" cat", " zzq", " dog", " the"]
    totals = [sum(plain.text_losses(weights(text / "run"), config, [*b"a", *c.encode()], 1)[0]) for c in candidates]
    best, _, third, _ = np.argsort(totals).tolist()
    rows = [{"context": "a", "candidates": candidates, "answer": answer} for answer in (1.0 * best, candidates[third])]
    result = evaluate(checkpoint=text / "run", eval_tasks=write_jsonl(tmp_path / "t.jsonl", rows).name)["t.jsonl"]
    assert (result["top_1"]["value"], result["mean_reciprocal_rank"]) == (0.5, pytest.approx((1 + 1 / 3) / 2))


def test_side_by_side_gives_a_win_rate(sampling, audio, pretrain, tmp_path):
    assert share_with_interval(8, 10)["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    run("train_pretrain.py", **pretrain)
    result = evaluate(**sampling, baseline=pretrain["out_dir"], reward="mine.py:length")["side_by_side"]
    ours, theirs = (
        [len(s["codes"]) for s in read_jsonl(tmp_path / "s" / n / "samples.jsonl")] for n in ("checkpoint", "baseline")
    )
    assert result["win_rate"]["value"] == np.mean([(a > b) + (a == b) / 2 for a, b in zip(ours, theirs, strict=True)])
    assert evaluate(**sampling, baseline=audio / "run", reward="mine.py:length")["side_by_side"]["ties"] == 10


def test_a_sample_that_was_cut_off_teaches_no_end_token(sampling, tmp_path):
    run("sample.py", **sampling | {"max_new_tokens": 3})
    (tmp_path / "odd.py").write_text("def score(sample): return int(sample['id'][-1])")
    run("rank.py", samples=sampling["out_dir"], reward="odd.py:score")
    data = prepare(sampling["out_dir"] / "pairs.jsonl", tmp_path / "d", val_fraction=0)
    pairs = examples_of(data, "train", bare_layout(open_model(sampling["checkpoint"] / "model").config), paired=True)
    _, ids, rows = pairs.batch(range(len(pairs))).targets["semantic_0"]
    short = [i for i, row in enumerate(rows_of(data)) if len(row.frames) < 3]
    assert rows[ids == 16].tolist() == short and len(short) < len(rows_of(data))


def test_ranking_spares_a_users_own_scores_and_a_failed_evaluation_can_be_run_again(sampling, audio, tmp_path):
    run("sample.py", **sampling)
    (sampling["out_dir"] / "scores.jsonl").write_text('{"mine": 1}')
    assert "in the way" in refused("rank.py", samples=sampling["out_dir"], reward="mine.py:length")
    judging = {"checkpoint": audio / "run", "prompt": "cat", "num_samples": 4, "out_dir": "judged"}
    assert "demo's prompts" in refused("evaluate.py", **judging, reward="pitch")
    run("evaluate.py", **judging, reward="mine.py:length")
    run("rank.py", samples="judged/checkpoint", reward="mine.py:length")
    assert "coding" in read_jsonl(tmp_path / "judged" / "checkpoint" / "pairs.jsonl")[0]


def test_a_converted_checkpoint_with_no_tokenizer_gets_its_report(dpo, tmp_path):
    run("export.py", checkpoint=dpo["preload_checkpoint"], out_dir="m.pt")
    torch.save({key: torch.load("m.pt")[key] for key in ("model", "model_args")}, "bare.pt")
    run("train_dpo.py", **dpo | {"preload_checkpoint": "bare.pt", "report": True})
    assert "Before tuning" in (dpo["out_dir"] / "report.html").read_text()
