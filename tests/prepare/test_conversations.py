"""Conversations as users' files have them, through prepare_memmap.py."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
import transformers

from tests.data.reading import prepare, prepare_rows, rows_of, texts_of
from tests.helpers import ROOT, TINY, read_jsonl, refused, run, write_jsonl
from tests.text.templates import said, user
from utils.data.folder import open_data
from utils.data.processor import Processor
from utils.gpt.storage import open_model
from utils.prepare.prompts import read_prompts
from utils.text.tokenizer import fit_tokenizer

TEMPLATE = (
    "{% if tools %}[{{ tools | tojson }}]{% endif %}{% if mood %}({{ mood }}){% endif %}{% for m in messages %}"
    "{{ m.name or m.role[0] }}>{% if m.thinking %}~{{ m.thinking }}~{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}!{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<e>"
    "{% endfor %}{% if add_generation_prompt %}a>{% endif %}"
)
FORGETFUL = TEMPLATE.replace("m.thinking %}", "m.thinking and loop.last %}")
HI, YES, NO = user("hi"), said("yes"), said("no")
ASKED = "u>hi<e>a>"


def chat_model(folder="model", template=TEMPLATE, **settings):
    """Bytes, with <e> to end a turn. That isn't its end token."""
    Path(folder).mkdir(exist_ok=True)
    backend = fit_tokenizer("bytes", [], 0).copy_of_backend()
    if "added_tokens_decoder" not in settings:
        backend.add_special_tokens(["<e>"])
    backend.save(f"{folder}/tokenizer.json")
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def texts(row, template=TEMPLATE, **settings):
    return texts_of(prepare_rows(Path(), [row], like=chat_model(template=template), workers=1, **settings))


def said_of(row, template=TEMPLATE, by=run):
    source = write_jsonl(Path("in.jsonl"), [row])
    return by("prepare_memmap.py", input=source, like=chat_model(template=template), val_fraction=0, workers=1)


def call(arguments, name="f"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [HI, said(None, tool_calls=[call({"x": "é"})]), {"role": "tool", "content": "[1]"}, YES]},
        {"messages": [HI, said("", tool_calls=[call('{"x":"\\u00e9"}')]), {"role": "tool", "content": [1]}, YES]},
        {
            "messages": [
                HI,
                said(None, function_call=call({"x": "é"})["function"]),
                {"role": "function", "content": "[1]"},
                YES,
            ]
        },
        {
            "conversations": [
                {"from": "human", "value": [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"x": "é"}}'},
                {"from": "observation", "value": "[1]"},
                {"from": "gpt", "value": "yes"},
            ]
        },
    ],
)
@pytest.mark.parametrize("tools", [[{"name": "f"}], '[{"name": "f"}]'])
def test_every_way_to_write_a_tool_call_gives_the_same_row(row, tools):
    assert texts(row | {"tools": tools}) == [['[[{"name": "f"}]]' + ASKED, '!f{"x": "é"}<e>', "t>[1]<e>a>", "yes<e>"]]


def test_parquet_gives_no_call_the_arguments_of_another():
    rows = [{"messages": [HI, said(None, tool_calls=[call({key: 1})])], "tools": [{key: 2}]} for key in "xy"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    expected = [[f'[[{{"{key}": 2}}]]{ASKED}', f'!f{{"{key}": 1}}<e>'] for key in "xy"]
    assert texts_of(prepare("in.parquet", Path("out"), like=chat_model(), val_fraction=0)) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [HI, said("yes", reasoning_content="hm")]}, [[ASKED, "~hm~yes<e>"]]),
        ({"messages": [HI, said("yes", thinking="hm", reasoning_content=None)]}, [[ASKED, "~hm~yes<e>"]]),
        (
            {"messages": [HI | {"name": "Ann"}, YES], "chat_template_kwargs": {"mood": "dry"}},
            [["(dry)Ann>hi<e>a>", "yes<e>"]],
        ),
        ({"messages": [HI, NO | {"weight": 0.0}, HI, YES | {"weight": 1}]}, [[f"{ASKED}no<e>{ASKED}", "yes<e>"]]),
        ({"messages": [HI | {"train": False}, YES, HI, NO | {"train": "False"}]}, [[ASKED, "yes<e>"]]),
        ({"prompt": [HI], "messages": [HI, YES]}, [[ASKED, "yes<e>"]]),
        ({"prompt": "hi", "response": "yes", "messages": [HI, YES]}, [[ASKED, "yes<e>"]]),
    ],
)
def test_whole_messages(row, expected):
    assert texts(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [HI], "tools": []}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"prompt": "hi", "messages": [HI, YES], "chosen": [HI, YES], "rejected": [HI, NO]},
        {"prompt": "hi", "messages": [HI, YES], "chosen": "yes", "rejected": "no"},
        {"messages": [HI, said("another")], "chosen": [YES], "rejected": [NO]},
        {"prompt": [HI], "messages": [HI, YES], "chosen": [YES], "rejected": [NO]},
    ],
)
def test_no_reply_of_a_pair_is_in_the_others_context(row):
    assert texts(row) == [[ASKED, "no<e>"], [ASKED, "yes<e>"]]


