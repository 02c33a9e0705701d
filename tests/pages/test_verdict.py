"""A report's first line, for each way in which a run goes wrong. Real runs, in a real browser."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.data.reading import prepare
from tests.helpers import ROOT, TINY, launch, metrics, model_bytes, refused, run, summary, write_jsonl
from tests.pages.conftest import open_report
from utils.gpt.voice import write_voice_page
from utils.pages.verdict import Answer, faults_of_log, faults_of_samples, verdict

pytestmark = [pytest.mark.usefixtures("few_curves"), pytest.mark.firefox]
JUDGES = """
def long(sample): return len(sample["ids"])
def short(sample): return -len(sample["ids"])
def fails(sample): raise ValueError("no ear")
"""


def first_line(page, folder, tone):
    answer = open_report(page, Path(folder))
    expect(answer).to_have_attribute("data-verdict", tone)
    return answer.locator("h1").inner_text()


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A model whose replies are short."""
    folder = tmp_path_factory.mktemp("terse")
    rows = [{"prompt": f"the {a}{b}", "completion": "a" * n} for a in "abcde" for b in "abcd" for n in range(1, 6)]
    prepare(write_jsonl(folder / "rows.jsonl", rows), folder / "data")
    run("train_pretrain.py", **TINY, data_dir=folder / "data", out_dir=folder / "run", max_iters=40, learning_rate=0.02)
    return folder / "run"


@pytest.fixture
def online(terse):
    Path("judges.py").write_text(JUDGES)
    Path("prompts.txt").write_text("".join(f"the {a}{b}\n" for a in "abcde" for b in "abcd"))
    settings = {"preload_checkpoint": terse, "prompts": "prompts.txt", "out_dir": "run", "report": True}
    return settings | {"max_iters": 12, "learning_rate": 0.01, "num_samples": 4, "max_new_tokens": 8}


@pytest.mark.parametrize("n_steps", [8, 40], ids=["to its end", "until it is stopped"])
def test_a_run_whose_loss_became_nan_says_when_and_what_to_try(page, pretrain, n_steps):
    pretrain |= {"learning_rate": 1e20, "warmup_iters": 0, "max_iters": n_steps, "log_interval": 100, "report": True}
    (run if n_steps == 8 else refused)("train_pretrain.py", **pretrain)
    step = next(row["iter"] for row in metrics(pretrain["out_dir"]) if row["grad_norm"] is None)
    assert 0 < step < 4 and first_line(page, pretrain["out_dir"], "worse").startswith(f"Diverged at step {step}")
    assert "fell" not in page.locator("#answer").inner_text()
    expect(page.locator(".warning").first).to_contain_text("Lower learning_rate")


def test_an_overfit_run_says_where_it_turned_and_to_use_best(page, tmp_path):
    rows = [{"text": "ababab cd", "split": "train"}, {"text": "ababab dc dc", "split": "val"}]
    prepare(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "d")
    settings = {"n_layer": 1, "max_iters": 60, "eval_interval": 5, "learning_rate": 0.01, "block_size": 8}
    run("train_pretrain.py", data_dir="d", out_dir="run", **settings, report=True)
    assert first_line(page, "run", "doubtful") == f"Overfit after step {summary(Path('run'))['best_iter']}: use best/"


def test_dpo_that_wrecked_the_model_is_worse_also_from_two_ranks(page, terse, dpo, tmp_path):
    rows = [{"prompt": f"the {a}{b}", "chosen": "aaa", "rejected": "aaaa"} for a in "abcde" for b in "abcd"]
    prepare(write_jsonl(tmp_path / "p.jsonl", rows), tmp_path / "d", like=terse)
    dpo |= {"data_dir": "d", "preload_checkpoint": terse, "learning_rate": 0.05, "max_iters": 8, "report": True}
    dpo |= {"dpo_beta": 0.01}
    launch("train_dpo.py", ranks=2, **dpo)
    assert "Worse: the chosen sides' loss rose" in first_line(page, dpo["out_dir"], "worse")


def test_grpo_names_first_what_its_reward_has_cost(page, online):
    run("train_grpo.py", **online, reward="judges.py:long*2,judges.py:short", val_fraction=0)
    *faults, last = first_line(page, "run", "doubtful").split(". ")
    assert last == "Better on judges.py:long*2 + judges.py:short"
    for fault, words in zip(
        faults, ("% longer", "are cut off", "judges.py:short fell", "Nothing was held"), strict=True
    ):
        assert words in fault


def test_both_the_trained_reward_and_eval_reward_are_given(page, online):
    run("train_grpo.py", **online, reward="judges.py:long", eval_reward="judges.py:short", val_fraction=0.5)
    assert first_line(page, "run", "worse").startswith("Worse on judges.py:short. Better on judges.py:long")
    assert page.locator("#answer td:first-child").all_inner_texts() == ["judges.py:short", "judges.py:long"]


def test_a_run_that_its_reward_stopped_has_a_page(page, online):
    refused("train_grpo.py", **online, reward="judges.py:fails")
    assert first_line(page, "run", "worse").startswith("The run stopped with an error")
    expect(page.locator(".warning")).to_contain_text("no ear")
    assert "needs a finished run" in refused("train_grpo.py", **online | {"report": "again"}, reward="judges.py:long")


