import html
import math
from pathlib import Path

from configurator import Config

import funcy
import pytest
import safetensors.torch
import torch

from tests.helpers import (
    assert_same_run,
    launch,
    metrics,
    read_jsonl,
    refused,
    run,
    snapshot,
    summary,
    weights,
    write_jsonl,
)
from utils.model_files import read_card, write_card
from utils.vision.foveated import track
from utils.vision.scenes import Media, Scene, as_turns
from utils.vision.storage import open_vision_model

NEW = ("dino", "llm", "image_size", "query_dim")


def opened(vlm, **settings):
    config = Config(
        {name: str(x) if name in ("dino", "llm") else x for name, x in vlm.items()} | {"seed": 0} | settings
    )
    one = open_vision_model(None, config)
    one.model.load_state_dict(
        {name: one.weight_of(name, p.shape) for name, p in one.model.named_parameters()}, assign=True
    )
    return one.model, lambda *scenes: one.collator.collate(
        [one.collator.encode(s) for s in scenes], range(len(scenes)), "train"
    )


def scene(folder, files, *answers, question="Hue?"):
    sides = [as_turns(answer, "assistant") for answer in answers]
    return Scene([Media(str(folder / name)) for name in files], as_turns(question, "user"), sides)


@pytest.mark.parametrize("deep_query", [True, False])
def test_a_query_of_zero_sees_what_dinov2_reports(vlm, deep_query):
    import transformers

    model, _ = opened(vlm, deep_query=deep_query)
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    seen, attention = model.dino.look(model.dino.encode(pixels), torch.zeros(2, 1, 16))
    normed = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    dino = transformers.AutoModel.from_pretrained(vlm["dino"], attn_implementation="eager")
    theirs = dino(normed.permute(0, 3, 1, 2), output_attentions=True)
    torch.testing.assert_close(seen[:, 0], theirs.pooler_output, atol=1e-4, rtol=0)
    expected = theirs.attentions[-1].mean(dim=1)[:, 0, 1:]
    torch.testing.assert_close(attention[:, 0], expected / expected.sum(dim=1, keepdim=True), atol=1e-5, rtol=0)


def test_a_query_depends_on_the_question_and_earlier_frames_alone(vlm, scenes):
    model, batch = opened(vlm)
    queries = []
    model.connector.next_query.register_forward_hook(lambda _, __, output: queries.append(output[:, 0]))
    frames = ["0.png", "1.png", "2.png", "3.png"]
    for changed in (
        scene(scenes, frames, "red"),
        scene(scenes, frames, "another answer"),
        scene(scenes, ["0.png", "5.png", "2.png", "3.png"], "red"),
        scene(scenes, frames, "red", question="Size?"),
    ):
        model(batch(changed), with_coarse=True)
    differs = [((other - queries[0]).abs().amax(dim=1) > 1e-6).tolist() for other in queries[1:]]
    assert differs == [[False] * 4, [False, False, True, True], [True] * 4]


@pytest.mark.parametrize("settings", [{}, {"deep_query": False}, {"coarse_only": True}, {"tracking": True}])
def test_the_queries_and_every_other_trained_weight_get_gradient_from_the_fine_loss(vlm, scenes, settings):
    model, batch = opened(vlm, **settings)
    model(batch(scene(scenes, ["2.mp4"], "blue"), scene(scenes, ["0.png"], "red")))["fine"].sum().backward()
    idle = [name for name, p in model.named_parameters() if p.requires_grad and not p.grad.any()]
    # The static query starts at zero, so alone it gives its projection nothing in the first step.
    assert set(idle) <= ({"connector.query_in.weight"} if "coarse_only" in settings else set())


