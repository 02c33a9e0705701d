"""train_grpo.py: its objectives against TRL and a plain model, and what it gets from the machinery."""

import json
import math
import random
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from model import GPTConfig
from tests import plain
from tests.gpt.test_model import AUDIO, BASE, random_model
from tests.helpers import (
    ROOT,
    assert_same_run,
    finish,
    launch,
    metrics,
    model_bytes,
    n_logged,
    read_jsonl,
    refused,
    run,
    spawn,
    summary,
    wait_until,
    weights,
    write_jsonl,
)
from tests.peers import save_tiny
from tests.rows import bare_layout, drawn_row, generate
from utils.data.contexts import Given
from utils.gpt.rollouts import Policy, PromptSet, RolloutMaker
from utils.layouts.layout import Request
from utils.nn.generation import Sampling
from utils.train.optimizer import Optimizer

JUDGES = """
import json, os

def letters(sample):
    if "SEEN" in os.environ:
        print(json.dumps(sample), file=open(os.environ["SEEN"], "a"))
    return sum(97 <= i < 123 for i in sample["ids"]) / len(sample["ids"]) + sum(sample["ids"]) * 1e-5

def no_letters(sample):
    return -letters(sample)

def same(sample):
    return 0.1

def low(sample):
    assert len(sample["audio"]) > 0
    return sum(frame[0] < 4 for frame in sample["codes"]) / len(sample["codes"])

def meddling(sample):
    sample["prompt_ids"] += sample["ids"]
    return letters(sample)

def broken(sample):
    return 1 / (sample["id"] != "00002_001")
"""
PROMPTS = [f"the big red cat sat on a {word}" for word in ("mat", "dog", "7", "big cat", "red mat", "cat", "a")]
QUICK = {"learning_rate": 0.03, "lr_schedule": "constant", "batch_size": 28}


@pytest.fixture
def online(text, tmp_path):
    Path("judges.py").write_text(JUDGES)
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return {
        "preload_checkpoint": text / "run",
        "prompts": "prompts.txt",
        "out_dir": tmp_path / "online",
        "reward": "judges.py:letters",
        "num_samples": 4,
        "batch_size": 16,
        "max_new_tokens": 8,
        "max_iters": 4,
        "learning_rate": 1e-3,
        "log_interval": 1,
    }


def script(**settings):
    with mock.patch.object(sys, "argv", ["train_grpo.py", *(f"--{name}={value}" for name, value in settings.items())]):
        return SimpleNamespace(**runpy.run_path(str(ROOT / "train_grpo.py")))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"scale_advantages": False, "temperature": 0.7}, {"scale_rewards": "none", "temperature": 0.7}),
        (
            {"kl_beta": 0.3, "num_iterations": 3, "clip_epsilon": 0.05},
            {"beta": 0.3, "num_iterations": 3, "epsilon": 0.05},
        ),
    ],
)
def test_losses_and_gradients_are_trls_on_the_same_completions(online, text, tmp_path, monkeypatch, ours, theirs):
    import datasets
    import transformers
    import trl

    peer = save_tiny(tmp_path / "m", text / "corpus")
    monkeypatch.setenv("SEEN", "seen.jsonl")
    gradients, step = [], Optimizer.step

    def recording(self, scale, *rest):
        gradients.append({name: weight.grad * scale for name, weight in self._parameters.items()})
        step(self, scale, *rest)

    monkeypatch.setattr(Optimizer, "step", recording)
    online |= {"preload_checkpoint": tmp_path / "m", "max_iters": 1, "val_fraction": 0, "lr_schedule": "constant"}
    run("train_grpo.py", **online | {"batch_size": 8}, gradient_accumulation_steps=2, grad_clip=0, **ours)
    seen = read_jsonl("seen.jsonl")
    monkeypatch.delenv("SEEN")
    letters = runpy.run_path("judges.py")["letters"]

    class Recording(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    def replay(prompts, trainer):
        listed = {"prompt_ids": [one["prompt_ids"] for one in seen], "completion_ids": [one["ids"] for one in seen]}
        return listed | {"logprobs": None}

    expected = []
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "logging_steps": 1}
    options |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "max_grad_norm": 0}
    options |= {"per_device_train_batch_size": 16, "num_generations": 4, "max_steps": len(gradients)}
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainer = trl.GRPOTrainer(
        str(tmp_path / "m") if "beta" in theirs else peer,
        lambda **_: [letters(one) for one in seen],
        trl.GRPOConfig("trl", save_strategy="no", **options, **theirs),
        datasets.Dataset.from_dict({"prompt": PROMPTS[:4]}),
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "m"),
        rollout_func=replay,
        callbacks=[Recording()],
    )
    trainer.train()
    assert len(expected) == len(gradients) == ours.get("num_iterations", 1)
    for found, wanted in zip(gradients, expected, strict=True):
        for name in ("layers.0.mlp.up_proj.weight", "layers.1.self_attn.q_proj.weight", "norm.weight"):
            assert (found[name] - wanted[f"model.{name}"]).norm() < 2e-3 * found[name].norm(), name
    row, their_row = metrics(online["out_dir"])[0], trainer.state.log_history[len(gradients) - 1]
    assert row["train/loss"] == pytest.approx(their_row["loss"], abs=1e-4)
    assert row.get("train/ratio_clipped_share", 1) > 0


