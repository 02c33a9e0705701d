"""Wrong input gets a short message and exit status 2, and loses nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import TINY, refused, run, snapshot, write_jsonl
from utils.audio.codec_table import fetch_codec, load_codec
from utils.errors import UserError
from utils.gpt.llama import import_config
from utils.gpt.storage import open_model
from utils.model_files import write_card
from utils.text.tokenizer import fit_tokenizer

READ_A_MODEL = ["sample.py", "evaluate.py", "export.py", "train_dpo.py"]
READ_DATA = ["sample.py", "evaluate.py", "rank.py", "train_pretrain.py"]
REWARD = "mine.py:score"


@pytest.fixture(autouse=True)
def _reward(tmp_path):
    (tmp_path / "mine.py").write_text("def score(sample):\n    return sum(map(ord, sample['id']))\n")


def with_model(script, model, folder):
    return {
        "sample.py": {"checkpoint": model, "max_new_tokens": 2},
        "evaluate.py": {"checkpoint": model, "data_dir": folder / "pairs"},
        "export.py": {"checkpoint": model, "format": "pt"},
        "train_dpo.py": {"preload_checkpoint": model, "data_dir": folder / "pairs", "cache_dir": "cache"},
    }[script]


def with_data(script, data, folder):
    return {
        "sample.py": {"checkpoint": folder / "run", "prompts": data},
        "evaluate.py": {"checkpoint": folder / "run", "data_dir": data},
        "rank.py": {"data_dir": data, "reward": REWARD, "filtered_indices_path": "keep.json"},
        "train_pretrain.py": {"data_dir": data, "max_iters": 1, **TINY},
    }[script]


def cut(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2 | 1])


def copy(folder):
    return Path(shutil.copytree(folder, "copy"))


@pytest.mark.parametrize("script", READ_A_MODEL)
@pytest.mark.parametrize("damage", [cut, Path.unlink])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "codec.json", "codec.safetensors"])
def test_a_damaged_model(audio, script, name, damage):
    model = copy(audio / "run" / "model")
    damage(model / name)
    assert name in refused(script, **with_model(script, model, audio))
    assert not Path("out").exists()


@pytest.mark.parametrize("script", READ_DATA)
@pytest.mark.parametrize("damage", [cut, Path.unlink])
@pytest.mark.parametrize("name", ["data_tr.bin", "index_val.bin", "tokenizer_config.json", "codec.json"])
def test_damaged_data(audio, script, name, damage):
    data = copy(audio / "pairs")
    damage(data / name)
    assert name in refused(script, **with_data(script, data, audio))


@pytest.mark.parametrize("script", READ_A_MODEL)
def test_a_folder_of_another_kind(text, script):
    assert "holds no model" in refused(script, **with_model(script, "missing", text))
    assert "Give a finished run" in refused(script, **with_model(script, text / "pairs", text))
    family = "decision" if script == "sample.py" else "foveated"
    write_card(copy(text / "run" / "model"), family, {})
    assert f"the {family} family" in refused(script, **with_model(script, "copy", text))


@pytest.mark.parametrize("script", [*READ_A_MODEL, "train_pretrain.py", "prepare_memmap.py", "rank.py"])
def test_an_out_dir_that_cannot_be_written(text, script):
    """Under a file, which stops root too."""
    Path("file").write_text("mine")
    own = {
        "train_pretrain.py": {"data_dir": text / "corpus", **TINY},
        "prepare_memmap.py": {"input": text / "corpus.txt"},
        "rank.py": {"samples": write_jsonl(Path("s.jsonl"), [{"prompt": "a", "text": "b"}]), "reward": REWARD},
    }
    settings = own.get(script) or with_model(script, text / "run", text)
    assert "file/new" in refused(script, **settings, out_dir="file/new")
    assert Path("file").read_text() == "mine"


@pytest.mark.parametrize("change", [{"n_layer": "2"}, {"activation_f": "swish"}])
def test_a_config_that_was_edited_wrongly(text, change):
    path = copy(text / "run" / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert next(iter(change)) in refused("sample.py", checkpoint="copy")


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ("sample.py", {"prompt": "\udcff"}, "UTF-8"),
        ("export.py", {"format": "transformers", "out_dir": "a.pt"}, "writes a folder"),
        ("evaluate.py", {"reward": "missing.py:score"}, "no reward file"),
    ],
)
def test_settings_that_cannot_work(text, script, settings, message):
    assert message in refused(script, checkpoint=text / "run", **settings)


def test_damaged_stamps_are_made_again(text):
    stamps = copy(text / "pairs") / ".stamps.json"
    cut(stamps)
    run("evaluate.py", **with_data("evaluate.py", "copy", text))
    assert json.loads(stamps.read_text())["files"]


def test_a_damaged_manifest_is_not_written_over(text):
    data = copy(text / "corpus")
    cut(data / "manifest.json")
    before = snapshot(data)
    assert "or it is damaged" in refused("prepare_memmap.py", input=text / "corpus.txt", out_dir=data)
    assert snapshot(data) == before


def test_another_programs_manifest_hides_no_input():
    Path("in/part").mkdir(parents=True)
    Path("in/part/manifest.json").write_text('{"format": "text"}')
    write_jsonl(Path("in/part/rows.jsonl"), [{"text": "a"}])
    assert "manifest.json, line 1" in refused("prepare_memmap.py", input="in")


def test_a_filter_replaces_only_an_earlier_one(text):
    settings = with_data("rank.py", text / "pairs", text) | {"filtered_indices_path": "new/keep.json"}
    run("rank.py", **settings)
    run("rank.py", **settings)
    Path("new/keep.json").write_text('{"train": [0, 1]}')
    assert "in the way" in refused("rank.py", **settings)
    assert Path("new/keep.json").read_text() == '{"train": [0, 1]}'


def test_a_filter_of_a_later_format(dpo):
    Path("keep.json").write_text('{"format": 2, "train": [0, 1]}')
    assert "format 2" in refused("train_dpo.py", **dpo, filtered_indices_path="keep.json")


def test_samples_outlive_a_refused_overwrite(text):
    settings = with_model("sample.py", text / "run", text) | {"out_dir": "samples"}
    run("sample.py", **settings)
    before = snapshot(Path("samples"))
    assert "coarse_temperature" in refused("sample.py", **settings, coarse_temperature=0.5, overwrite=True)
    assert snapshot(Path("samples")) == before
    with Path("samples/samples.jsonl").open("a") as file:
        file.write('{"id": "0\n')
    assert "line 2 is damaged" in refused("sample.py", **settings)


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        ({"text": None}, REWARD, "line 1"),
        ({"file_name": 7}, REWARD, "line 1"),
        ({"file_name": "a.raw"}, REWARD, "a.raw can't be decoded"),
        ({"text": "b"}, f"{REWARD}*2,{REWARD}", "twice"),
    ],
)
def test_wrong_samples_or_rewards(row, reward, message):
    Path("a.raw").write_bytes(bytes(100))
    assert message in refused("rank.py", samples=write_jsonl(Path("s.jsonl"), [{"prompt": "a"} | row]), reward=reward)


def test_a_recogniser_with_no_head():
    pytest.importorskip("transformers").Wav2Vec2Config(architectures=["Wav2Vec2Model"]).save_pretrained("bare")
    samples = write_jsonl(Path("s.jsonl"), [{"prompt": "a", "text": "b"}])
    assert "no CTC head" in refused("rank.py", samples=samples, reward="asr:bare")


def test_a_pt_file_that_was_cut_short(text):
    run("export.py", checkpoint=text / "run", out_dir="a.pt")
    cut(Path("a.pt"))
    assert "no whole .pt" in refused("sample.py", checkpoint="a.pt")
    assert "is in the way" in refused("export.py", checkpoint=text / "run", out_dir="a.pt", overwrite=True)


def test_a_parquet_file_with_a_hole():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["a", "b"]}), "in.parquet")
    content = Path("in.parquet").read_bytes()
    Path("in.parquet").write_bytes(content[:4] + bytes(20) + content[24:])
    assert "not a whole Parquet" in refused("prepare_memmap.py", input="in.parquet")


def test_a_tokenizer_that_is_not_the_models(text):
    fit_tokenizer("bpe", ["hello hello"], 300).save(copy(text / "run" / "model"))
    assert "is its own" in refused("sample.py", checkpoint="copy", prompt="hello")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 4}, "doesn't fit"),
        ({"target_modules": ["q_proj", "v_proj"]}, "doesn't fit"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"base_model_name_or_path": "adapter"}, "names itself"),
    ],
)
def test_an_adapter_that_does_not_fit(text, change, message):
    Path("adapter").mkdir()
    shapes = {f"layers.{i}.self_attn.q_proj.lora_{p}": s for i in (0, 1) for p, s in (("A", (2, 16)), ("B", (16, 2)))}
    tensors = {f"base_model.model.model.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, "adapter/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    settings["base_model_name_or_path"] = str(text / "run")
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    assert open_model(Path("adapter")).adapter
    Path("adapter/adapter_config.json").write_text(json.dumps(settings | change))
    assert message in refused("export.py", checkpoint="adapter")


def test_an_adapter_without_its_config_is_not_passed_over(text):
    safetensors.torch.save_file({"a": torch.ones(1)}, copy(text / "run" / "model") / "adapter_model.safetensors")
    assert "adapter_config.json" in refused("export.py", checkpoint="copy")


def test_llama3_scaling_takes_the_default_of_transformers():
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    theirs = pytest.importorskip("transformers").LlamaConfig(rope_scaling=dict(rope), max_position_embeddings=512)
    ours = import_config(theirs.to_dict() | {"rope_scaling": rope}, "config.json").rope_scaling
    assert ours.items() < theirs.rope_parameters.items()


def test_a_stored_neural_codec_is_whole_and_names_no_code(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_filters": 2, "codebook_size": 16, "num_lstm_layers": 1, "target_bandwidths": [1.5]}
    transformers.EncodecModel(transformers.EncodecConfig(**sizes)).save_pretrained("network")
    settings = {"format": 1, **fetch_codec("network", 2).save(tmp_path)}
    settings["config"] |= {"attn_implementation": "no_such_kernel", "auto_map": {"AutoModel": "no_such_file.Model"}}
    Path("codec.json").write_text(json.dumps(settings))
    assert len(load_codec(tmp_path).decode(np.zeros((2, 2), int)))
    cut(Path("codec.safetensors"))
    with pytest.raises(UserError, match="damaged"):
        load_codec(tmp_path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.con", "template is damaged"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute"),
        ("{{ namespace(_hidden=1) }}", "can't hold"),
        ("{{ messages | tojson(default=range) }}", "default"),
    ],
)
def test_a_chat_template_stays_in_its_sandbox(template, message):
    tokenizer, turns = fit_tokenizer("bytes", [], 0), [{"role": "user", "content": "a"}]
    tokenizer.settings["chat_template"] = "{% set ns = namespace(a=1) %}{% set ns.a = dict(b=2) %}{{ ns.a | tojson }}"
    assert tokenizer.template.render(turns) == '{"b": 2}'
    tokenizer = tokenizer.with_template(template)
    with pytest.raises(UserError, match=message):
        tokenizer.template.render(turns)
