"""The depth decoder, against a plain one, and through the scripts."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.gpt.test_model import AUDIO, flat_batch, random_model, random_sides
from tests.helpers import assert_same_run, launch, metrics, refused, run, summary
from tests.rows import bare_layout, drawn_row, generate
from utils.data.batch import pack
from utils.gpt.rollouts import Policy
from utils.layouts.layout import Request
from utils.nn.generation import Sampling

OWN = {"n_layer": 2, "n_head": 2, "n_kv_head": 1, "d_head": 6, "n_embd": 10, "d_mlp": 12, "rope_theta": 50.0}
DEPTH = AUDIO | {"coarse_n_codebooks": 3, "coarse_shift_factor": 0, "depth_decoder": OWN}


@pytest.mark.parametrize("shift", [0, 2])
@pytest.mark.parametrize("paired", [False, True])
def test_losses_and_gradients_are_those_of_a_plain_model(shift, paired):
    model = random_model(**DEPTH | {"semantic_shift_factor": shift})
    weights, sides = dict(model.named_parameters()), random_sides(model.config)
    ours = model(flat_batch(model.config, sides, paired))
    theirs = torch.stack([torch.stack([sum(x) for x in plain.audio_losses(weights, model.config, *s)]) for s in sides])
    torch.testing.assert_close(ours.float(), theirs, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(losses.sum(), list(weights.values())) for losses in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shift", [0, 2])
def test_the_sampler_draws_from_what_online_tuning_scores(shift):
    model = random_model(**DEPTH | {"semantic_shift_factor": shift})
    config, sampling = model.config, Sampling(0, max_new_tokens=6)
    requests = [Request(prompt, [], [0]) for prompt in ([1, 2, 3], [4], [5, 6])]
    clips = generate(model, requests, sampling, batch_size=2)
    rows = [drawn_row(config, *drawn, limit=6) for drawn in zip(requests, clips, strict=True)]
    policy = Policy(config, bare_layout(config), Sampling(1e-4), 1, False)
    policy.load_state_dict(model.state_dict())
    assert policy(pack(rows, config)).min() > -1e-3  # each was the likeliest
    guided = generate(model, requests, Sampling(0, guidance_scale=1 + 1e-6, max_new_tokens=6))
    assert all(map(np.array_equal, guided, clips))


def test_fsdp_lora_dpo_and_grpo_need_nothing_more(pretrain, dpo, audio, tmp_path):
    pretrain |= {"depth_n_layer": 1, "depth_share": 0.5, "batch_size": 14, "max_iters": 4}  # a rank is idle in step 2
    run("train_pretrain.py", **pretrain)
    launch("train_pretrain.py", **pretrain | {"batch_size": 7, "out_dir": tmp_path / "two"}, ranks=2, fsdp=True)
    assert_same_run(tmp_path / "two", pretrain["out_dir"])
    start = {"preload_checkpoint": pretrain["out_dir"], "lora_r": 2}
    run("train_dpo.py", **dpo | start | {"data_dir": audio / "pairs"}, dpo_beta=0.5)
    assert metrics(dpo["out_dir"])[0]["train/loss"] == pytest.approx(1, abs=1e-4)
    (tmp_path / "low.py").write_text("def score(sample):\n    return -sum(f[2] for f in sample['codes'])\n")
    online = {"prompts": audio / "clips", "reward": "low.py:score", "max_new_tokens": 4, "kl_beta": 0.01}
    run("train_grpo.py", **start, **online, max_iters=10, learning_rate=0.03, out_dir="grpo")
    rewards = [row["val/reward"] for row in metrics(tmp_path / "grpo") if "val/reward" in row]
    assert rewards[-1] > rewards[0]
    run("export.py", checkpoint="grpo", out_dir="one.pt")
    assert "1 samples" in run("sample.py", checkpoint="one.pt", prompt="a", max_new_tokens=2)


def test_a_share_of_the_frames_saves_targets_and_keeps_the_loss_and_the_validation(pretrain, tmp_path):
    pretrain |= {"depth_n_layer": 1, "learning_rate": 0.0}
    for share in (1.0, 0.25):
        run("train_pretrain.py", **pretrain | {"out_dir": tmp_path / str(share)}, depth_share=share)
    whole, part = (metrics(tmp_path / name) for name in ("1.0", "0.25"))
    assert part[-1]["val/loss"] == whole[-1]["val/loss"]
    assert part[1]["train/loss_semantic_0"] == whole[1]["train/loss_semantic_0"]
    n_whole, n_part = (summary(tmp_path / name)["n_tokens"] for name in ("1.0", "0.25"))
    assert n_part / n_whole == pytest.approx((1 + 2 * 0.25) / 3, abs=0.06)


def test_a_text_model_starts_one(audio, text):
    output = run("train_pretrain.py", data_dir=audio / "clips", preload_checkpoint=text / "run", depth_n_layer=1)
    assert "newly initialised: depth.in_proj" in output


def test_settings_that_would_do_nothing_or_clash_are_refused(pretrain, audio, text):
    for settings, message in [
        ({"depth_share": 0.5}, "depth_share would have no effect"),
        ({"depth_n_head": 2}, "depth_n_head would have no effect"),
        ({"depth_n_layer": 1, "coarse_shift_factor": 1}, "leave out coarse_shift_factor"),
        ({"depth_n_layer": 1, "data_dir": text / "corpus"}, "coarse streams"),
        ({"depth_n_layer": 1, "preload_checkpoint": audio / "run"}, "no such depth decoder"),
    ]:
        assert message in refused("train_pretrain.py", **pretrain | settings)