@pytest.mark.parametrize("objective", ["grpo", "ipo", "sigmoid", "sft"])
@pytest.mark.parametrize("prompt", [[1, 5], [1, 5, 9, 2, 7, 3, 3] * 2], ids=["apart", "shared"])
def test_audio_losses_and_gradients_are_the_plain_models(objective, prompt):
    """Of sampled clips, some cut off, after a context, with two temperatures."""
    config = GPTConfig(**BASE | AUDIO | {"coarse_n_codebooks": 2, "t_text": 16, "t_audio": 32})
    sampling = Sampling(0.8, max_new_tokens=6, coarse_temperature=0.5)
    layout = bare_layout(config)
    policy = Policy(config, layout, sampling, 1, False)
    policy.load_state_dict(random_model(**AUDIO | {"coarse_n_codebooks": 2}).state_dict())
    policy.heads["semantic_0"].weight.data[30] *= 4  # so that some clips end by themselves
    context = np.array([[3, 1, 4], [1, 5, 9], [2, 6, 5]])
    asked = [Request(prompt, [], []), Request(prompt, [], [], Given(context, context, context[:0], False))]
    asked[0] = asked[0]._replace(prompt=prompt + prompt[:2])
    requests = [one._replace(seed=[i, k]) for i, one in enumerate(asked) for k in range(6)]
    clips = generate(policy, requests, sampling)
    is_cut = [len(clip) == 6 for clip in clips]
    assert 0 < sum(is_cut) < 12
    rewards = [[0.3, 0.9, 0.1, 0.5, 0.2, 0.6], [2.0, 1.0, 4.0, 3.0, 0.0, 2.5]]
    samples = [layout.sample(*drawn, 6) for drawn in zip(requests, clips, strict=True)]
    groups = [[samples[6 * i + k] | {"reward": value} for k, value in enumerate(own)] for i, own in enumerate(rewards)]
    shares = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64)
    on_cpu = SimpleNamespace(ranks=SimpleNamespace(device=torch.device("cpu")))
    inputs, judges = SimpleNamespace(stream_weights=shares), SimpleNamespace(weights={})
    maker = RolloutMaker(on_cpu, inputs, judges, None, True, seed=0, cut_penalty=0, repeat_penalty=0)
    rollouts = maker._rollouts(PromptSet("train", [], asked, layout, 6, 6), [0, 1], groups, [])
    n_apart = sum(len(drawn_row(config, *drawn, 6).tokens) for drawn in zip(requests, clips, strict=True))
    n_packed = rollouts.n_positions
    assert n_packed == n_apart if len(prompt) == 2 else n_packed <= n_apart - 10 * len(prompt)

    logp = policy(rollouts)
    total, weight = script(
        objective=objective, **({"dpo_beta": 5, "logp_reduction": "mean"} if objective == "sigmoid" else {})
    )._objective(logp, logp.detach(), 0.9 * logp.detach(), rollouts)[0]
    (total / weight).backward()

    w = {name: weight.detach().clone().requires_grad_() for name, weight in policy.named_parameters()}
    drawn = [plain.drawn_logps(w, config, *row, [0.8, 0.5, 0.5]) for row in zip(requests, clips, is_cut, strict=True)]
    counts = [sum(share * len(one) for share, one in zip(shares, row, strict=True)) for row in drawn]
    best, worst = [1, 8], [2, 10]
    if objective == "grpo":
        advantages = [(value - np.mean(group)) / (np.std(group, ddof=1) + 1e-4) for group in rewards for value in group]
        terms = [
            -advantage * share * (one - one.detach()).exp().sum()
            for advantage, row in zip(advantages, drawn, strict=True)
            for share, one in zip(shares, row, strict=True)
        ]
        expected = sum(terms) / sum(counts)
    elif objective == "sft":
        expected = -sum(shares[s] * drawn[i][s].sum() for i in best for s in range(3)) / sum(counts[i] for i in best)
    else:
        means = [sum(share * one.mean() for share, one in zip(shares, row, strict=True)) for row in drawn]
        ratios = [mean - 0.9 * mean.detach() for mean in means]
        h = torch.stack([ratios[i] - ratios[j] for i, j in zip(best, worst, strict=True)])
        expected = ((h - 0.1) ** 2 if objective == "ipo" else torch.log1p((-5 * h).exp())).mean()
    expected.backward()
    assert (total / weight).item() == pytest.approx(expected.item(), abs=1e-5)
    for name, weight in policy.named_parameters():
        torch.testing.assert_close(weight.grad, w[name].grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"kl_beta": 0.1, "num_iterations": 2},
        {"fsdp": True, "lora_r": 2, "objective": "ipo", "eval_reward": "judges.py:no_letters"},
    ],
    ids=["ddp", "fsdp with lora"],
)
def test_one_and_two_ranks_agree_also_where_one_has_no_group(online, tmp_path, options):
    online |= options | {"val_fraction": 0.25, "eval_interval": 2}
    assert "prompts: 5 train, 2 val" in run("train_grpo.py", **online | {"out_dir": tmp_path / "one"})
    launch("train_grpo.py", ranks=2, **online | {"batch_size": 4}, gradient_accumulation_steps=2)
    assert_same_run(online["out_dir"], tmp_path / "one", tolerance=1e-4)


