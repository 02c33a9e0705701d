import json
import math
import shutil

import pytest
import safetensors.torch
import torch

from model import GPTConfig
from tests import plain
from tests.helpers import metrics, model_bytes, refused, run, summary, weights, write_jsonl
from utils.data.folder import open_data
from utils.preference.losses import preference_loss


@pytest.mark.parametrize(
    ("loss_type", "smoothing", "expected"),
    [("ipo", 0, 1.25**2), ("sigmoid", 0, 0.0485874), ("sigmoid", 0.1, 0.3485874)],
)
def test_losses_match_values_worked_by_hand(loss_type, smoothing, expected):
    logp, ref = torch.tensor([[-3.0, -1.0]]), torch.tensor([[-2.5, -2.0]])  # h = 1 + 0.5
    loss = preference_loss(loss_type=loss_type, dpo_beta=2.0, logp_reduction="mean", label_smoothing=smoothing)
    assert loss(logp - ref).item() == pytest.approx(expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_tuning_follows_a_plain_training_loop(audio, dpo, reduction):
    """Three steps of the whole objective, with clipping at work, against torch's AdamW on the plain model."""
    stored = json.loads((audio / "run" / "model" / "config.json").read_text())
    config = GPTConfig(**{name: value for name, value in stored.items() if name != "format"})
    reference, split = weights(audio / "run"), open_data(audio / "pairs", "").splits["train"]
    policy = {name: weight.clone().requires_grad_() for name, weight in reference.items()}

    def score(w, row):
        streams = [torch.stack(s) for s in plain.audio_losses(w, config, split[row].prompt.tolist(), split[row].frames)]
        shares = [4 / 5.5, 1 / 5.5, 0.5 / 5.5]
        mean, total = (
            sum(share * f(s) for share, s in zip(shares, streams, strict=True)) for f in (torch.mean, torch.sum)
        )
        return -(mean if reduction == "mean" else total), mean

    by_step = torch.stack([score(reference, row)[1] for row in range(1, 24, 2)]).view(3, 4)
    threshold = by_step.amin(dim=1).max().item() + 0.02  # every step keeps a pair
    dpo |= {"data_dir": audio / "pairs", "preload_checkpoint": audio / "run", "shuffle_data": False, "min_lr": 1e-3}
    objective = {"logp_reduction": reduction, "sft_loss_scale": 0.3, "loss_clip_threshold": threshold, "dpo_beta": 2}
    run("train_dpo.py", **dpo | objective | {"batch_size": 4, "gradient_accumulation_steps": 2, "weight_decay": 0.5})

    groups = [{"params": [p for p in policy.values() if p.dim() == n], "weight_decay": 0.5 * (n - 1)} for n in (1, 2)]
    adamw = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    for step, logged in enumerate(metrics(dpo["out_dir"])[:3]):
        preference, sft, chosen_rewards = [], [], []
        for pair in range(4 * step, 4 * step + 4):
            (rejected, _), (chosen, chosen_loss) = score(policy, 2 * pair), score(policy, 2 * pair + 1)
            chosen_rewards.append(2 * (chosen - score(reference, 2 * pair + 1)[0]))
            h = chosen_rewards[-1] / 2 - (rejected - score(reference, 2 * pair)[0])
            if chosen_loss <= threshold:
                preference.append((h - 1 / 4) ** 2)
                sft.append(0.3 * chosen_loss)
        adamw.zero_grad()
        ((sum(preference) + sum(sft)) / len(preference)).backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.values(), 1.0)
        adamw.step()
        assert logged["train/loss"] == pytest.approx(sum(preference).item() / len(preference), abs=1e-5)
        assert logged["train/chosen_reward"] == pytest.approx(sum(chosen_rewards).item() / 4, abs=2e-5)
        assert logged["train/clipped_share"] == 1 - len(preference) / 4
        assert logged["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert any(logged["train/clipped_share"] for logged in metrics(dpo["out_dir"])[:3])
    torch.testing.assert_close(weights(dpo["out_dir"]), policy, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("loss_type", "expected"), [("ipo", 0.01), ("sigmoid", math.log(2))])
def test_the_first_loss_is_exact_with_a_cache_made_at_another_batch_size(dpo, loss_type, expected):
    run("train_dpo.py", **dpo | {"loss_type": loss_type, "eval_loss_batch_size": 2, "batch_size": 16})
    first = metrics(dpo["out_dir"])[0]  # the model was stored with dropout
    assert (first["train/loss"], first["val/loss"]) == pytest.approx((expected, expected), abs=1e-5)
    assert first["train/reward_accuracy"] == 0


def test_tuning_learns_the_preference(dpo):
    run("train_dpo.py", **dpo | {"max_iters": 40})
    assert summary(dpo["out_dir"])["val/reward_accuracy"] > 0.8  # chosen replies end in a full stop


def test_a_step_with_no_pair_left_changes_nothing(dpo, text):
    run("train_dpo.py", **dpo | {"loss_clip_threshold": 0.01, "weight_decay": 0.5})
    assert model_bytes(dpo["out_dir"]) == model_bytes(text / "run")
    assert metrics(dpo["out_dir"])[1]["train/clipped_share"] == 1


def test_rows_far_longer_than_a_given_block_train_and_are_reported(dpo, tmp_path):
    rows = [
        {"prompt": "p" * 200, "chosen": "a", "rejected": "b" * 300},
        {"prompt": "", "chosen": "xa", "rejected": "ya"},
    ]
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "p.jsonl", rows), out_dir=tmp_path / "p", val_fraction=0)
    assert "50.0% of training rows are cut" in run("train_dpo.py", **dpo | {"data_dir": tmp_path / "p"}, block_size=64)
    assert 0 < metrics(dpo["out_dir"])[1]["train/loss"] < 0.01