def test_a_report_is_made_again_from_the_run_folder_after_its_reward_failed(page, online, dpo):
    assert "--report=again" in run("train_dpo.py", **dpo, report=True, reward="judges.py:fails")
    folder = dpo["out_dir"]
    shutil.rmtree(folder / "checkpoints")
    before = model_bytes(folder), metrics(folder), summary(folder)
    run("train_dpo.py", out_dir=folder, report="again", reward="judges.py:long")
    expect(open_report(page, folder).locator("td").first).to_have_text("judges.py:long")
    assert before == (model_bytes(folder), metrics(folder), summary(folder))


def test_a_conversation_is_shown_as_turns(page, online, tmp_path):
    model = shutil.copytree(online["preload_checkpoint"] / "model", tmp_path / "chat")
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    turns = [{"role": "system", "content": "a"}, {"role": "user", "content": "the"}]
    write_jsonl(tmp_path / "turns.jsonl", [{"prompt": turns}])
    online |= {"preload_checkpoint": model, "prompts": "turns.jsonl", "max_iters": 1, "batch_size": 4}
    run("train_grpo.py", **online, reward="judges.py:long", val_fraction=0)
    open_report(page, Path("run"))
    assert page.locator("td[data-column=Prompt]").first.inner_text() == "system: a\n\nuser: the"


@pytest.mark.parametrize(
    ("tuned", "tone", "headline"),
    [
        ((0.05, 5.6, 0.8), "better", "The voice is intelligible, natural, like the speaker"),
        ((0.11, 3.7, 0.77), "doubtful", "The voice is nearly intelligible, not natural, nearly like the speaker"),
        ((0.4, 5.6, 0.5), "worse", "The voice is not intelligible, natural, not like the speaker"),
        (
            (0.9, 3, 0.6),
            "worse",
            "The voice is not intelligible, not natural, not like the speaker. "
            "Even the recordings have 80% word errors through the codec",
        ),
    ],
)
def test_a_voice_is_set_against_real_clips_with_scales_and_fits_a_phone(page, tmp_path, tuned, tone, headline):
    folder = shutil.copytree(ROOT / "tests/released/v2/voice", tmp_path / "voice")
    shutil.copytree(folder / "pretrained", folder / "tuned")
    titles = {"wer": "WER", "quality": "Quality", "speaker": "Similarity"}
    stages = {"real recordings": (0.03, 5.9, 0.83), "baseline": (0.5, 3, 0.7), "checkpoint": tuned}
    stages["codec round trips"] = (0.8 if "codec" in headline else 0.1, 5.3, 0.8)
    table = {
        stage: {
            name: {"value": v, "interval": [v, v]} for name, v in zip([*titles, "flawed"], [*values, 0], strict=True)
        }
        for stage, values in (stages | {"checkpoint - baseline": (-0.1, 0.1, 0.1)}).items()
    }
    for stage in stages:
        place = folder / "judged" / stage.replace(" ", "_")
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(next((ROOT / "tests/released/v1/clips").glob("*.wav")), place / "0.wav")
        write_jsonl(place / "samples.jsonl", [{"prompt": "a", "file_name": "0.wav", "heard": {"wer": "a"}}])
    (folder / "judged" / "evaluation.json").write_text(json.dumps({"speech": table}))
    write_voice_page(folder, folder / "judged", titles, {}, [])
    page.set_viewport_size({"width": 390, "height": 800})
    assert first_line(page, folder, tone) == headline
    expect(page.locator("#answer")).to_contain_text("from 1 to 10: higher is better")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#answer td").first.bounding_box()["width"] > 300


def test_a_sound_run_has_no_fault_and_small_ones_are_not_called_grave():
    def found(rows, dtype="float32"):
        return verdict(Answer("better", "Better", ""), faults_of_log(rows, dtype))[:2]

    row = {"train/loss": 0.6, "grad_norm": 1, "val/chosen_loss": 2.0, "val/reward_margin": 0.1}
    sound = [row | {"iter": 100 * i, "train/reward_accuracy": 0.9, "val/reward_accuracy": 0.8} for i in range(4)]
    skipped = [sound[0], {"iter": 7, "train/loss": 0.6, "grad_norm": None}, *sound[1:]]
    assert found(sound) == found(skipped, "float16") == ("better", "Better")
    assert found(skipped) == ("doubtful", "Nearly diverged at step 7. Better")
    assert found([*sound, {"val/chosen_loss": 2.5}]) == ("doubtful", "The chosen sides have become less likely. Better")
    assert "memorised" in found([*sound, {"val/reward_accuracy": 0.5}])[1]
    assert found([*sound, {"train/loss": 9}]) == ("worse", "Diverged: the training loss rose from 0.60 to 9.00")
    varied = [{"prompt": "p", "ids": list(range(i, i + 10))} for i in (0, 20, 40)]
    assert not list(faults_of_samples(varied, varied, is_online=False))
    assert next(faults_of_samples(varied, varied[:1] * 3, is_online=False)).is_grave