def test_a_killed_run_ends_in_the_same_bytes(online, tmp_path):
    online |= {"max_iters": 24, "save_interval": 3, "num_iterations": 2, "kl_beta": 0.1, "eval_interval": 5}
    run("train_grpo.py", **online | {"out_dir": tmp_path / "unbroken"})
    for n_rows in (4, 13):
        process = spawn("train_grpo.py", **online)
        wait_until(lambda n_rows=n_rows: n_logged(online["out_dir"]) >= n_rows)
        time.sleep(random.Random(n_rows).random() / 50)
        process.kill()
        finish(process, -9)
    assert "resuming from step" in run("train_grpo.py", **online)
    assert model_bytes(online["out_dir"]) == model_bytes(tmp_path / "unbroken")
    assert metrics(online["out_dir"]) == metrics(tmp_path / "unbroken")
    Path("judges.py").write_text(JUDGES + "\n# edited")
    assert "the reward's file" in refused("train_grpo.py", **online | {"max_iters": 25})


@pytest.mark.parametrize("objective", ["grpo", "ipo", "sigmoid", "sft"])
def test_each_objective_raises_the_reward_and_equal_rewards_change_nothing(online, text, objective):
    online |= {"objective": objective} | ({"dpo_beta": 0.1} if objective in ("ipo", "sigmoid") else {})
    run("train_grpo.py", **online | QUICK | {"max_iters": 30}, val_prompts="prompts.txt")
    rows = metrics(online["out_dir"])
    assert rows[-1]["val/reward"] > rows[0]["val/reward"] + 0.2
    run("train_grpo.py", **online | {"reward": "judges.py:same", "out_dir": "same", "num_samples": 3, "batch_size": 6})
    assert {row["train/no_signal_share"] for row in metrics(Path("same"))[:-1]} == {1}
    assert all(math.isfinite(value) for row in metrics(Path("same")) for value in row.values())
    torch.testing.assert_close(weights(Path("same")), weights(text / "run"), atol=0, rtol=0)


