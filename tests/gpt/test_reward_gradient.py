"""objective=diffro, with the real whisper-tiny."""

import subprocess
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same_run, launch, metrics, refused, run, write_jsonl
from utils.audio.mel_codec import MelCodec
from utils.audio.recordings import Clip, read_recording, resample
from utils.gpt.rollouts import heard_likelihoods
from utils.rewards.recogniser import Recogniser

pytestmark = pytest.mark.download
WHISPER = "openai/whisper-tiny"
CPU = torch.device("cpu")


@pytest.mark.parametrize("rate", [8000, 16_000, 24_000])
def test_whisper_hears_a_codecs_spectra_much_as_it_hears_their_sound(rate):
    import transformers

    subprocess.run(["espeak-ng", "-w", "said.wav", "The dog is in the garden"], check=True)
    wave = read_recording(Clip(Path("said.wav")), rate)
    codec = MelCodec.fit([wave], rate, n_streams=2, size=32, seed=0)
    codes = codec.encode(wave)
    frames = codec.code_vectors()[range(2), torch.from_numpy(codes)].sum(dim=1).requires_grad_()
    texts = ["THE DOG IS IN THE GARDEN.", "My cat has gone"]
    ours = Recogniser(WHISPER, CPU, 30).spectra_likelihoods([codec.spectra(frames)] * 2, texts)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    heard = processor(resample(codec.decode(codes), rate, 16_000), sampling_rate=16_000, return_tensors="pt")
    for text, score in zip([" The dog is in the garden", " My cat has gone"], ours, strict=True):
        opening = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        ids = processor.tokenizer.encode(opening + text, add_special_tokens=False, return_tensors="pt")
        logits = whisper(**heard, decoder_input_ids=ids[:, :-1]).logits
        expected = -F.cross_entropy(logits[0, 3:], ids[0, 4:], reduction="sum").item()
        assert score.item() == pytest.approx(expected, abs=3, rel=0.2)
    assert ours[0] > ours[1] + 10
    assert torch.autograd.grad(ours[0], frames)[0].norm().isfinite()


@pytest.fixture
def tuning(voice, tmp_path):
    rows = [{"prompt": prompt, "transcript": "hello"} for prompt in ("abc", "cab", "dad", "bcda", "ad")]
    settings = {"preload_checkpoint": voice / "run", "prompts": write_jsonl(tmp_path / "prompts.jsonl", rows)}
    settings |= {"objective": "diffro", "reward": "asr", "whisper_seconds": 1.0, "num_samples": 1, "batch_size": 4}
    return settings | {"val_prompts": settings["prompts"], "kl_beta": 0.1, "log_interval": 1}


def test_each_codes_gradient_is_its_gain_to_first_order_over_the_expected_code():
    subprocess.run(["espeak-ng", "-w", "said.wav", "The dog is in the garden"], check=True)
    wave = read_recording(Clip(Path("said.wav")), 16_000)
    codec, whisper = MelCodec.fit([wave], 16_000, n_streams=2, size=8, seed=0), Recogniser(WHISPER, CPU, 2)
    codes, tables, texts = torch.from_numpy(codec.encode(wave)).long(), codec.code_vectors(), ["The dog", "is in it"]
    owners = (torch.arange(len(codes)) >= 15).long()
    logits = torch.randn(2, len(codes), 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    maker = Namespace(
        inputs=Namespace(layout=Namespace(player=codec)),
        rewards=Namespace(setup=Namespace(loaded={"asr": whisper}, language=None)),
    )
    targets = {name: (None, codes[:, k], owners) for k, name in enumerate("ab")}
    rows = Namespace(targets=targets, n_rows=2, samples=[{"prompt": text} for text in texts])
    rewards = heard_likelihoods(maker, logits.log_softmax(dim=2).unbind(), rows)
    (gradient,) = torch.autograd.grad(rewards.sum(), logits)

    for row, text in enumerate(texts):
        frames = tables[range(2), codes[owners == row]].sum(dim=1).requires_grad_()
        (reward,) = whisper.spectra_likelihoods([codec.spectra(frames)], [text]) / len(text.split())
        gains = torch.autograd.grad(reward, frames)[0] @ tables.mT  # (streams, frames, codes)
        shares = logits[:, owners == row].softmax(dim=2)
        expected = shares * (gains - (shares * gains).sum(dim=2, keepdim=True))
        assert rewards[row].item() == pytest.approx(reward.item(), abs=1e-3)
        torch.testing.assert_close(
            gradient[:, owners == row], expected, atol=1e-3 * expected.abs().max().item(), rtol=0
        )


def test_the_kl_term_starts_at_zero_and_holds_the_model_back(tuning, tmp_path):
    tuning |= {"max_iters": 6, "learning_rate": 3e-3}
    run("train_grpo.py", **tuning, out_dir="free")
    run("train_grpo.py", **tuning | {"kl_beta": 100.0}, out_dir="held")
    free, held = ([row["train/kl"] for row in metrics(tmp_path / name)[:-1]] for name in ("free", "held"))
    assert free[0] == pytest.approx(0, abs=1e-5) and free[-1] > 2 * held[-1]


def test_one_and_two_ranks_agree_also_when_one_has_no_prompt(tuning, tmp_path):
    run("train_grpo.py", **tuning, max_iters=2, out_dir=tmp_path / "one")
    launch("train_grpo.py", **tuning | {"batch_size": 2}, ranks=2, fsdp=True, max_iters=2, out_dir=tmp_path / "two")
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-3)


def test_what_has_no_gradient_is_refused(tuning, text):
    for reward in ("asr,speaker", "asr*2", "asr:facebook/wav2vec2-base-960h", "wer"):
        assert "one Whisper" in refused("train_grpo.py", **tuning | {"reward": reward})
    assert "cut_penalty" in refused("train_grpo.py", **tuning, cut_penalty=1.0)
    assert "audio model" in refused("train_grpo.py", **tuning | {"preload_checkpoint": text / "run"})