def test_master_weights_are_float32_so_tiny_steps_move_norm_weights(dpo, text, tmp_path):
    start = {name: weight.bfloat16() for name, weight in weights(text / "run").items()}
    model = shutil.copytree(text / "run" / "model", tmp_path / "bf16")
    safetensors.torch.save_file(start, model / "model.safetensors")
    run("train_dpo.py", **dpo | {"preload_checkpoint": model, "dtype": "bfloat16", "learning_rate": 5e-7})
    assert (weights(dpo["out_dir"])["norm.weight"] != start["norm.weight"].float()).any()


def test_a_model_that_also_predicts_its_prompt_is_tuned_on_audio_alone(pretrain, dpo, audio):
    run("train_pretrain.py", **pretrain, use_text_loss=True, tie_word_embeddings=False)
    assert "val/loss_text" in metrics(pretrain["out_dir"])[0]
    run("train_dpo.py", **dpo | {"preload_checkpoint": pretrain["out_dir"], "data_dir": audio / "pairs"})
    assert torch.equal(weights(dpo["out_dir"])["heads.text.weight"], weights(pretrain["out_dir"])["heads.text.weight"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dpo_beta": 0}, "dpo_beta must be a number above 0"),
        ({"label_smoothing": 0.1}, "ipo ignores label_smoothing"),
        ({"loss_type": "sigmoid", "label_smoothing": 0.5}, "below 0.5"),
        ({"batch_size": 3}, "Make it even"),
        ({"simpo_gamma": 1}, "ipo ignores simpo_gamma"),
        ({"loss_type": "orpo", "logp_reduction": "sum"}, "--logp_reduction=mean"),
        ({"n_layer": 5}, "n_layer=5, but the preloaded model has n_layer=2"),
        ({"preload_checkpoint": None}, "python train_pretrain.py"),
        ({"min_lr": 1}, "above learning_rate"),
        ({"device": "cuda:9"}, "cuda:9"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(dpo, settings, message):
    assert message in refused("train_dpo.py", **dpo | settings)
    assert not dpo["out_dir"].exists()


def test_data_that_does_not_fit_the_model_is_refused_with_both_named(dpo, text, audio, tmp_path):
    def message_for(source, model, **preparation):
        run("prepare_memmap.py", input=source, out_dir=tmp_path / "other", overwrite=True, **preparation)
        return refused("train_dpo.py", **dpo | {"data_dir": tmp_path / "other", "preload_checkpoint": model})

    pairs, sizes = audio / "p.jsonl", {"coarse_n_codebooks": 2, "codebook_size": 16}
    message = message_for(pairs, audio / "run", **sizes | {"codebook_size": 8})
    assert "semantic_codebook_size=8" in message and "model has 16" in message
    message = message_for(pairs, audio / "run", **sizes)
    assert "another codec" in message and str(tmp_path / "other") in message and str(audio / "run") in message
    assert "another tokenizer" in message_for(text / "pairs.jsonl", text / "run", tokenizer="bpe", bpe_vocab_size=257)
    assert "no preference pairs" in refused("train_dpo.py", **dpo | {"data_dir": text / "corpus"})
