"""The report, in a real browser."""

import io
import json
import shlex
import shutil

import pytest
import torch
from matplotlib.image import imread
from playwright.sync_api import expect

from tests.data.reading import prepare
from tests.helpers import metrics, refused, run, write_jsonl
from tests.pages.conftest import open_report
from utils.gpt.report import _here_or_on_cpu
from utils.pages import figures
from utils.pages.report import logged_rows
from utils.pages.verdict import answer_of_log, answer_of_rewards
from utils.preference.comparison import side_by_side
from utils.train.folder import PRELOADED


def test_the_report_is_self_contained_plays_and_shows_text_as_text(page, audio, dpo, tmp_path):
    rows = [
        {"prompt": "<i>a", "chosen_audio": f"{audio}/{i}.wav", "rejected_audio": f"{audio}/{i + 9}.wav"}
        for i in range(4)
    ]
    prepare(write_jsonl(tmp_path / "p.jsonl", rows), tmp_path / "d", like=audio / "run")
    output = run(
        "train_dpo.py",
        **dpo | {"data_dir": "d", "preload_checkpoint": audio / "run"},
        report=True,
        loss_clip_threshold=0.1,
        t_text=4,
    )
    page.goto(shutil.copy(dpo["out_dir"] / "report.html", tmp_path / "moved.html").as_uri())
    assert "Most pairs (100%) were clipped" in output
    expect(page.locator("h1")).to_contain_text("Most pairs")
    expect(page.locator("td.text").first).to_have_text("<i>a")
    captions = page.locator("figcaption").all_inner_texts()
    assert {"Preference loss", "Implicit rewards", "Reward margin", "Chosen side's cross-entropy by stream"} <= set(
        captions
    )
    assert [caption for caption in captions if "loss" in caption.lower()] == ["Preference loss"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("audio").count() == 8
    assert (
        page.locator("audio").first.evaluate(
            "e => new Promise(done => { e.onloadeddata = () => done(e.duration); e.load() })"
        )
        > 0
    )
    page.set_viewport_size({"width": 340, "height": 640})
    page.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        for part in (page.locator("#answer"), page.locator("figure").first):
            assert (imread(io.BytesIO(part.screenshot()))[..., :3].mean() > 0.5) == is_light


def test_a_text_run_has_a_report_with_samples(text, tmp_path):
    run("train_pretrain.py", data_dir=text / "corpus", preload_checkpoint=text / "run", out_dir="run", report=True)
    assert "<h2>Samples</h2>" in (tmp_path / "run" / "report.html").read_text()
    assert answer_of_log([{"iter": 0, "val/loss": 3}, {"iter": 9, "val/loss": 4}], "").headline.endswith(
        "rose from 3.00 to 4.00"
    )


def test_a_run_at_a_learning_rate_of_zero_reports_no_change(few_curves, page, dpo):
    assert "No change." in run("train_dpo.py", **dpo | {"learning_rate": 0}, report=True)
    answer = open_report(page, dpo["out_dir"])
    expect(answer.locator("h1")).to_have_text("No change")
    expect(answer).to_contain_text("The learning rate was 0")
    assert "%" not in answer.inner_text()
    assert "Pair accuracy" not in page.locator("figcaption").all_inner_texts()  # every pair ties


def test_a_step_too_small_to_change_a_sample_is_no_change_whatever_the_pair_accuracy(few_curves, page, dpo):
    run("train_dpo.py", **dpo | {"learning_rate": 1e-9}, report=True)
    expect(open_report(page, dpo["out_dir"])).to_contain_text("are the same as before tuning")


def test_without_a_reward_that_fits_it_cannot_tell_and_its_command_can(few_curves, page, dpo, tmp_path):
    dpo["out_dir"] = tmp_path / "a run's <b>"
    assert "couldn't judge the samples" in run("train_dpo.py", **dpo, report=True, reward="pitch")
    answer = open_report(page, dpo["out_dir"])
    expect(answer.locator("h1")).to_contain_text("Can't tell")
    expect(answer).to_contain_text("pair accuracy alone doesn't show better samples")
    assert metrics(dpo["out_dir"])[0]["val/reward_accuracy"] == 0
    assert ["val/reward_accuracy" in row for row in logged_rows(dpo["out_dir"]) if "val/loss" in row] == [False, True]
    (tmp_path / "mine.py").write_text("def length(sample): return len(sample['text'])")
    _, script, *flags = shlex.split(answer.locator("pre").inner_text())
    assert "verdict" in json.loads(run(script, *flags, reward="mine.py:length"))["side_by_side"]


def test_a_reward_gives_the_verdict_with_before_after_and_an_interval(few_curves, page, text, dpo, tmp_path):
    rows = [{"prompt": f"{i}:", "chosen": " aaaaaa", "rejected": " the", "split": "val"} for i in range(10)]
    prepare(
        write_jsonl(
            tmp_path / "p.jsonl", rows + [row | {"prompt": "1" + row["prompt"], "split": "train"} for row in rows]
        ),
        tmp_path / "d",
    )
    (tmp_path / "mine.py").write_text("def a(sample): return sample['text'].count('a') / (len(sample['text']) + 1)")
    dpo |= {"data_dir": "d", "sft_loss_scale": 1, "learning_rate": 0.02, "max_iters": 10, "report": True}
    assert "Unknown reward" in refused("train_dpo.py", **dpo, reward="nope")
    run("train_dpo.py", **dpo, reward="mine.py:a*-1")
    answer = open_report(page, dpo["out_dir"])
    expect(answer.locator("h1")).to_contain_text("Worse on mine.py:a*-1")
    _, before, after, change = answer.locator("td").all_inner_texts()
    gain, low, _, high = change.replace("(", "").replace(")", "").split()
    assert float(low) < float(gain) == pytest.approx(float(after) - float(before), abs=2e-3)
    assert float(gain) < float(high) < 0


@pytest.mark.parametrize(("gains", "words"), [([1, -1] * 5, "includes zero"), ([1, 2, 3], "It takes 8 prompts")])
def test_a_gain_that_may_be_chance_is_not_called_one(gains, words):
    def scored(values):
        return [{"prompt": str(i), "reward": value, "rewards": {"r": value}} for i, value in enumerate(values)]

    answer = answer_of_rewards({"r": side_by_side(scored(gains), scored([0] * len(gains)))}, "")
    assert answer.headline == "Can't tell on r" and words in answer.text


def test_a_starting_model_that_is_gone_leaves_out_its_column(few_curves, dpo, tmp_path, monkeypatch):
    start = shutil.copytree(dpo["preload_checkpoint"] / "model", tmp_path / "start")

    def delete_it_once_training_is_over(folder):
        shutil.rmtree(start)
        shutil.rmtree(dpo["out_dir"] / PRELOADED)  # the run's own copy
        return logged_rows(folder)

    monkeypatch.setattr("utils.gpt.report.logged_rows", delete_it_once_training_is_over)
    assert "no samples from before tuning" in run("train_dpo.py", **dpo | {"preload_checkpoint": start}, report=True)
    html = (dpo["out_dir"] / "report.html").read_text()
    assert "<th>After tuning</th>" in html and "<th>Before tuning</th>" not in html


def test_sampling_moves_to_the_cpu_only_when_the_device_is_full():
    def too_large(device):
        if device.type != "cpu":
            raise torch.OutOfMemoryError
        return device

    assert _here_or_on_cpu(lambda device: device, torch.device("meta")).type == "meta"
    assert _here_or_on_cpu(too_large, torch.device("meta")).type == "cpu"


@pytest.mark.parametrize("labels", [["train", "val"], [f"coarse_{i}" for i in range(13)], ["$" + "a" * 200, "b"]])
def test_a_legend_lies_inside_its_picture_and_off_the_plot(labels):
    figure, axes = figures.panel("step")
    for label in labels:
        axes.plot([0, 1], label=label)
    figures.add_legend(figure, axes)
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert not legend.overlaps(axes.get_tightbbox())
    assert figure.bbox.contains(*legend.min) and figure.bbox.contains(*legend.max)