def test_last_turn_only():
    assert texts({"messages": [HI, NO, HI, YES]}, last_turn_only=True) == [[f"{ASKED}no<e>{ASKED}", "yes<e>"]]
    plain = write_jsonl(Path("plain.jsonl"), [{"text": "a b"}])
    assert "last_turn_only" in refused("prepare_memmap.py", input=plain, last_turn_only=True)


def test_a_template_that_rewrites_earlier_turns_makes_several_rows_and_no_side_of_a_pair_can_be_those():
    turns = [HI, said("no", thinking="hm"), HI, YES]
    assert texts({"messages": turns}, FORGETFUL) == [[ASKED, "~hm~no<e>"], [f"{ASKED}no<e>{ASKED}", "yes<e>"]]
    assert "1 conversations became several rows" in said_of({"messages": turns}, FORGETFUL)
    assert "--last_turn_only" in said_of({"chosen": turns, "rejected": [HI, NO]}, FORGETFUL, refused)


def test_a_system_message_that_only_the_last_question_gets():
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}<e>{% endif %}{% endfor %}"
    )
    row = {"messages": [{"role": "system", "content": "S:"}, HI, NO, HI, YES]}
    assert texts(row, moving) == [["[S:hi]", "no<e>"], ["[hi]no<e>[S:hi]", "yes<e>"]]


def test_a_thought_that_the_template_strips_is_kept_and_said():
    stripping = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    row = {"messages": [HI, said("<think>hm</think> yes")]}
    assert texts(row, stripping) == [[ASKED, "<think>hm</think> yes<e>"]]
    assert "kept the thoughts of 1 conversations" in said_of(row, stripping)


def test_the_summary_names_every_field_and_key_that_is_not_trained_on():
    turns = [HI | {"lang": "en", "name": "Ann"}, YES, user("bye")]
    rows = [
        {"messages": [HI, YES]},
        {"messages": turns, "origin": 1, "chat_template_kwargs": {"mood": "dry", "tone": 1}},
    ]
    report = run("prepare_memmap.py", input=write_jsonl(Path("in.jsonl"), rows), like=chat_model(), val_fraction=0)
    assert "origin, turns_after_the_last_reply" in report
    assert "the message key 'lang', in 1 conversations (the first: in.jsonl, line 2)" in report
    assert "'tone' of chat_template_kwargs" in report and "'name'" not in report and "'mood'" not in report
    assert "the row's tools" in said_of(
        {"messages": [HI, YES], "tools": [{"a": 1}]}, TEMPLATE.replace("if tools", "if 0")
    )


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([HI, YES | {"weight": 0.5}], "0 or 1"),
        ([HI, YES | {"weight": 0}], "no assistant turn"),
        ([HI | {"train": True}, YES], "only the assistant's"),
        ([HI, said(None)], "no content"),
        ([HI, said(None, tool_calls=[call("{broken")])], "'arguments' must be an object"),
        ([user([{"type": "image"}]), YES], "of type 'image'"),
        ([HI, said("a", thinking="b", reasoning_content="c")], "two different thoughts"),
        ([HI, said(None, tool_calls=[call({})])], "leaves out the tool calls"),
        ([HI, {"role": "tool", "content": "3"}, YES], "leaves out tool messages"),
    ],
)
def test_what_cannot_be_trained_as_it_was_meant_is_refused(turns, message):
    toolless = TEMPLATE.replace("m.tool_calls", "[]").replace("in messages", "in messages if m.role != 'tool'")
    assert message in said_of({"messages": turns}, toolless, refused)


