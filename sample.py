"""Sample text or audio from a model, into a folder that rank.py can turn into pairs.

$ python sample.py --checkpoint=out/pretrain --prompt="C E G A" --num_samples=4
$ python sample.py --checkpoint=out/voice/tuned --prompt="Hello there." --output=hello.wav --speed=1.1
$ python sample.py --checkpoint=out/vlm_stage2 --image=photo.jpg --prompt="What is shown?" --temperature=0
$ torchrun --nproc_per_node=2 sample.py --checkpoint=out/speech --prompts=prompts.txt --num_samples=50
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Positive, Template, configure

import numpy as np

from utils.data.samples import FORMAT, Sample, discard_samples, finished_ids, in_batches, sample_id
from utils.errors import UserError, exit_on_user_error
from utils.files import fingerprint, is_ours, read_json, refuse_to_replace, sole_writer, write_json
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.sampling_settings import *
from utils.layouts.layout import SPEAKER_SETTINGS, Request, fingerprint_of
from utils.model_files import find_model, require_family
from utils.nn.generation import Sampling
from utils.prepare.prompts import read_prompts, with_settings
from utils.resuming import differences, work_off
from utils.train.compiling import compiles
from utils.train.hardware import pick_dtype, tune
from utils.train.ranks import join_ranks
from utils.vision.answering import Answerer, with_media

# model and output
checkpoint: str = "out/pretrain"  # a run, model folder, .pt file or hub id
out_dir: Template = "out/samples"  # gets samples.jsonl, and for audio, a file for each sample
overwrite: bool = False  # discard the samples in out_dir
output: str | None = None  # a WAV file for the one sample, in place of out_dir
speed: Positive = 1.0  # of that file, from 0.25 to 4; the pitch stays
# for a vision-language model; or a field of that name in the file of prompts
image: str | None = None  # what every prompt asks about
video: str | None = None  # likewise

config = configure(globals())
_N_SHOWN = 8
_ONLY_FOR_A_GPT = ["coarse_temperature", "cut_prompts", "by_sentence", "compile", "speech_format", "decoder"]
_ONLY_FOR_A_GPT += [*SPEAKER_SETTINGS, "tags", "lyrics", "output"]


@exit_on_user_error()
def main() -> None:
    folder = Path(out_dir)
    listed = with_settings(read_prompts(prompt, prompts), config)
    _check_output(len(listed))
    with config.call(join_ranks) as ranks:
        path = ranks.on_each_node(lambda: find_model(checkpoint, "checkpoint"))
        precision = pick_dtype(dtype, ranks.device)
        tune(ranks.device, precision)
        model: Any
        if require_family(path, "gpt", "foveated", "image-text") == "gpt":
            config.refuse(["image", "video"], f"{path} is no vision-language model")
            model = config.call(LoadedModel.open, path, ranks.device, precision, compiles(compile, ranks))
            model.layout.refuse(config)
            requests = model.layout.requests(listed, ranks.say, cut_prompts, by_sentence)
            inputs = fingerprint_of(requests)
        else:
            unusable = _ONLY_FOR_A_GPT + ["guidance_scale"] * (guidance_scale != 1) + ["dtype"] * (dtype == "int8")
            config.refuse(unusable, f"{path} is a vision-language model")
            listed = with_media(listed, image, video, Path(prompts or "").parent)
            model = Answerer(path, ranks.device, precision)
            requests = model.requests(listed, ranks.say)
            inputs = model.fingerprint(requests)
        sampling = Sampling.of(config, model.published_sampling)
        if output:
            return ranks.on_main(partial(_write_output, Path(output), model, requests, sampling))
        identity = vars(sampling) | {
            "seed": seed,
            "dtype": precision,
            "prompt_inputs": inputs,
            "prompt_fields": fingerprint(json.dumps([[one.text, one.fields] for one in listed], default=str)),
            "weights": ranks.on_main(model.hash_weights),
        }
        identity |= {"decoder": decoder} if decoder else {}
        source = model.source | {"n_samples": len(listed) * num_samples}
        make = partial(model.sample, requests, sampling=sampling, seed=seed, batch_size=batch_size, folder=folder)

        with sole_writer(folder, active=ranks.is_main):
            done = ranks.on_main(lambda: _open_folder(folder, source, identity))
            if done:
                ranks.say(f"{len(done):,} samples are there already")
            jobs = [(i, k) for i in range(len(listed)) for k in range(num_samples) if sample_id(i, k) not in done]
            batches, n_unsaid = in_batches(jobs, batch_size, ranks.size), 0
            for number, samples in enumerate(work_off(folder / "samples.jsonl", batches, make, ranks, "sampling")):
                n_unsaid += sum(one["is_cut"] for one in samples if one.keys() & {"token_frames", "sentence_frames"})
                if number == 0:
                    ranks.say("\n".join(map(_shown, samples[:_N_SHOWN])))
        if n_unsaid:
            ranks.say(f"warning: {n_unsaid:,} clips reached the limit on length before their last word: see is_cut")
        ranks.say(f"{len(done) + len(jobs):,} samples are in {folder / 'samples.jsonl'}")


def _check_output(n_prompts: int) -> None:
    if not output:
        return config.refuse(["speed"], "no output is given")
    from utils.audio.playback import FASTEST, SLOWEST, check_named_wav  # which a job on text doesn't need

    config.refuse(["out_dir"], "output is given")
    if n_prompts * num_samples != 1:
        raise UserError("output takes one sample of one prompt, however long. For more, give an out_dir in its place.")
    if not SLOWEST <= speed <= FASTEST:
        raise UserError(f"speed={speed} is out of range. Give one from {SLOWEST} to {FASTEST}.")
    check_named_wav(Path(output), overwrite)


def _write_output(path: Path, model: LoadedModel, requests: list[Request], sampling: Sampling) -> None:
    from utils.audio.clips import with_audio
    from utils.audio.playback import at_speed, write_named_wav

    if not model.layout.player:
        raise UserError(f"{checkpoint} makes no sound. Give an out_dir in place of output.")
    (sample,) = with_audio(model.sample(requests, [(0, 0)], sampling, seed, batch_size), model.layout.player)
    wave, rate = np.concatenate([*at_speed([sample["audio"]], sample["sample_rate"], speed)]), sample["sample_rate"]
    write_named_wav(path, wave, rate)
    cut = ", and reached the limit on length before its end" if sample["is_cut"] else ""
    print(f"{path} lasts {len(wave) / rate:.1f} s{cut}")


def _shown(sample: Sample) -> str:
    return f"{sample['id']}: {json.dumps(sample.get('file_name') or sample['text'], ensure_ascii=False)}"


def _open_folder(folder: Path, source: dict[str, Any], identity: dict[str, Any]) -> set[str]:
    """Return the ids of the samples that an earlier attempt finished."""
    path, saved = folder / "config.json", {}
    if is_ours(path, "sampling"):
        record = read_json(path, FORMAT)
        saved = {"dtype": identity["dtype"] if record["dtype"] == "auto" else record["dtype"]} | record["sampling"]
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
