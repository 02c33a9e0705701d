"""CSM in and out, against transformers' own classes at a small size."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

import nanopref
from tests.audio.networks import tiny_codec
from tests.helpers import TINY, metrics, read_jsonl, refused, run, tone, write_jsonl
from tests.peers import save_csm
from utils.data.folder import open_data
from utils.data.selection import examples_of
from utils.gpt.loaded_model import LoadedModel

TURNS = [{"file_name": "0.wav", "text": "Hi there.", "speaker": 1}, {"file_name": "1.wav", "text": "é!", "speaker": 0}]
ROWS = [
    {"file_name": "2.wav", "text": "Alone"},
    {"file_name": "3.wav", "text": "Third.", "speaker": 1, "earlier_turns": TURNS},
    {"file_name": "2.wav", "text": "Like me", "speaker": 7, "reference_audio": "1.wav", "reference_text": "Me"},
]


@pytest.fixture(scope="module")
def csm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csm")
    for i in range(4):
        tone(folder / f"{i}.wav", 200 + 130 * i, 0.2 + 0.13 * i, rate=24_000)
    save_csm(folder / "csm", tiny_codec("Mimi", folder / "mimi", sampling_rate=24_000))
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    run("prepare_memmap.py", input=rows, like=folder / "csm", out_dir=folder / "data", val_fraction=0)
    return folder


def theirs(folder):
    import transformers

    model, loading = transformers.CsmForConditionalGeneration.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval(), transformers.AutoProcessor.from_pretrained(folder)


def their_inputs(processor, folder, row, with_sound, **options):
    turns = row.get("earlier_turns", [])
    if "reference_audio" in row:
        turns = [{"file_name": row["reference_audio"], "text": row["reference_text"], "speaker": row["speaker"]}]
    messages = []
    for turn in [*turns, row]:
        content = [{"type": "text", "text": turn["text"]}]
        if with_sound or turn is not row:
            content.append({"type": "audio", "audio": soundfile.read(folder / turn["file_name"], dtype="float32")[0]})
        messages.append({"role": str(turn.get("speaker", 0)), "content": content})
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, processor_kwargs=options)


def their_frames(model, inputs, n):
    frames = model.generate(**inputs, max_new_tokens=n, do_sample=False, depth_decoder_do_sample=False)[0].tolist()
    return frames if any(frames[-1][:-1]) else frames[:-1]


def assert_same_losses(path, data_dir, folder, rows, model, processor):
    ours, data = LoadedModel.open(path, torch.device("cpu"), "float32"), open_data(data_dir, "")
    examples = examples_of(data, "train", ours.layout, paired=False)
    for i, row in enumerate(rows):
        inputs = their_inputs(processor, folder, row, with_sound=True, output_labels=True)
        stored = data.splits["train"][i]
        n = len(stored.frames) - stored.spans[0, 0]
        config = model.config
        assert inputs["input_ids"][0].tolist() == [
            *stored.prompt,
            *[config.audio_token_id] * n,
            config.audio_eos_token_id,
        ]
        with torch.no_grad():
            output = model(**inputs)
            labels = model._merge_input_ids_with_input_values(
                *(inputs[name] for name in ("input_ids", "input_values", "input_values_cutoffs", "labels"))
            )["labels"][0, -n - 1 :]
        assert labels[:-1].tolist() == stored.frames[-n:].tolist()
        logits = torch.cat([output.logits[0, -n - 2 : -1, None], output.depth_decoder_logits[-n - 1 :]], dim=1)
        expected = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean(dim=0)
        if not stored.spans[0, 0]:  # theirs also scores earlier turns
            assert output.loss.item() == pytest.approx(float(expected[0] + expected[1:].mean()), abs=1e-4)
        losses = ours.losses(examples.batch([i]))[0] / (n + 1)
        assert losses.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_ids_and_each_codebooks_loss_are_those_of_transformers(csm):
    assert_same_losses(csm / "csm", csm / "data", csm, ROWS, *theirs(csm / "csm"))


def test_greedy_samples_agree_frame_for_frame_with_and_without_earlier_turns(csm):
    model, processor = theirs(csm / "csm")
    run("sample.py", checkpoint=csm / "csm", prompts=csm / "rows.jsonl", temperature=0, max_new_tokens=8)
    for row, sample in zip(ROWS, read_jsonl("out/samples/samples.jsonl"), strict=True):
        assert sample["codes"] == their_frames(model, their_inputs(processor, csm, row, with_sound=False), 8)
    options = {"speaker": 7, "reference_audio": csm / "1.wav", "reference_text": "Me", "max_new_tokens": 8}
    assert nanopref.load(csm / "csm").generate("Like me", temperature=0, **options)[0].codes == sample["codes"]


def test_a_model_pretrained_here_is_exported_and_ends_its_clips_where_it_does_here(csm):
    preparing = {"codec": csm / "mimi", "coarse_n_codebooks": 2, "speech_format": "csm", "val_fraction": 0}
    run("prepare_memmap.py", input=csm / "rows.jsonl", out_dir="data", **preparing)
    training = TINY | {"data_dir": "data", "out_dir": "run", "block_size": 80, "t_text": 50, "learning_rate": 1e-2}
    assert "--depth_n_layer" in refused("train_pretrain.py", **training)
    training["depth_n_layer"] = 1
    assert "can't be cut" in refused("train_pretrain.py", **training | {"t_text": 20})
    assert "no place for it" in refused("train_pretrain.py", **training, allow_artist=True)
    run("train_pretrain.py", **training, max_iters=80)
    run("export.py", checkpoint="run", out_dir="exported")
    model, processor = theirs("exported")
    assert_same_losses(Path("run/model"), Path("data"), csm, ROWS, model, processor)
    (sample,) = nanopref.load("run").generate("Alone", temperature=0)
    inputs = their_inputs(processor, csm, ROWS[0], with_sound=False)
    assert not sample.is_cut and sample.codes == their_frames(model, inputs, 20)
    (wave,) = model.generate(**inputs, output_audio=True, do_sample=False, depth_decoder_do_sample=False)
    np.testing.assert_allclose(wave[: len(sample.audio)], sample.audio, atol=1e-4)
    assert nanopref.load("exported").generate("Alone", temperature=0)[0].codes == sample.codes


def test_its_samples_make_pairs_and_an_adapter_that_peft_loads_and_export_merges(csm, tmp_path):
    import peft

    Path("low.py").write_text("def score(sample):\n    return -sum(map(sum, sample['codes']))\n")
    run("sample.py", checkpoint=csm / "csm", prompts=csm / "rows.jsonl", num_samples=2, max_new_tokens=4, out_dir="s")
    run("rank.py", samples="s", reward="low.py:score")
    run("prepare_memmap.py", input="s/pairs.jsonl", out_dir="pairs", val_fraction=0)
    prompts = [open_data(path, "").splits["train"] for path in (Path("pairs"), csm / "data")]
    assert all(np.array_equal(prompts[0][2 * i].prompt, prompts[1][i].prompt) for i in range(3))
    tuning = {"preload_checkpoint": csm / "csm", "lora_r": 2, "max_iters": 3, "learning_rate": 0.02}
    run("train_dpo.py", **tuning, data_dir="pairs", out_dir="dpo", dpo_beta=0.5)
    assert metrics(Path("dpo"))[0]["train/loss"] == pytest.approx(1, abs=1e-4)
    model, processor = theirs(csm / "csm")
    adapted = peft.PeftModel.from_pretrained(model, "dpo/model").merge_and_unload()
    assert_same_losses(Path("dpo/model"), csm / "data", csm, ROWS, adapted, processor)
    run("export.py", checkpoint="dpo", out_dir="exported")
    assert_same_losses(Path("dpo/model"), csm / "data", csm, ROWS, *theirs("exported"))
    online = {"prompts": csm / "rows.jsonl", "reward": "low.py:score", "max_new_tokens": 4, "val_fraction": 0}
    run("train_grpo.py", **tuning | {"preload_checkpoint": "dpo"}, **online, kl_beta=0.1, out_dir="grpo")
    assert metrics(Path("grpo"))[0]["train/kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speaker": "anna"}, "numbers its speakers"),
        ({"text": "[1]Hello"}, "speaker's number"),
        ({"text": "a <|AUDIO|>"}, "stand for sound"),
        ({"reference_audio": "1.wav"}, "reference_text"),
        ({"continue_from": "1.wav"}, "only contexts"),
        ({"earlier_turns": [{"text": "no file"}]}, "must be a list of"),
        ({"earlier_turns": json.dumps([TURNS[0] | {"file_name": "gone.wav"}])}, "gone.wav"),
    ],
)
def test_a_row_that_csm_would_misread_is_refused_in_preparing_and_in_sampling(csm, change, message):
    rows = write_jsonl(csm / "wrong.jsonl", [ROWS[0] | change])
    assert message in refused("prepare_memmap.py", input=rows, like=csm / "csm", out_dir="data")
    assert message in refused("sample.py", checkpoint=csm / "csm", prompts=rows)


def test_a_speaker_as_pandas_or_an_asian_keyboard_writes_it_is_the_same_speaker(csm):
    rows = [ROWS[0] | {"speaker": speaker} for speaker in (12, "12.0", "\uff11\uff12", 2)]
    typed = write_jsonl(csm / "typed.jsonl", rows)
    run("prepare_memmap.py", input=typed, like=csm / "csm", out_dir=csm / "typed", val_fraction=0)
    *same, other = (list(open_data(csm / "typed", "").splits["train"][i].prompt) for i in range(4))
    assert same == [same[0]] * 3 and other != same[0]


def test_an_adapter_that_peft_has_made_opens_though_it_also_covers_the_codec(csm):
    import peft

    model, processor = theirs(csm / "csm")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name and "codec_model" not in name:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained("adapter")
    assert_same_losses(Path("adapter"), csm / "data", csm, ROWS[:1], adapted.merge_and_unload(), processor)


def test_its_weights_on_ordinary_rows_make_an_ordinary_model(csm, audio):
    run(
        "train_pretrain.py", data_dir=audio / "clips", preload_checkpoint=csm / "csm", preload_strict=False, max_iters=0
    )
    assert json.loads(Path("out/pretrain/model/config.json").read_text())["turn_ids"] is None


def test_other_models_refuse_csms_inputs(csm, audio):
    assert "are for CSM" in refused("sample.py", checkpoint=audio / "run", prompts=csm / "rows.jsonl", cut_prompts=True)
    assert "are for CSM" in refused("prepare_memmap.py", input=csm / "rows.jsonl", like=audio / "run", val_fraction=0)
    assert "speaker=1 can't" in refused("sample.py", checkpoint=audio / "run", speaker=1)