def test_a_template_from_a_file_is_stored_and_sampling_gives_it_the_prompts_tools():
    row = {"prompt": [HI], "completion": [said(None, tool_calls=[call({})])], "tools": [{"name": "f"}]}
    data = prepare_rows(Path(), [row], chat_template=ROOT / "config" / "chatml_tools.jinja", tokenizer="char")
    context, reply = texts_of(data)[0]
    assert 'Tools:\n{"name": "f"}' in context and reply.startswith(
        '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    )
    run("train_pretrain.py", data_dir="out", out_dir="run", max_iters=0, **TINY | {"block_size": 200})
    run("sample.py", checkpoint="run", prompts="out.jsonl", max_new_tokens=1, out_dir="samples")
    assert data.processor.tokenizer.decode(read_jsonl("samples/samples.jsonl")[0]["prompt_ids"]) == context


def test_a_tuned_model_stops_at_the_token_that_ends_its_turn_here_and_in_transformers():
    prepare_rows(Path(), [{"messages": [HI, YES]}] * 8, like=chat_model())
    run("train_pretrain.py", data_dir="out", out_dir="run", max_iters=40, learning_rate=0.02, warmup_iters=0, **TINY)
    run("sample.py", checkpoint="run", prompt="hi", chat=True, temperature=0, max_new_tokens=20, out_dir="samples")
    (sample,) = read_jsonl("samples/samples.jsonl")
    assert (sample["text"], sample["is_cut"]) == ("yes", False)
    run("export.py", checkpoint="run", out_dir="exported")
    assert json.loads(Path("exported/generation_config.json").read_text())["eos_token_id"] == [256, 257]
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    inputs = tokenizer.apply_chat_template([HI], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained("exported").generate(inputs["input_ids"], max_new_tokens=20)
    assert tokenizer.decode(ids[0]) == f"{ASKED}yes<e>"


ADDED = {"added_tokens_decoder": {"257": {"content": "<e>", "special": True, "normalized": False}}, "pad_token": "<p>"}


def test_tokens_that_only_the_settings_add():
    data = prepare_rows(Path(), [{"messages": [user("a<p>"), YES]}], like=chat_model(**ADDED))
    theirs = transformers.AutoTokenizer.from_pretrained("model").apply_chat_template([user("a<p>"), YES])["input_ids"]
    assert rows_of(data)[0].frames[:, 0].tolist() == theirs and theirs[-1] == 257


def test_data_and_models_that_were_stored_without_such_tokens_keep_their_ids(text):
    for name, folder in (("data", "corpus"), ("run", "run/model")):
        settings = Path(shutil.copytree(text / folder, name), "tokenizer_config.json")
        settings.write_text(json.dumps(json.loads(settings.read_text()) | ADDED))
    old = prepare_rows(Path(), [{"text": "a"}], like="data").processor
    assert old.tokenizer.size == open_model(Path("run")).processor.tokenizer.size == 257
    new = prepare_rows(Path(), [{"text": "a"}], like=chat_model(**ADDED)).processor
    assert new.tokenizer.size == 259 and new.fingerprint != old.fingerprint
    old.require_same(Processor.load(Path("model")), Path("data"), Path("model"))


@pytest.mark.parametrize("own", ["nothing", "a template", "a tokenizer"])
def test_an_adapters_own_tokenizer_and_template_come_before_its_bases(own):
    prepare_rows(Path(), [{"messages": [HI, YES]}], like=chat_model())
    run("train_pretrain.py", data_dir="out", out_dir="base", max_iters=0, **TINY)
    Path("adapter").mkdir()
    shapes = {f"layers.{i}.self_attn.q_proj.lora_{p}": s for i in (0, 1) for p, s in (("A", (2, 16)), ("B", (16, 2)))}
    tensors = {f"base_model.model.model.{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, "adapter/adapter_model.safetensors")
    lora = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 2,
        "target_modules": ["q_proj"],
        "base_model_name_or_path": "base",
    }
    Path("adapter/adapter_config.json").write_text(json.dumps(lora))
    if own == "a template":
        Path("adapter/chat_template.jinja").write_text("*" + TEMPLATE)
    if own == "a tokenizer":
        file = Path(chat_model("adapter", "*" + TEMPLATE.replace("<e>", "<f>")), "tokenizer.json")
        file.write_text(file.read_text().replace("<e>", "<f>"))
    expected = {"nothing": ASKED, "a template": f"*{ASKED}", "a tokenizer": "*u>hi<f>a>"}[own]
    data = prepare_rows(Path(), [{"messages": [HI, YES]}], like="adapter")
    assert texts_of(data)[0][0] == expected
    run("train_pretrain.py", data_dir="out", preload_checkpoint="adapter", out_dir="run", max_iters=1)
    run("sample.py", checkpoint="adapter", prompt="hi", chat=True, max_new_tokens=1, out_dir="samples")
    assert read_jsonl("samples/samples.jsonl")[0]["prompt_ids"] == rows_of(data)[0].frames[:-4, 0].tolist()


def pairs(word, n):
    return [{"prompt": f"{word} {i}", "chosen": "a", "rejected": "b"} for i in range(n)]


def words(data):
    return [{text[0].split()[0] for text in texts_of(data, split)} for split in ("train", "val")]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "val.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("Train/part0.jsonl", "DEV/part0.jsonl"),
        ("hh_train.jsonl", "hh.eval.jsonl"),
    ],
)
def test_files_named_as_held_out_are_held_out_unless_a_setting_pools_them(names):
    for name, rows in zip(names, (pairs("lesson", 3), pairs("exam", 2)), strict=True):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(Path("in", name), rows)
    assert f"held out 2 rows by the name of their file or folder (the first: in/{names[1]})" in run(
        "prepare_memmap.py", input="in"
    )
    assert words(prepare("in", Path("out"))) == [{"lesson"}, {"exam"}]
    assert words(prepare("in", Path("out"), split_by_name=False, val_fraction=0)) == [{"lesson", "exam"}, set()]


