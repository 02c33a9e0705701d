import html
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, finish, launch, model_bytes, read_jsonl, refused, spawn, tone, write_jsonl

QUICK = {
    "prepare": "config/prepare_voice.py,--codebook_size=16,--augment_copies=0,--vocoder_iters=4,--workers=1",
    "pretrain": "config/pretrain_voice.py,--max_iters=2,--n_layer=1,--t_audio=80,--report=False",
    "tune": "config/grpo_voice.py,--max_iters=1,--batch_size=2,--val_fraction=0,--report=False",
    "judges": "wer:facebook/wav2vec2-base-960h,speaker",
    "max_judged": 2,
}


@pytest.mark.download
def test_one_command_goes_from_recordings_of_two_speakers_to_a_page_and_goes_on_where_it_stopped(voice, tmp_path):
    rows = [
        {
            "file_name": str(voice / f"{i}.wav"),
            "text": f"<b> {i}",
            "speaker": i % 2,
            "split": "val" if i < 3 else "train",
        }
        for i in range(12)
    ]
    settings = QUICK | {"input": write_jsonl(tmp_path / "clips.jsonl", rows), "out_dir": tmp_path / "voice"}
    assert "--allow_artist" in launch("make_voice.py", fresh=True, **settings, skip_bad_rows=True)
    page, tuned = (tmp_path / "voice" / "report.html").read_text(), model_bytes(tmp_path / "voice" / "tuned")
    judged = read_jsonl(tmp_path / "voice" / "prompts" / "val.jsonl")
    assert page.count("<audio") == 2 * 4 and html.escape(judged[0]["prompt"]) in page and "<b>" not in page
    trained = read_jsonl(tmp_path / "voice" / "prompts" / "train.jsonl")
    assert not {row["prompt"] for row in judged} & {row["prompt"] for row in trained}
    shutil.rmtree(tmp_path / "voice" / "tuned")
    settings["out_dir"] = (tmp_path / "voice").rename(tmp_path / "moved")
    shutil.copytree(voice, tmp_path / "copy", copy_function=shutil.copy)
    moved = [row | {"file_name": f"{i}.wav"} for i, row in enumerate(rows)]
    settings["input"] = write_jsonl(tmp_path / "copy" / "list.jsonl", moved)
    again = launch("make_voice.py", fresh=True, **settings, skip_bad_rows=True)
    assert "prepare_memmap.py" not in again and "is complete" in again and "evaluate.py" not in again
    assert model_bytes(tmp_path / "moved" / "tuned") == tuned


def test_input_that_can_make_no_voice_is_refused_before_any_work(voice, text, tmp_path):
    assert "--input" in refused("make_voice.py")
    assert "no single recording" in refused("make_voice.py", input=text / "corpus.txt")
    (tmp_path / "taste.py").write_text("def other(sample): return 0")
    own = spawn("make_voice.py", fresh=True, input=voice / "clips.jsonl", reward="taste.py:score")
    assert "KeyError('score'), on loading" in finish(own, status=2)
    assert "Start judges with wer" in refused("make_voice.py", input=voice / "clips.jsonl", judges="quality")
    german = [
        {"file_name": tone(tmp_path / f"{i}.wav", 200 + i, 0.1), "text": f"Das ist Satz {i}."} for i in range(100)
    ]
    assert "--language=de" in refused("make_voice.py", input=write_jsonl(tmp_path / "german.jsonl", german))
    assert not (tmp_path / "out").exists()


def test_make_passes_a_folders_name_on_as_it_is_typed(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "python").chmod(0o755)
    name = "my $HOME/$(shell echo x) rec's"
    line = ["make", "-s", "-o", ".venv/.installed-voice", "voice", f"BIN={tmp_path}", f"DATA={name}"]
    assert subprocess.run(line, cwd=ROOT, capture_output=True, text=True).stdout == f"make_voice.py --input={name}\n"