def test_it_keeps_the_best_model_and_warns_when_the_other_judge_or_the_variety_falls(online):
    online |= QUICK | {"max_iters": 60, "eval_interval": 20, "eval_reward": "judges.py:no_letters"}
    output = run("train_grpo.py", **online | {"max_new_tokens": 1}, val_prompts="prompts.txt", report=True)
    assert output.index("while val/eval_reward fell") < output.index("iter 59/60")
    assert "while val/distinct fell" in output
    rewards = {row["iter"]: row["val/reward"] for row in metrics(online["out_dir"]) if "val/reward" in row}
    assert summary(online["out_dir"])["best_iter"] == max(rewards, key=rewards.get)
    page = (online["out_dir"] / "report.html").read_text()
    assert "fooling its reward" in page and "judges.py:no_letters" in page and "Before tuning" in page
    judged = {"prompts": "prompts.txt", "num_samples": 4, "max_new_tokens": 1, "reward": online["reward"]}
    best = json.loads(run("evaluate.py", checkpoint=online["out_dir"] / "best", **judged))["side_by_side"]
    assert best["mean_reward"] == pytest.approx(max(rewards.values()))


def test_audio_is_tuned_on_a_data_folders_prompts_and_the_penalties_count(online, audio):
    online |= {
        "preload_checkpoint": audio / "run",
        "prompts": audio / "clips",
        "reward": "judges.py:low*2,judges.py:same",
    }
    run("train_grpo.py", **online | {"max_iters": 15, "learning_rate": 0.01}, report=True)
    first, *_, last = metrics(online["out_dir"])
    assert last["val/reward"] > first["val/reward"] + 0.4
    assert first["train/reward"] == pytest.approx(2 * first["train/reward/judges.py:low"] + 0.1)
    assert "<audio" in (online["out_dir"] / "report.html").read_text()
    online |= {"reward": "judges.py:same", "max_iters": 12, "learning_rate": 0.01, "out_dir": "short"}
    run("train_grpo.py", **online, cut_penalty=1)
    first, *_, last = metrics(Path("short"))
    assert last["val/unfinished_share"] < first["val/unfinished_share"] / 2


def test_a_data_folder_whose_prompts_would_mean_something_else_is_refused(online, text, audio):
    assert "holds no prompts" in refused("train_grpo.py", **online | {"prompts": text / "corpus"})
    run("prepare_memmap.py", input=text / "pairs.jsonl", out_dir="bpe", tokenizer="bpe")
    assert "another tokenizer" in refused("train_grpo.py", **online, val_prompts="bpe")
    online |= {"preload_checkpoint": audio / "run", "reward": "judges.py:low"}
    for field, named in (("transcript", "have a 'transcript'"), ("reference_audio", "have audio contexts")):
        rows = [{"file_name": str(audio / "0.wav"), "text": "cat", field: str(audio / "1.wav")}]
        run("prepare_memmap.py", input=write_jsonl(Path("a.jsonl"), rows), out_dir=field, like=audio / "run")
        assert named in refused("train_grpo.py", **online | {"prompts": field})


def test_a_reward_cannot_change_the_prompts(online):
    run("train_grpo.py", **online)
    run("train_grpo.py", **online | {"reward": "judges.py:meddling", "out_dir": "meddled"})
    assert model_bytes(Path("meddled")) == model_bytes(online["out_dir"])


