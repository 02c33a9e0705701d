"""Sample text or audio from a model, into a folder that rank.py can turn into pairs.

$ python sample.py --checkpoint=out/pretrain --prompt="C E G A" --num_samples=4
$ python sample.py --checkpoint=out/vlm_stage2 --image=photo.jpg --prompt="What is shown?" --temperature=0
$ torchrun --nproc_per_node=2 sample.py --checkpoint=out/speech --prompts=prompts.txt --num_samples=50
"""

import json
from pathlib import Path
from typing import Any

from configurator import Count, NonNegative, Portion, Positive, Template, Verbatim, Whole, configure

import funcy

from utils.data.contexts import Context
from utils.errors import UserError, exit_on_user_error
from utils.files import (
    VERSIONED,
    append_lines,
    fingerprint,
    is_ours,
    read_json,
    refuse_to_replace,
    sole_writer,
    write_json,
)
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.prompter import in_rounds
from utils.gpt.sampling_settings import *
from utils.identity import differences
from utils.nn.families import require_family
from utils.nn.model_files import find_model
from utils.nn.sampling import Sampling
from utils.prepare.prompts import SPEAKER_SETTINGS, Prompt, read_prompts, with_fields
from utils.progress_bar import progress_bar
from utils.rewards.samples import FORMAT, Sample, discard_samples, finished_ids
from utils.train.hardware import tune
from utils.train.parallel import compiles, pick_dtype
from utils.train.ranks import Ranks, join_ranks
from utils.vision.answering import Answerer, with_media

# model and output
checkpoint: str = "out/pretrain"  # a run, model folder, .pt file or hub id
out_dir: Template = "out/samples"  # gets samples.jsonl, and for audio, a file for each sample
overwrite: bool = False  # discard the samples in out_dir
# sampling
prompt: Verbatim | None = None  # one prompt
prompts: str | None = None  # or a file of them: one a line, or rows with a prompt field; or a data folder
chat: bool | None = None  # put each plain prompt into the chat template; None: if the model has one
num_samples: Count = 1  # for each prompt
max_new_tokens: Count | None = None  # or frames; None: until the model ends, or its block is full
temperature: NonNegative | None = None  # 0 is greedy; None: the model's published one, or 1
coarse_temperature: NonNegative | None = None  # of the coarse streams; None: temperature, or 0 without hears_itself
top_k: Whole | None = None  # draw from only so many of the likeliest ids; 0: all; None: as published, or all
top_p: Portion | None = None  # and of those, from the fewest that hold this much probability; None: as published, or 1
repetition_penalty: Positive | None = None  # above 1, ids that came before are less likely; None: as published, or 1
guidance_scale: NonNegative = 1.0  # above 1, steer away from the empty prompt; train with text_dropout for this
seed: Whole = 1337  # of the draws
# for a vision-language model; or a field of that name in the file of prompts
image: str | None = None  # what every prompt asks about
video: str | None = None  # likewise

config = configure(globals())
_N_SHOWN = 8


