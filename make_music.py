"""From tunes to a model that composes over chords: render, pretrain, tune in rounds of DPO, and write a page to hear.

$ python make_music.py
$ python make_music.py --input=tunes/ --out_dir=out/mine --reward=my_taste.py:score

Each stage is one of the other scripts, and its command is printed. After a stop, the same command goes on.
"""

from collections import Counter
from functools import partial
from pathlib import Path

from configurator import Count, NonNegative, Whole, configure

from utils.audio.phrases import Band, Phrase
from utils.errors import UserError, as_typed, exit_on_user_error, package_folder
from utils.files import fingerprint, hash_file, remove, sole_writer, write_jsonl
from utils.gpt.music import write_music_page
from utils.model_files import hash_weights
from utils.prepare.rendering import prompt_takes, split_phrases, write_recordings
from utils.prepare.scores import read_tunes, score_files
from utils.rewards.judges import parse_rewards, sources_of
from utils.rewards.melody import listener
from utils.stages import Stages, run_script, stage_key

# input and output
input: str | None = None  # a folder of MIDI or ABC files; None: the fiddle tunes that come with music21
out_dir: str = "out/tunes"  # gets report.html, and the last model in round_<rounds>/tuned
encoding: str | None = None  # of ABC files; None is UTF-8
soundfont: str | None = None  # a General MIDI .sf2 file; None: TimGM6mb, which comes with pretty_midi
n_clips: Count = 12_000  # to pretrain on: the tunes' phrases, in several keys, instruments and tempos
seed: Whole = 1337  # of the clips, the weights, the prompts and the draws
# tuning
rounds: Whole = 8  # each tunes the last round's model on that model's own samples
prompts_per_round: Count = 300  # each gives one pair: its best sample, and its worst
reward: list[str] = ["melody"]  # any of rank.py's, such as file.py:function, or human for your own votes
# stages, each as the config files and flags of its script
prepare: list[str] = ["config/prepare_tunes.py"]  # prepare_memmap.py
pretrain: list[str] = ["config/pretrain_tunes.py"]  # train_pretrain.py
sample: list[str] = ["--num_samples=4", "--temperature=0.8", "--batch_size=200"]  # sample.py
tune: list[str] = ["config/dpo_tunes.py"]  # train_dpo.py
# judging
max_judged: Count = 200  # prompts, whose chords are in no training row
temperatures: list[NonNegative] = [0.85, 0.7]  # each stage is shown at its best one
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU

config = configure(globals())
_FORMAT = 1
_BOOKS = ("ryansMammoth", "airdsAirs", "oneills1850")  # of music21's corpus
_JUDGE = "melody:swiftf0"


@exit_on_user_error()
def main() -> None:
    _check_settings()
    folder = Path(out_dir)
    data, pretrained, tables, judged = (folder / name for name in ("data", "pretrained", "prompts", "judged"))
    font = Path(soundfont or package_folder("pretty_midi", "Without --soundfont, this") / "TimGM6mb.sf2")
    band, splits = Band(font), _read_phrases()
    with sole_writer(folder):
        stages = Stages(folder / "music.json", _FORMAT, [folder / "report.html", folder / "rendered", tables])

        key = stage_key([fingerprint(splits), hash_file(font), n_clips, seed], prepare)
        preparing = partial(_prepare, folder / "rendered", splits, band, data)
        stages.once("data", key, data / "manifest.json", preparing, run_on_it=pretrained)
        run_script("train_pretrain.py", pretrain, data_dir=data, out_dir=pretrained, seed=seed, device=device)

        tables.mkdir(exist_ok=True)
        models = [pretrained]
        for number in range(1, rounds + 1):
            prompts, place = tables / f"round_{number}.jsonl", folder / f"round_{number}"
            pairs, tuned = place / "pairs", place / "tuned"
            rows = [take.row for take in prompt_takes(splits["train"], prompts_per_round, seed + number)]
            write_jsonl(prompts, rows)
            key = stage_key([hash_weights(models[-1] / "model"), rows, sources_of(_rules())], sample, reward=reward)
            pairing = partial(_make_pairs, models[-1], prompts, place / "samples", pairs)
            stages.once(place.name, key, pairs / "manifest.json", pairing, run_on_it=tuned)
            tuning = {"preload_checkpoint": models[-1], "data_dir": pairs, "out_dir": tuned}
            run_script("train_dpo.py", ["--report=False", *tune], **tuning, seed=seed, device=device)
            models.append(tuned)

        held_out = {split: prompt_takes(splits[split], max_judged, seed=0) for split in ("val", "test")}
        for split, takes in held_out.items():
            write_jsonl(tables / f"{split}.jsonl", (take.row for take in takes))
        judging = {"prompts": tables / "val.jsonl", "reward": _JUDGE, "temperatures": temperatures}
        run_script("compare.py", ["--batch_size=200"], runs=models, **judging, out_dir=judged, device=device)

        headline = write_music_page(folder, judged, held_out["val"], splits, band, config, config.given)
        print(f"\n{headline}.\nListen: {folder / 'report.html'}")
        asked = ["--tags=flute,fast", "--lyrics=G Em C D"]
        print("Try:", as_typed("sample.py", f"--checkpoint={models[-1]}", *asked))


def _read_phrases() -> dict[str, list[Phrase]]:
    corpus = None if input else package_folder("music21", "Without --input, this") / "corpus"
    folders = [corpus / book for book in _BOOKS] if corpus else [Path(str(input))]
    tunes, left_out = read_tunes([file for folder in folders for file in score_files(folder)], encoding)
    by_harmony = Counter(tune.has_harmony for tune in tunes)
    print(f"{by_harmony[True]:,} tunes have chords, and {by_harmony[False]:,} get chords from their key")
    for reason, count in left_out.items():
        print(f"{count:,} are left out: {reason}")
    splits = split_phrases(tunes)
    print("phrases of four bars:", ", ".join(f"{len(phrases):,} {split}" for split, phrases in splits.items()))
    return splits


def _prepare(rendered: Path, splits: dict[str, list[Phrase]], band: Band, data: Path) -> None:
    rendered.mkdir(exist_ok=True)
    table = write_recordings(rendered, splits, n_clips, band, seed)
    run_script("prepare_memmap.py", prepare, input=table, out_dir=data, overwrite=True)
    remove(rendered)  # gigabytes, which the shards hold in a hundredth of the space


def _make_pairs(model: Path, prompts: Path, samples: Path, pairs: Path) -> None:
    run_script("sample.py", sample, checkpoint=model, prompts=prompts, out_dir=samples, seed=seed, device=device)
    run_script("rank.py", [], samples=samples, reward=reward, pairs_per_prompt=1)
    run_script("prepare_memmap.py", [], input=samples / "pairs.jsonl", out_dir=pairs, val_fraction=0, overwrite=True)


def _rules() -> list[str]:
    """Votes have no source to compare."""
    return ["melody"] if reward == ["human"] else reward


def _check_settings() -> None:
    """Before the long work."""
    if _JUDGE in parse_rewards(_rules()):
        raise UserError(f"{_JUDGE} judges the result, so it must take no part in tuning. Write --reward=melody.")
    listener("swiftf0")


if __name__ == "__main__":
    main()