def test_a_rows_loss_is_the_same_alone_in_a_batch_and_in_a_pair_and_depends_on_its_image(vlm, scenes):
    model, batch = opened(vlm)
    rows = [scene(scenes, files, "red") for files in (["7.mp4"], ["0.png"], [], ["1.png", "2.png"], ["1.png"])]
    together = model(batch(*rows), with_coarse=True)
    for name in ("fine", "coarse"):
        alone = torch.cat([model(batch(row), with_coarse=True)[name] for row in rows])
        torch.testing.assert_close(together[name], alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(batch(*rows))["fine"], together["fine"], atol=1e-4, rtol=0)
    assert abs(together["fine"][1] - together["fine"][4]) > 1e-3
    pair = batch(scene(scenes, ["7.mp4"], "grey", "red"))
    assert len(pair.visual[0]["pixels"]) == (pair.tokens < 0).sum() == 2  # once for both sides
    assert pair.counts.flatten().tolist() == [len(" grey") + 1, len(" red") + 1]
    torch.testing.assert_close(model(pair)["fine"][1], together["fine"][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [{}, {"fsdp": True, "grad_checkpointing": True}], ids=["ddp", "fsdp"])
def test_one_and_two_ranks_agree_under_any_frame_budget(vlm, tmp_path, layout):
    vlm |= {"lambda_coarse": 0.5, "text_ratio": 0.3}
    run("train_vlm.py", **vlm | {"out_dir": tmp_path / "one"})
    launch("train_vlm.py", **vlm | {"ranks": 2, "batch_size": 2, "max_total_frames": 4} | layout)
    assert_same_run(vlm["out_dir"], tmp_path / "one", tolerance=1e-4)


def test_resuming_is_exact(vlm, tmp_path):
    vlm |= {"max_iters": 5, "lr_decay_iters": 5, "lr_connector": 1e-2, "text_ratio": 0.2}
    run("train_vlm.py", **vlm | {"out_dir": tmp_path / "unbroken"})
    run("train_vlm.py", **vlm | {"max_iters": 2})
    assert "resuming from step 2" in run("train_vlm.py", **vlm)
    files = [
        list(dict(sorted(snapshot(folder / "model").items())).values())
        for folder in (tmp_path / "unbroken", vlm["out_dir"])
    ]
    assert files[0] == files[1]
    assert "lr_connector was" in refused("train_vlm.py", **vlm | {"lr_connector": 1e-3})


def test_rates_converge_and_frozen_parts_stay(vlm, text):
    rates = {"lr_connector": 1e-2, "lr_dino": 1e-4, "lr_schedule": "converging", "target_lr": 1e-3}
    run("train_vlm.py", **vlm | rates | {"freeze_llm": True, "max_iters": 3, "lr_decay_iters": 2})
    logged = [row[f"lr/{part}"] for row in metrics(vlm["out_dir"])[:3] for part in ("connector", "dino")]
    assert logged == pytest.approx([1e-2, 1e-4, 5.5e-3, 5.5e-4, 1e-3, 1e-3])
    llm = safetensors.torch.load_file(vlm["out_dir"] / "model" / "llm" / "model.safetensors")
    torch.testing.assert_close(llm, weights(text / "run"), atol=0, rtol=0)


def test_each_part_moves_at_its_own_rate(vlm, tmp_path):
    run("train_vlm.py", **vlm | {"max_iters": 0, "out_dir": tmp_path / "start"})
    run("train_vlm.py", **vlm | {"max_iters": 1, "lr_connector": 1e-2, "lr_dino": 1e-4, "weight_decay": 0})
    start, end = weights(tmp_path / "start"), weights(vlm["out_dir"])
    moves = [(end[name] - start[name]).abs().max() for name in ("connector.projection.weight", "dino.patches.weight")]
    assert moves == pytest.approx([1e-2, 1e-4], rel=0.01)  # Adam's first step has the size of the rate


def test_three_stages_and_then_answers(vlm, scenes, tmp_path):
    run(
        "train_vlm.py",
        **vlm
        | {"max_iters": 150, "learning_rate": 1e-2, "batch_size": 11, "log_interval": 50, "full_validation": False},
    )
    later = funcy.omit(vlm, (*NEW, "replicate_image_frames")) | {"learning_rate": 1e-4}
    run("train_vlm.py", **later | {"preload_checkpoint": vlm["out_dir"], "out_dir": tmp_path / "two"})
    assert metrics(tmp_path / "two")[0]["val/loss"] == pytest.approx(summary(vlm["out_dir"])["val/loss"], abs=1e-5)

    stage3 = {"preload_checkpoint": tmp_path / "two", "out_dir": tmp_path / "three", "dpo": True, "report": True}
    run("train_vlm.py", **later | stage3 | {"data_dir": scenes / "pairs.jsonl", "epochs": 1, "max_iters": None})
    rows = metrics(tmp_path / "three")
    assert [rows[0]["train/loss"], rows[0]["val/loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert rows[-1]["val/loss"] < math.log(2) and 0 < rows[-1]["val/attention_entropy"] <= math.log(16)
    page = html.unescape((tmp_path / "three" / "report.html").read_text())
    assert "Fine and coarse cross-entropy" in page and page.count('alt="Frames"') == 4

    asking = {"checkpoint": vlm["out_dir"], "temperature": 0}
    assert '"green"' in run("sample.py", **asking, prompt="Hue??", image=scenes / "13.png", out_dir=tmp_path / "one")
    prompts = [{"prompt": "Hue?", "file_name": "2.mp4"}, {"prompt": "Hue?", "image": "6.png"}]
    run("sample.py", **asking, prompts=write_jsonl(scenes / "asked.jsonl", prompts), out_dir=tmp_path / "many")
    assert [row["text"] for row in read_jsonl(tmp_path / "many" / "samples.jsonl")] == ["blue", "red"]
    assert "train_vlm.py or sample.py" in refused("export.py", checkpoint=vlm["out_dir"])


def test_later_stages_and_sampling_keep_the_caption_prompt(vlm, scenes, tmp_path):
    run("train_vlm.py", **vlm | {"max_iters": 0, "caption_prompt": "Hue?", "coarse_only": True})
    later = funcy.omit(vlm, NEW) | {"preload_checkpoint": vlm["out_dir"], "out_dir": tmp_path / "two", "max_iters": 0}
    assert "count it twice" in refused("train_vlm.py", **later, lambda_coarse=0.5)
    run("train_vlm.py", **later)
    asking = {"checkpoint": tmp_path / "two", "max_new_tokens": 2, "overwrite": True, "out_dir": "samples"}
    run("sample.py", **asking, image=scenes / "0.png")
    assert read_jsonl(tmp_path / "samples" / "samples.jsonl")[0]["prompt"] == "Hue?"
    assert "no prompt has an image" in run("sample.py", **asking, prompt="Hue?")
    unasked = write_jsonl(tmp_path / "unasked.jsonl", [{"messages": [{"role": "system", "content": "Be brief."}]}])
    assert "no question" in refused("sample.py", **asking, prompts=unasked, image=scenes / "0.png")
    folder = tmp_path / "two" / "model"
    write_card(folder, "foveated", funcy.omit(read_card(folder), ["caption_prompt"]))
    assert "no question" in refused("sample.py", **asking, image=scenes / "0.png")


def test_every_reply_of_a_conversation_is_scored_and_nothing_else(vlm, scenes):
    _, batch = opened(vlm)
    row = scene(scenes, ["0.png"], "red")
    row.sides[0].extend(as_turns("Sure?", "user") + as_turns("yes", "assistant"))
    assert bytes(batch(row).targets["text"][1, :-1].tolist()) == b" red yes"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"block_size": 20}, "block_size is 20"),
        ({"max_total_frames": 2}, "max_total_frames=2"),
        ({"tracking": True, "deep_query": True}, "deep_query would have no effect"),
        ({"lora_r": 4}, "lora_r would have no effect"),
        ({"dpo": True}, "DPO needs chosen and rejected"),
        ({"dpo_beta": 1}, "dpo isn't set"),
        ({"image_size": 18}, "multiple of the patch size"),
        ({"target_lr": 1e-4}, "converging"),
        ({"tuned_parts": "encoder"}, "tuned_parts would have no effect"),
        ({"dummy_data": True}, "dummy_data"),
        ({"data_dir": "nowhere"}, "holds no rows"),
    ],
)
def test_a_mistake_is_refused_by_name(vlm, change, named):
    assert named in refused("train_vlm.py", **vlm | change)
    assert not (vlm["out_dir"] / "config.json").exists()