@exit_on_user_error()
def main() -> None:
    folder = Path(out_dir)
    listed = with_fields(read_prompts(prompt, prompts, chat, Context.of(config, Path())), config)
    with join_ranks(device, master_addr, master_port, join_timeout_seconds) as ranks:
        model, listed, requests = _open_model(listed, ranks)
        sampling = Sampling.of(config, model.published_sampling)
        identity = vars(sampling) | {
            "seed": seed,
            "prompt_inputs": model.fingerprint(requests),
            "prompt_fields": fingerprint(json.dumps([[one.text, one.fields] for one in listed], default=str)),
            "weights": ranks.on_main(model.hash_weights),
        }
        identity |= {"decoder": decoder} if decoder else {}
        source = model.source | {"n_samples": len(listed) * num_samples}

        def make(batch: list[tuple[int, int]]) -> list[Sample]:
            return model.write_audio(model.sample(listed, requests, batch, sampling, seed, batch_size), folder)

        with sole_writer(folder, active=ranks.is_main):
            done = ranks.on_main(lambda: _open_folder(folder, source, identity))
            if done:
                ranks.say(f"{len(done):,} samples are there already")
            jobs = [(i, k) for i in range(len(listed)) for k in range(num_samples) if f"{i:05d}_{k:03d}" not in done]
            rounds, n_unsaid = in_rounds(jobs, batch_size, ranks.size), 0
            for batches in progress_bar(rounds, "sampling", "rounds", disable=not ranks.is_main):
                samples = funcy.lcat(ranks.map(make, batches))
                ranks.on_main(funcy.partial(append_lines, folder / "samples.jsonl", samples))
                n_unsaid += sum(one["is_cut"] for one in samples if one.keys() & {"token_frames", "sentence_frames"})
                if batches is rounds[0]:
                    ranks.say("\n".join(map(_shown, samples[:_N_SHOWN])))
        if n_unsaid:
            ranks.say(f"warning: {n_unsaid:,} clips reached the limit on length before their last word: see is_cut")
        ranks.say(f"{len(done) + len(jobs):,} samples are in {folder / 'samples.jsonl'}")


def _open_model(listed: list[Prompt], ranks: Ranks) -> tuple[LoadedModel | Answerer, list[Prompt], Any]:
    """Also the prompts as that kind of model takes them, and their encoded requests."""
    path = ranks.on_each_node(lambda: find_model(checkpoint, "checkpoint"))
    precision = pick_dtype(dtype, ranks.device)
    tune(ranks.device, precision)
    if require_family(path, "gpt", "foveated", "image-text") == "gpt":
        config.refuse(["image", "video"], f"{path} is no vision-language model")
        gpt = LoadedModel(
            path,
            ranks.device,
            precision,
            compile=compiles(compile, ranks),
            speech_format=speech_format,
            decoder=decoder,
        )
        if not gpt.processor.speech_format:
            config.refuse(SPEAKER_SETTINGS, f"{path} is no CSM, and has no speech_format")
        Sampling.of(config, gpt.published_sampling).check(gpt.config)  # before `overwrite` discards anything
        if not gpt.config.audio_streams:
            config.refuse(["cut_prompts"], f"{path} is no audio model")
        return gpt, listed, gpt.requests(listed, ranks.say, cut_prompts, by_sentence)
    config.refuse(
        ["coarse_temperature", "cut_prompts", "by_sentence", "compile", "speech_format", "decoder", *SPEAKER_SETTINGS],
        f"{path} is a vision-language model",
    )
    if guidance_scale != 1:
        config.refuse(["guidance_scale"], f"{path} is a vision-language model")
    listed = with_media(listed, image, video, Path(prompts or "").parent)
    answerer = Answerer(path, ranks.device, precision)
    return answerer, listed, answerer.requests(listed, ranks.say)


def _shown(sample: Sample) -> str:
    return f"{sample['id']}: {json.dumps(sample.get('file_name') or sample['text'], ensure_ascii=False)}"


def _open_folder(folder: Path, source: dict[str, Any], identity: dict[str, Any]) -> set[str]:
    """Return the ids of the samples that an earlier attempt finished."""
    path, saved = folder / "config.json", {}
    if is_ours(path, VERSIONED + b'.*"sampling":'):
        saved = read_json(path, FORMAT)["sampling"]
    else:
        refuse_to_replace([path, folder / "samples.jsonl"])
    if overwrite:
        discard_samples(folder)
    elif finished_ids(folder) and (changes := differences(saved, identity)):
        raise UserError(
            f"{folder} holds samples made with other settings: {changes}. Use a new out_dir, or add "
            "--overwrite=True to discard them."
        )
    write_json(path, {"format": FORMAT, **config, **source, "sampling": identity})
    return finished_ids(folder)


if __name__ == "__main__":
    main()
