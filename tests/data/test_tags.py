"""One template makes a prompt of tags and a line: in preparation, in training, in sampling and from Python."""

from collections import Counter

import numpy as np
import pytest

import nanopref
from tests.helpers import TINY, read_jsonl, refused, run, tone, write_jsonl
from utils.data.conditioning import Chances, Conditioning
from utils.data.folder import open_data
from utils.gpt.storage import open_model
from utils.layouts import layout_of

PROMPT = "[folk, slow air]\nla la"


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    rows = [{"file_name": tone(folder / f"{i}.wav", 300 + 50 * i, 0.4 + 3 * (i == 4))} for i in range(5)]
    rows = [row | {"tags": ["folk", "slow air"], "lyrics": "la la"} for row in rows[:4]]
    settings = {"coarse_n_codebooks": 1, "codebook_size": 8, "val_fraction": 0, "tokenizer": "char"}
    run("prepare_memmap.py", input=write_jsonl(folder / "rows.jsonl", rows), out_dir=folder / "data", **settings)
    shape = TINY | {"block_size": 64, "t_text": 24}
    run("train_pretrain.py", data_dir=folder / "data", out_dir=folder / "run", max_iters=2, tag_dropout=0.3, **shape)
    return folder


@pytest.mark.parametrize(
    "cell", ["folk, slow air", "['folk', 'slow air']", '[""folk"",""slow air""]', "[folk,slow air]"]
)
def test_tags_as_a_spreadsheet_holds_them_give_one_prompt(tagged, tmp_path, cell):
    (tmp_path / "rows.csv").write_text(f'file_name,Tags,text\n{tagged / "0.wav"},"{cell}",la la\n')
    output = run("prepare_memmap.py", input="rows.csv", out_dir="data", like=tagged / "run", val_fraction=0)
    data = open_data(tmp_path / "data", "")
    assert data.processor.tokenizer.decode_start(data.splits["train"][0].prompt) == PROMPT
    assert "not trained on" not in output


def test_settings_a_file_and_python_all_ask_with_the_prompt_of_training(tagged, tmp_path):
    ways = [{"tags": "folk,slow air", "lyrics": "la la"}, {"tags": "folk,slow air", "prompt": "la la"}]
    ways += [{"prompts": write_jsonl(tmp_path / "p.jsonl", [{"tags": ["folk", "slow air"], "lyrics": "la la"}])}]
    ways += [{"prompts": tagged / "data"}]
    (expected,) = nanopref.load(tagged / "run").generate(tags=["folk", "slow air"], lyrics="la la")
    for number, way in enumerate(ways):
        run("sample.py", checkpoint=tagged / "run", out_dir=number, **way)
        (sample,) = read_jsonl(f"{number}/samples.jsonl")
        assert sample["prompt"] == PROMPT and sample["codes"] == expected.codes
    assert "of its own" in refused("sample.py", checkpoint=tagged / "run", **ways[2], tags="jazz")
    assert "of its own" in refused("sample.py", checkpoint=tagged / "run", prompt="a", lyrics="la")


def test_a_text_model_takes_no_tags_and_leaves_such_a_column_alone(text, tmp_path):
    assert "text or speech" in refused("sample.py", checkpoint=text / "run", tags="folk")
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "the", "tags": ["folk"]}])
    run("sample.py", checkpoint=text / "run", prompts=prompts, max_new_tokens=2)
    assert read_jsonl("out/samples/samples.jsonl")[0]["prompt"] == "the"


def test_each_tag_is_left_out_by_its_own_draw_and_the_line_never_is(tagged):
    stored = open_model(tagged / "run" / "model")
    layout, split = layout_of(stored.config, stored.processor), open_data(tagged / "data", "").splits["train"]
    conditioning = Conditioning(split, layout, 0, Chances(no_tag=0.3))
    texts = [row.tokens[:, 0] for epoch in range(200) for row in conditioning.rows(np.arange(4), epoch)]
    counts = Counter(layout.tokenizer.decode_start(ids[ids >= 0]) for ids in texts)
    expected = {PROMPT: 0.49, "[folk]\nla la": 0.21, "[slow air]\nla la": 0.21, "la la": 0.09}
    assert {prompt: n / 800 for prompt, n in counts.items()} == pytest.approx(expected, abs=0.05)


def test_a_clip_longer_than_a_row_is_continued_from_its_end_and_kept_whole(tagged):
    model = nanopref.load(tagged / "run")
    (sample,) = model.generate(tags=["folk"], continue_from=str(tagged / "4.wav"))
    first, stop = sample.new_frames
    assert first == 85 and stop > first and len(sample.context_codes) == 26
    assert sample.context_codes == sample.codes[first - 26 : first]
