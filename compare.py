"""Rank runs, such as those of a sweep, by a judge of their samples on the same held-out prompts.

$ python compare.py --runs="out/dpo_*,out/pretrain" --prompts=data/demo/pairs --reward=pitch
$ python compare.py --runs=out/tuned,out/pretrain --prompts=val.jsonl --reward=melody --temperatures=1,0.8,0.6

Validation losses can't be compared across betas or losses, so they play no part.
"""

import glob
from dataclasses import replace
from functools import partial
from pathlib import Path

from configurator import NonNegative, configure

import funcy

from utils.data.samples import Sample
from utils.errors import UserError, exit_on_user_error
from utils.files import fingerprint, is_ours, read_json, refuse_to_replace, sole_writer, write_json
from utils.gpt.evaluation import judged_samples
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.sampling_settings import *
from utils.layouts.layout import Prompt, fingerprint_of
from utils.model_files import find_model, require_family
from utils.nn.generation import Sampling
from utils.pages.ranking import write_ranking_page
from utils.preference.comparison import as_markdown, ranked, ranking_lines
from utils.prepare.prompts import read_prompts, with_recordings, with_settings
from utils.rewards.judges import Rewards, unread_settings
from utils.rewards.settings import *
from utils.train.compiling import compiles
from utils.train.hardware import pick_dtype, tune
from utils.train.ranks import Ranks, join_ranks

# runs and output
runs: list[str] | None = None  # run folders, patterns of them, model folders or hub ids
out_dir: str = "out/comparison"  # gets report.html, comparison.json, and each run's samples
temperatures: list[NonNegative] | None = None  # sample each run at all of these, and rank it at its best one

config = configure(globals())
_FORMAT = 1


@exit_on_user_error()
def main() -> None:
    names, folder = _run_names(), Path(out_dir)
    listed = with_settings(read_prompts(prompt, prompts), config)
    with config.call(join_ranks) as ranks, sole_writer(folder, active=ranks.is_main):
        paths = [ranks.on_each_node(partial(find_model, name, "runs")) for name in names]
        for path in paths:
            require_family(path, "gpt")
        tune(ranks.device, "float32")
        rewards = config.call(Rewards, reward, ranks.device)
        if rewards.speech_columns:
            listed = with_recordings(listed, Path(prompts or ""))
        ranks.on_main(partial(_claim, folder))
        best = {name: _at_its_best(path, listed, rewards, ranks) for name, path in zip(names, paths, strict=True)}
        rewards.dock_early_stops(funcy.lcat(samples for _, _, samples in best.values()))
        ranking = ranked({name: samples for name, (_, _, samples) in best.items()})
        for row in ranking:
            row["temperature"], row["samples"], _ = best[row["run"]]
        ranks.say(as_markdown(ranking_lines(ranking)))
        if ranks.is_main:
            write_json(folder / "comparison.json", {"format": _FORMAT, "runs": names, "ranking": ranking})
            headline = write_ranking_page(folder, ranking, config, config.given)
            print(f"{headline}.\nreport: {folder / 'report.html'}")


def _at_its_best(path: Path, listed: list[Prompt], rewards: Rewards, ranks: Ranks) -> tuple[float, str, list[Sample]]:
    """The temperature, the samples' folder, and the samples. A folder is named for all that they depend on."""
    precision = pick_dtype(dtype, ranks.device)
    model = config.call(LoadedModel.open, path, ranks.device, precision, compiles(compile, ranks))
    model.layout.refuse(config)
    requests = model.layout.requests(listed, ranks.say, cut_prompts, by_sentence)
    jobs = [(i, k) for i in range(len(listed)) for k in range(num_samples)]
    asked = [ranks.on_main(model.hash_weights), fingerprint_of(requests), str([one.fields for one in requests])]
    sources = [*asked, rewards.fingerprint, str(rewards.weights), decoder, precision, seed, num_samples]
    usual = Sampling.of(config, model.published_sampling)
    tried = []
    for sampling in [replace(usual, temperature=one) for one in temperatures or [usual.temperature]]:
        name = fingerprint([sources, vars(sampling)])
        make = partial(model.sample, requests, sampling=sampling, seed=seed, batch_size=batch_size, rewards=rewards)
        settings = {"speech_format": speech_format, **model.source}
        samples = judged_samples(Path(out_dir) / name, settings, make, jobs, batch_size, ranks)
        tried.append((sampling.temperature, name, samples))
    rewards.dock_early_stops(funcy.lcat(samples for _, _, samples in tried))
    return max(tried, key=lambda one: sum(sample["reward"] for sample in one[2]))


def _claim(folder: Path) -> None:
    if is_ours(folder / "comparison.json"):
        read_json(folder / "comparison.json", _FORMAT)  # which refuses a later format
    else:
        refuse_to_replace([folder / "comparison.json", folder / "report.html"])
        write_json(folder / "comparison.json", {"format": _FORMAT})


def _run_names() -> list[str]:
    if not runs or not (prompt or prompts or tags or lyrics):
        raise UserError('Name the runs, and prompts that they have not seen: --runs="out/dpo_*" --prompts=FILE.')
    config.refuse(unread_settings(reward), "no reward that is named reads it")
    if temperatures:
        config.refuse(["temperature"], "temperatures is given")
    return funcy.ldistinct(name for pattern in runs for name in sorted(glob.glob(pattern)) or [pattern])


if __name__ == "__main__":
    main()