def test_equal_samples_are_penalised_alike_and_no_signal_is_warned_of(online, text):
    output = run("train_grpo.py", **online, objective="sft", top_k=1, repeat_penalty=0.5)
    assert output.count("That teaches nothing") == 1
    assert metrics(online["out_dir"])[0]["train/distinct"] == 1 / 4
    torch.testing.assert_close(weights(online["out_dir"]), weights(text / "run"), atol=0, rtol=0)


def test_a_run_goes_on_only_with_the_validation_that_chose_its_best_model(online):
    run("train_grpo.py", **online, val_prompts="prompts.txt")
    online |= {"max_iters": 6}
    Path("other.txt").write_text("a dog")
    assert "the held-out prompts" in refused("train_grpo.py", **online, val_prompts="other.txt")
    assert "eval_reward" in refused("train_grpo.py", **online, val_prompts="prompts.txt", eval_reward="judges.py:same")


def test_the_report_samples_at_the_runs_own_block_size(online):
    Path("prompts.txt").write_text("\n".join(4 * prompt for prompt in PROMPTS))
    assert "report:" in run("train_grpo.py", **online | {"max_iters": 1}, block_size=160, report=True)


def test_a_split_column_holds_prompts_out(online, monkeypatch):
    rows = [{"prompt": prompt, "split": "Dev" if i == 2 else "train"} for i, prompt in enumerate(PROMPTS)]
    online |= {"prompts": write_jsonl(Path("p.jsonl"), rows), "max_iters": 2}
    monkeypatch.setenv("SEEN", "seen.jsonl")
    assert "prompts: 6 train, 1 val" in run("train_grpo.py", **online)
    assert [one["prompt"] == PROMPTS[2] for one in read_jsonl("seen.jsonl")] == [True] * 4 + [False] * 24 + [True] * 4
    assert "val_fraction would have no effect" in refused("train_grpo.py", **online, val_fraction=0.5)


def test_a_dry_run_loads_no_judge_and_a_faulty_reward_names_its_sample(online):
    assert "16 rows in 4 segments" in run("train_grpo.py", **online | {"reward": "wer:no/such"}, dry_run=True)
    message = refused("train_grpo.py", **online | {"reward": "judges.py:broken"}, val_fraction=0)
    assert "judges.py, line" in message and "00002_001" in message


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"reward": None}, "Name a reward"),
        ({"batch_size": 6}, "multiple"),
        ({"num_samples": 1}, "2 or more"),
        ({"temperature": 0}, "above 0"),
        ({"objective": "sft", "kl_beta": 0.1}, "kl_beta would have no effect"),
        ({"dpo_beta": 1}, "dpo_beta would have no effect"),
        ({"clip_epsilon": 0.1}, "num_iterations=1"),
        ({"coarse_temperature": 0.5}, "no coarse streams"),
        ({"prompts": "none.txt"}, "no prompts at none.txt"),
        ({"preload_checkpoint": None}, "needs a model"),
        ({"val_fraction": 0, "eval_reward": "judges.py:same"}, "no prompts are held out"),
        ({"language": "de"}, "no reward that is named reads it"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_anything_is_written(online, settings, named):
    assert named in refused("train_grpo.py", **online | settings)
    assert not online["out_dir"].exists()


def test_a_run_goes_on_after_the_folder_of_its_prompts_and_their_voice_has_moved(audio, tmp_path):
    (folder := tmp_path / "here").mkdir()
    (folder / "voice.wav").write_bytes((audio / "0.wav").read_bytes())
    (folder / "prompts.csv").write_text("prompt,speaker_audio\ncat,voice.wav\ndog,voice.wav\n")
    (tmp_path / "taste.py").write_text("def long(sample): return len(sample['codes'])")
    settings = {"preload_checkpoint": audio / "run", "reward": "taste.py:long", "batch_size": 8, "val_fraction": 0}
    run("train_grpo.py", **settings, prompts="here/prompts.csv", max_iters=1)
    folder.rename("there")
    assert "resuming from step 1" in run("train_grpo.py", **settings, prompts="there/prompts.csv", max_iters=2)