def test_a_dry_run_writes_nothing(vlm, tmp_path):
    assert "memory estimate" in run("train_vlm.py", **vlm, dry_run=True)
    assert not list(tmp_path.iterdir())


def test_muon_trains_the_blocks(vlm):
    run("train_vlm.py", **vlm | {"max_iters": 8}, optimizer="muon")
    losses = [row["val/loss"] for row in metrics(vlm["out_dir"]) if "val/loss" in row]
    assert losses[-1] < losses[0]


def test_a_tables_text_is_the_answer_and_never_the_prompt(vlm, scenes):
    run("train_vlm.py", **vlm | {"max_iters": 0}, caption_prompt="Hue?")
    photo = {"file_name": str(scenes / "0.png"), "text": "red"}
    table = write_jsonl(Path("rows.jsonl"), [photo, photo | {"prompt": "Which?"}, {"text": "No photo"}])
    assert "is a caption" in run("sample.py", checkpoint=vlm["out_dir"], prompts=table, max_new_tokens=1)
    samples = read_jsonl("out/samples/samples.jsonl")
    assert [row["prompt"] for row in samples] == ["Hue?", "Which?", "No photo"] and samples[0]["caption"] == "red"


def test_a_tracking_glance_finds_what_the_glance_before_it_saw_and_says_where():
    generator = torch.Generator().manual_seed(0)
    patches, places = torch.randn(4, 9, 256, generator=generator), torch.randn(9, 256, generator=generator)
    patches[0] = patches[1, 2] = patches[2, 7] = patches[3, 4] = torch.randn(256, generator=generator)
    seen, attention = track(patches, places, torch.zeros(4, 1, 256), torch.tensor([False, True, True, False]))
    assert attention[1, 0, 2] > 0.99 and attention[2, 0, 7] > 0.99
    torch.testing.assert_close(attention[3, 0], torch.full((9,), 1 / 9))  # another row's first frame
    assert (seen[1:3, 0] @ places.T).argmax(dim=1).tolist() == [2, 7]


