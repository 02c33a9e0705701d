import copy

import pytest
import torch

from tests.helpers import assert_same_run, launch, metrics, model_bytes, refused, run
from utils.train.optimizer import Muon


def test_steps_are_those_of_torchs_muon_on_the_matrices_and_of_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((24, 8), (24, 8), (8, 16), (5, 8))]
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    settings = {"lr": 0.1, "weight_decay": 0.2}
    optimizers = [
        Muon([{"params": ours, **settings}], ours[:3], (0.9, 0.95), torch.float32),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[3:], betas=(0.9, 0.95), **settings),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.02 * (other - before).norm()  # theirs is in bfloat16


@pytest.mark.parametrize("layout", [{"ranks": 2, "batch_size": 3}, {"ranks": 3, "batch_size": 2, "fsdp": True}])
def test_every_layout_gives_the_same_run_and_resumes_exactly(pretrain, tmp_path, layout):
    pretrain |= {"optimizer": "muon", "lr_decay_iters": 6}
    run("train_pretrain.py", **pretrain | {"batch_size": 6, "out_dir": tmp_path / "one"})
    launch("train_pretrain.py", **pretrain | layout | {"out_dir": tmp_path / "unbroken"})
    assert_same_run(tmp_path / "unbroken", tmp_path / "one")
    launch("train_pretrain.py", **pretrain | layout | {"max_iters": 3})
    launch("train_pretrain.py", **pretrain | layout)
    assert model_bytes(pretrain["out_dir"]) == model_bytes(tmp_path / "unbroken")
    assert "optimizer was muon" in refused("train_pretrain.py", **pretrain | {"optimizer": "adamw", "max_iters": 7})


def test_it_tunes_an_adapter_and_is_refused_with_no_matrix_to_train(dpo, tmp_path):
    run("train_dpo.py", **dpo, lora_r=2, optimizer="muon")
    run("train_dpo.py", **dpo | {"out_dir": tmp_path / "adamw"}, lora_r=2)
    assert metrics(dpo["out_dir"])[1]["train/loss"] != metrics(tmp_path / "adamw")[1]["train/loss"]
    assert "none of them trains" in refused("train_dpo.py", **dpo, overwrite=True, optimizer="muon", freeze="layers")
