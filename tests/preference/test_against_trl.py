import math

import datasets
import pytest
import torch
import transformers
import trl

from tests.helpers import metrics, read_jsonl, run, write_jsonl
from tests.peers import load_theirs, save_tiny
from utils.preference.losses import preference_loss


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "hinge", "robust", "apo_zero"])
def test_ten_steps_follow_trls_dpo_trainer(text, dpo, tmp_path, loss_type):
    save_tiny(tmp_path / "base", text / "corpus")
    rows = [
        {name: row[name] for name in ("prompt", "chosen", "rejected")} for row in read_jsonl(text / "pairs.jsonl")[:20]
    ]
    run("prepare_memmap.py", input=write_jsonl(tmp_path / "p.jsonl", rows), out_dir=tmp_path / "d", val_fraction=0)
    shared = {"loss_type": loss_type, "learning_rate": 1e-3, "label_smoothing": 0.2 * (loss_type == "robust")}
    ours = {"data_dir": tmp_path / "d", "preload_checkpoint": tmp_path / "base", "shuffle_data": False, "max_iters": 10}
    ours |= {"dpo_beta": 0.5, "logp_reduction": "mean" if loss_type == "ipo" else "sum", "min_lr": 1e-3, "beta2": 0.999}
    run("train_dpo.py", **dpo | shared | ours)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base", split_special_tokens=False)
    settings = {"beta": 0.5, "per_device_train_batch_size": 4, "max_steps": 10, "lr_scheduler_type": "constant"}
    settings |= {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "report_to": "none",
    }
    config = trl.DPOConfig(
        tmp_path / "trl", save_strategy="no", train_sampling_strategy="sequential", **shared | settings
    )
    models = {"model": load_theirs(tmp_path / "base"), "ref_model": load_theirs(tmp_path / "base")}
    trainer = trl.DPOTrainer(
        **models, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    names = {"train/loss": "loss"} | ({} if loss_type == "ipo" else {"train/reward_margin": "rewards/margins"})
    for ours_name, their_name in names.items():
        expected = [row[their_name] for row in trainer.state.log_history[:10]]
        assert [row[ours_name] for row in metrics(dpo["out_dir"])] == pytest.approx(expected, abs=1e-3)
        assert max(expected) - min(expected) > 0.1


def test_reference_free_losses_match_values_worked_by_hand():
    logp, zero = torch.tensor([[0.2, 0.5]]).log(), torch.zeros(1, 2)  # odds of 1/4 and 1
    simpo = -math.log(6.25 / (6.25 + math.e))  # exp(2 x log 2.5) = 6.25
    simpo_loss = preference_loss(loss_type="simpo", dpo_beta=2.0, logp_reduction="mean", simpo_gamma=1.0)
    orpo_loss = preference_loss(loss_type="orpo", dpo_beta=0.1, logp_reduction="mean")
    assert simpo_loss(logp).item() == pytest.approx(simpo)
    assert orpo_loss(logp).item() == pytest.approx(-math.log(0.5) - 0.1 * math.log(4 / 5))
    assert orpo_loss(zero).isfinite()


@pytest.mark.parametrize("loss_type", ["simpo", "orpo"])
def test_reference_free_losses_train_with_no_cache(dpo, loss_type):
    run("train_dpo.py", **dpo | {"loss_type": loss_type, "max_iters": 10})
    rows = metrics(dpo["out_dir"])
    assert rows[-1]["val/loss"] < rows[0]["val/loss"]
    assert not dpo["cache_dir"].exists()