def test_tracking_reads_dinov2s_own_patches_and_no_other_rows_or_later_frames(vlm, scenes):
    import transformers

    model, batch = opened(vlm, tracking=True)
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    normed = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    theirs = transformers.AutoModel.from_pretrained(vlm["dino"])(normed.permute(0, 3, 1, 2)).last_hidden_state
    torch.testing.assert_close(model.dino.patch_states(pixels), theirs[:, 1:], atol=1e-4, rtol=0)
    rows = [scene(scenes, files, "red") for files in (["7.mp4"], ["0.png"], [], ["1.png", "2.png"])]
    alone = torch.cat([model(batch(row))["fine"] for row in rows])
    torch.testing.assert_close(model(batch(*rows))["fine"], alone, atol=1e-4, rtol=0)
    first, second = (model.glance(batch(scene(scenes, ["0.png", "1.png", last], "red"))) for last in ("2.png", "3.png"))
    torch.testing.assert_close(first.tokens[:2], second.tokens[:2])


def test_a_tracking_model_trains_on_two_ranks_and_is_stored_as_one(vlm, tmp_path):
    vlm |= {"tracking": True}
    run("train_vlm.py", **vlm | {"out_dir": tmp_path / "one"})
    launch("train_vlm.py", **vlm | {"ranks": 2, "batch_size": 2, "fsdp": True})
    assert_same_run(vlm["out_dir"], tmp_path / "one", tolerance=1e-4)
    assert open_vision_model(tmp_path / "one" / "model", Config()).model.config.tracking