def test_names_count_among_single_files_but_not_without_a_training_file_or_against_a_column():
    train, test = (
        write_jsonl(Path("train.jsonl"), pairs("lesson", 3)),
        write_jsonl(Path("val.jsonl"), pairs("exam", 2)),
    )
    assert words(prepare(f"{train},{test}", Path("out"))) == [{"lesson"}, {"exam"}]
    assert "val_fraction would have no effect" in refused(
        "prepare_memmap.py", input="*.jsonl", out_dir="other", val_fraction=0
    )
    assert words(prepare(test, Path("out"), val_fraction=0)) == [{"exam"}, set()]
    write_jsonl(test, [row | {"split": "train"} for row in pairs("exam", 2)])
    assert words(prepare("*.jsonl", Path("out"))) == [{"lesson", "exam"}, set()]


def test_a_folder_from_save_to_disk_keeps_its_splits_and_its_cache_files_are_not_rows():
    splits = {"train": pairs("lesson", 3), "test": pairs("exam", 2)}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk("in")
    datasets.load_from_disk("in").map(lambda row: {"prompt": "cached 1"})
    assert list(Path("in").rglob("cache-*.arrow")) and words(prepare("in", Path("out"))) == [{"lesson"}, {"lesson"}]
    assert words(open_data(Path("out/test"), "")) == [set(), {"exam"}]


def test_a_hub_data_set_by_its_id(monkeypatch, tmp_path):
    """From the cache of `datasets`, as on a node with no network."""
    Path("tides").mkdir()
    for name, rows in (
        ("train_prefs", pairs("lesson", 3)),
        ("train_sft", pairs("other", 1)),
        ("test_prefs", pairs("exam", 2)),
    ):
        write_jsonl(Path(f"tides/{name}.jsonl"), rows)
    files = {path.stem: str(path) for path in Path("tides").iterdir()}
    Path("tides/README.md").write_text(
        "---\n"
        + json.dumps(
            {"configs": [{"config_name": "default", "data_files": [{"split": k, "path": f"{k}.jsonl"} for k in files]}]}
        )
        + "\n---\n"
    )
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    datasets.load_dataset("tides")
    Path("cache/tides").rename("cache/someone___tides")
    shutil.rmtree("tides")
    assert "train_prefs, " in refused("prepare_memmap.py", input="someone/tides")
    assert words(prepare("someone/tides::train_prefs+test_prefs", Path("out"))) == [{"lesson"}, {"lesson"}]
    assert words(open_data(Path("out/test"), "")) == [set(), {"exam"}]
    assert "no such data set" in refused("prepare_memmap.py", input="someone/winds")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.parquet", "a.arrow", "a.tar", "a.wav"])
def test_an_empty_file_is_named(name):
    Path(name).touch()
    assert name in refused("prepare_memmap.py", input=name)


def test_an_empty_file_among_others_is_named():
    write_jsonl(Path("a.jsonl"), pairs("a", 1))
    Path("b.jsonl").write_text("\n")
    assert "empty file (first at b.jsonl)" in run("prepare_memmap.py", input="*.jsonl", out_dir="out")


def test_a_synonym_holds_in_a_csv_header_and_for_prompts(tmp_path):
    (tmp_path / "pairs.csv").write_text("prompt,preferred_output,non_preferred_output\nhi,yes,no\n")
    assert texts_of(prepare(tmp_path / "pairs.csv", tmp_path / "data", val_fraction=0)) == [
        ["hi", "no$"],
        ["hi", "yes$"],
    ]
    (prompt,) = read_prompts(None, str(tmp_path / "pairs.csv"))
    assert (prompt.text, prompt.fields) == ("hi", {})
