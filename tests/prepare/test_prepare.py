import json
import random
import shutil

import numpy as np
import pytest
import soundfile
import tokenizers
from tokenizers import models, pre_tokenizers, processors, trainers

from tests.data.reading import prepare, prepare_rows
from tests.helpers import TINY, read_jsonl, refused, run, snapshot, tone, write_jsonl
from utils.data.folder import hash_shards
from utils.prepare import text_rows
from utils.prepare.row_forms import split_implicit_prompt

PAIR = {"prompt": "Say it:", "chosen": " yes", "rejected": " no"}


def prompts_and_replies(data, split="train"):
    rows = [data.splits[split][i] for i in range(len(data.splits[split]))]
    return [(row.frames[: row.spans[0, 0], 0].tolist(), row.frames[row.spans[0, 0] :, 0].tolist()) for row in rows]


@pytest.fixture
def sentencepiece_file(text, tmp_path):
    """A tokenizer in Llama's style: it adds a BOS, and a space before every text."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=list("$:."), show_progress=False)
    backend.train([str(text / "corpus.txt")], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer_60k.json"))
    return tmp_path / "tokenizer_60k.json"


def test_bytes_shards_are_the_files_bytes_and_one_end_token(tmp_path):
    content = "naïve <|endoftext|> 日本\n" * 10
    (tmp_path / "in.txt").write_text(content)
    prepare(tmp_path / "in.txt", tmp_path / "out", val_fraction=0)
    assert np.fromfile(tmp_path / "out" / "data_tr.bin", "<u2").tolist() == [*content.encode(), 256]
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["rows"] == {"train": 1, "val": 0}


@pytest.mark.parametrize("kind", ["char", "bpe", "file"])
def test_a_text_read_in_pieces_gives_the_ids_of_the_whole(text, tmp_path, monkeypatch, sentencepiece_file, kind):
    monkeypatch.setattr(text_rows, "_PIECE", 50)
    data = prepare(text / "corpus.txt", tmp_path / "out", tokenizer=sentencepiece_file if kind == "file" else kind)
    content = (text / "corpus.txt").read_text()
    cut = int(len(content) * 0.9)
    whole = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    for split, part in (("train", content[:cut]), ("val", content[cut:])):
        assert data.splits[split].frames[:, 0].tolist() == [*whole.encode(part).ids, data.processor.tokenizer.end_id]


def test_row_2i_is_rejected_and_rows_keep_their_order(tmp_path):
    data = prepare_rows(tmp_path, [PAIR, PAIR | {"prompt": "b", "rating": "007"}])
    no, yes = [*b" no", 256], [*b" yes", 256]
    assert prompts_and_replies(data) == [([*b"Say it:"], no), ([*b"Say it:"], yes), ([98], no), ([98], yes)]
    assert read_jsonl(tmp_path / "out" / "metas_tr.jsonl")[3] == {"dataset": "out", "rating": "007"}


@pytest.mark.parametrize("prompt", ["the cat ", "the ca", "<s>the cat"])
def test_prompt_ids_agree_across_sides_with_one_bos_and_one_end(tmp_path, sentencepiece_file, prompt):
    rows = [{"prompt": prompt, "chosen": "7 dog</s>", "rejected": "$t"}]
    data = prepare_rows(tmp_path, rows, tokenizer=sentencepiece_file)
    backend = tokenizers.Tokenizer.from_file(str(sentencepiece_file))
    for (prompt_ids, reply), expected in zip(prompts_and_replies(data), ("$t", "7 dog"), strict=True):
        assert prompt_ids == backend.encode(prompt.removeprefix("<s>")).ids
        assert (prompt_ids + reply).count(0) == reply.count(1) == 1
        assert backend.decode(prompt_ids + reply) == prompt.removeprefix("<s>") + expected


@pytest.mark.parametrize("template_start", ["", "{{ bos_token }}"])
def test_sampling_gives_a_prompt_its_prepared_ids_and_a_template_adds_no_second_bos_or_end(
    tmp_path, sentencepiece_file, template_start
):
    turns = "{% for m in messages %}{{ m.content + (': ' if m.role == 'user' else eos_token) }}{% endfor %}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template_start + turns}
    sentencepiece_file.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    plain = {"prompt": "the cat ", "chosen": "7 dog", "rejected": "$t"}
    chat = {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": content}]
        for name, content in plain.items()
    }
    for name, row in (("plain", plain), ("chat", chat)):
        data = prepare_rows(tmp_path, [row], name, tokenizer=sentencepiece_file, chat=name == "chat")
        run("train_pretrain.py", data_dir=data.path, out_dir=f"{name}_run", max_iters=0, **TINY)
        prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]}])
        run("sample.py", checkpoint=f"{name}_run", prompts=prompts, max_new_tokens=1, out_dir=f"{name}_samples")
        (sample,) = read_jsonl(tmp_path / f"{name}_samples" / "samples.jsonl")
        for prompt_ids, reply in prompts_and_replies(data):
            assert prompt_ids == sample["prompt_ids"]
            has_bos = name == "plain" or bool(template_start)  # in transformers, only the template gives a chat one
            assert (prompt_ids[0] == 0, reply[-1]) == (has_bos, 1)
            assert ((prompt_ids + reply).count(0), (prompt_ids + reply).count(1)) == (has_bos, 1)


def test_an_implicit_prompt_ends_at_the_last_shared_turn_marker(tmp_path):
    prompt = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    replies = {"chosen": " Sure, here.", "rejected": " Sure, no.\n\nAssistant: more"}
    explicit = prepare_rows(tmp_path, [{"prompt": prompt, **replies}], "explicit")
    implicit = prepare_rows(tmp_path, [{side: prompt + reply for side, reply in replies.items()}], "implicit")
    assert implicit.fingerprint == explicit.fingerprint


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("a b c", "a b c d", "a b"), ("xa", "ya", ""), ("the cat", "the car", "the"), ("ab", "abc", "")],
)
def test_prompt_plus_side_rebuilds_each_text(tmp_path, chosen, rejected, prompt):
    sides = prompts_and_replies(prepare_rows(tmp_path, [{"chosen": chosen, "rejected": rejected}]))
    assert [bytes(ids + reply[:-1]).decode() for ids, reply in sides] == [rejected, chosen]
    assert bytes(sides[0][0]).decode() == prompt


def test_any_two_texts_split_into_a_shared_prompt_and_the_rest():
    rng, parts = random.Random(0), ["a", "é", " ", "\n", "\n\nHuman:", "\n\nAssistant:"]
    for _ in range(500):
        start, first, second = ("".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(3))
        prompt = split_implicit_prompt(start + first, start + second)
        assert (start + first).startswith(prompt) and (start + second).startswith(prompt)
        assert prompt == split_implicit_prompt(start + second, start + first)
        assert prompt.count(":") >= start.count(":")


def test_the_report_gives_drops_and_length_bias(tmp_path):
    rows = [PAIR, PAIR, PAIR | {"chosen": " no"}]
    report = run("prepare_memmap.py", input=write_jsonl(tmp_path / "p.jsonl", rows), val_fraction=0)
    assert "kept 4 rows (2 pairs)" in report
    assert "dropped 1: identical sides" in report and "line 3" in report
    assert "longer in 100%" in report and "warning: length alone" in report


def test_rows_of_one_conversation_stay_in_one_split(real_data, tmp_path):
    data = prepare(real_data / "preferences" / "hh_helpful_base.jsonl", tmp_path / "hh")
    train, val = ({bytes(p).split(b"\n\nAssistant:")[0] for p, _ in prompts_and_replies(data, s)} for s in data.splits)
    assert not train & val
    assert len(data.splits["train"]) + len(data.splits["val"]) == 2 * (1898 - 2)
    assert len(data.splits["val"]) == pytest.approx(2 * 190, abs=10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a", "chosen": "b"', "line 2: not valid JSON"),
        (b'{"prompt": "a", "chosen": "b"}', "line 2: it has no 'rejected'"),
        (b'{"prompt": "a", "chosen": null, "rejected": "b"}', "line 2: 'chosen' must be"),
        (b'{"prompt": "\\ud800", "chosen": "a", "rejected": "b"}', "surrogate"),
        (b'{"prompt": "caf\xe9", "chosen": "a", "rejected": "b"}', "--encoding"),
        (b'{"chosen": "a", "rejected": "b"}', "only some rows have a 'prompt'"),
        (b'{"other": 1}', "match no layout"),
        (b"7", "must be a JSON object"),
        (b'{"prompt": "a", "chosen": "b", "rejected": "c", "split": "train"}', "only some rows have a split"),
    ],
)
def test_a_bad_row_is_named_and_earlier_output_stays(tmp_path, content, message):
    prepare_rows(tmp_path, [PAIR])
    before = snapshot(tmp_path / "out")
    (tmp_path / "bad.jsonl").write_bytes(json.dumps(PAIR).encode() + b"\n" + content + b"\n")
    assert message in refused(
        "prepare_memmap.py", input=tmp_path / "bad.jsonl", out_dir=tmp_path / "out", overwrite=True
    )
    assert snapshot(tmp_path / "out") == before


def test_a_character_that_the_tokenizer_lacks_stops_the_job_and_earlier_output_stays(text, tmp_path):
    prepare(text / "corpus.txt", tmp_path / "chars", tokenizer="char")
    prepare_rows(tmp_path, [PAIR])
    before = snapshot(tmp_path / "out")
    message = refused("prepare_memmap.py", input="out.jsonl", out_dir="out", like="chars", overwrite=True)
    assert "line 1" in message and "'S'" in message
    assert snapshot(tmp_path / "out") == before


def test_files_that_we_did_not_write_are_never_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    prepare_rows(tmp_path, [PAIR])
    assert len(prepare_rows(tmp_path, [PAIR] * 3).splits["train"]) == 6
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    (tmp_path / "out" / "manifest.json").unlink()
    assert "is in the way" in refused("prepare_memmap.py", input=tmp_path / "out.jsonl", out_dir=tmp_path / "out")


@pytest.mark.parametrize(
    "settings", [{"bpe_vocab_size": 300}, {"codebook_size": 8}, {"like": "x", "tokenizer": "bpe"}, {"encoding": "nope"}]
)
def test_a_setting_that_cannot_apply_is_refused(text, settings):
    assert list(settings)[-1] in refused("prepare_memmap.py", input=text / "corpus.txt", **settings)


@pytest.mark.parametrize(
    "variant",
    [
        lambda s: "\ufeff" + s.replace("\n", "\r\n"),
        lambda s: "sep=;\n" + s.replace(",", ";"),
        lambda s: "My clips,,\n\n" + s.replace("file_name,text", "File Name, TEXT") + ",,\n",
        lambda s: s.replace(",", "\t"),
    ],
)
def test_metadata_as_spreadsheets_save_it_gives_the_same_tokens(audio, tmp_path, variant):
    for clip in audio.glob("*.wav"):
        shutil.copy(clip, tmp_path)
    (tmp_path / "Metadata.CSV").write_bytes(variant((audio / "metadata.csv").read_text()).encode())
    assert prepare(tmp_path, tmp_path / "out", like=audio / "clips").fingerprint == hash_shards(audio / "clips")


def test_bad_recordings_are_named(audio, tmp_path):
    def listing(*lines):
        (tmp_path / "metadata.csv").write_text("\n".join(["file_name,text", *lines]))
        return {"input": tmp_path, "out_dir": tmp_path / "out", "like": audio / "run"}

    good = tone(tmp_path / "good.wav", 300, 0.2, rate=44_100) + ",a"
    (tmp_path / "broken.wav").write_text("not audio")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    assert "line 3: there is no recording" in refused("prepare_memmap.py", **listing(good, "gone.wav,b"))
    assert "broken.wav" in refused("prepare_memmap.py", **listing(good, "broken.wav,b"))
    assert "double quotes" in refused("prepare_memmap.py", **listing(good + ", and more"))
    assert "dropped 1: empty recording" in run("prepare_memmap.py", **listing(good, "empty.wav,b"))
