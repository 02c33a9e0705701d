"""From recordings to a voice: prepare, pretrain, tune, judge, and write a page to listen to.

$ python make_voice.py --input=recordings/
$ python make_voice.py config/voice_gpu.py --input=LibriSpeech/ --out_dir=out/libri

Each stage is one of the other scripts, and its command is printed. After a stop, the same command goes on.
"""

from functools import partial
from pathlib import Path
from typing import Literal

from configurator import Count, Share, Whole, configure

import funcy

from utils.errors import UserError, as_typed, exit_on_user_error
from utils.files import fingerprint, hash_file, sole_writer
from utils.gpt.storage import open_model
from utils.gpt.voice import clip_of, has_several_voices, prepared_splits, speaker_of, write_tables, write_voice_page
from utils.model_files import hash_weights
from utils.prepare.fitting import looks_english
from utils.prepare.inputs import find_inputs
from utils.prepare.reading import sound_records
from utils.prepare.records import Record, renames_of
from utils.prepare.report import Report
from utils.prepare.survey import Survey
from utils.prepare.transcribing import transcribed
from utils.rewards.judges import parse_rewards
from utils.rewards.recogniser import language_code, transcriber
from utils.stages import Stages, run_script, stage_key
from utils.train.hardware import has_fast_bfloat16
from utils.train.ranks import pick_device

# input and output
input: str | list[str] | None = None  # recordings, in any form that prepare_memmap.py reads
out_dir: str = "out/voice"  # gets report.html, and the voice in tuned/
language: str = "en-us"  # one of `espeak-ng --voices`
transcribe: str = "openai/whisper-base"  # the recogniser, for recordings that have no transcripts
encoding: str | None = None  # of the input; None is UTF-8
columns: dict[str, str] | None = None  # for other field names: text=sentence
skip_bad_rows: bool = False  # go on past a bad row, and list it in bad_rows.jsonl
val_fraction: Share | None = None  # held out to judge by; None: a tenth, unless the input has a split of its own
seed: Whole = 1337  # of the split, the codec, the weights and the draws
# stages, each as the config files and flags of its script
prepare: list[str] = ["config/prepare_voice.py"]  # prepare_memmap.py
pretrain: list[str] = ["config/pretrain_voice.py"]  # train_pretrain.py
tune: list[str] = ["config/grpo_voice.py"]  # train_grpo.py
reward: list[str] | None = None  # any of rank.py's but human, to tune on by GRPO in place of the one in `tune`
judges: list[str] = ["wer:openai/whisper-base", "speaker", "quality"]  # the first gives the page its headline
max_judged: Count = 100  # held-out sentences
# hardware
device: str = "auto"  # auto takes CUDA, then MPS, then the CPU
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of training; auto is bfloat16 where that is fast

config = configure(globals())
_FORMAT = 3  # before, a stage's key also covered paths
_ENOUGH_MINUTES = 20
_ENOUGH_TO_TELL = 100  # sentences, for their language
_MAX_TUNED = 10_000  # sentences


@exit_on_user_error()
def main() -> None:
    titles = _check_settings()
    folder = Path(out_dir)
    data, pretrained, tuned, tables, judged = (
        folder / name for name in ("data", "pretrained", "tuned", "prompts", "judged")
    )
    reading = {name: config[name] for name in ("input", "encoding", "columns")}
    records = _read_recordings(**reading)
    if "language" not in config.given and not pretrained.exists():
        _require_english(records)
    training = {"device": device, "dtype": _training_dtype(), **config.stated(["seed"])}
    tuning = [*tune, *(["--objective=grpo", "--num_samples=8", f"--reward={','.join(reward)}"] if reward else [])]
    if not tuned.exists():
        print("Checking the settings of tuning first, so that they can't fail after the long work.")
        run_script("train_grpo.py", tuning, prompts=tables / "train.jsonl", out_dir=tuned, dry_run=True)
    with sole_writer(folder):
        stages = Stages(folder / "voice.json", _FORMAT, [folder / "report.html", tables])

        if not any(record.prompt for record in records):
            listen = transcriber(transcribe, language, pick_device(device))
            reading = {"input": str(transcribed(records, folder / "transcribed", transcribe, language, listen))}
            records = _read_recordings(**reading)
        else:
            config.refuse(["transcribe"], "the recordings have transcripts")
        _advise_on_length(records)

        choices = {name: config[name] for name in ("val_fraction", "skip_bad_rows", "language")} | config.stated(
            ["seed"]
        )
        key = stage_key(_contents(records), prepare, **choices)
        _upgrade(stages, key)
        choices |= {"overwrite": True}  # nothing has been trained on the earlier data
        preparing = partial(run_script, "prepare_memmap.py", prepare, **reading, **choices, out_dir=data)
        stages.once("prepare_memmap.py", key, data / "manifest.json", preparing, run_on_it=pretrained)

        voices = {"allow_artist": 1.0} if has_several_voices(records) else {}
        run_script("train_pretrain.py", pretrain, data_dir=data, out_dir=pretrained, **voices, **training)

        _write_tables(tables, records, data, pretrained / "model")
        places = {"preload_checkpoint": pretrained, "prompts": tables / "train.jsonl", "out_dir": tuned}
        run_script("train_grpo.py", ["--report=False", *tuning], **places, **training)

        judging = {"checkpoint": tuned, "baseline": pretrained, "prompts": tables / "val.jsonl", "reward": judges}
        sources = [hash_weights(tuned / "model"), (tables / "val.jsonl").read_text()]
        evaluating = partial(run_script, "evaluate.py", [], **judging, out_dir=judged, device=device)
        stages.once("evaluate.py", stage_key(sources, [], judges=judges), judged / "evaluation.json", evaluating)

        headline = write_voice_page(folder, judged, titles, config, config.given)
        print(f"\n{headline}.\nListen: {folder / 'report.html'}")
        asked = [f"--checkpoint={tuned}", "--prompt=Hello there.", "--output=hello.wav"]
        print("Try:", as_typed("sample.py", *asked))


def _upgrade(stages: Stages, data_key: str) -> None:
    """The keys of earlier formats can't be compared, so data that was prepared then stands."""
    if stages.keys["format"] < _FORMAT:
        stages.keys = {"format": _FORMAT, "prepare_memmap.py": stages.keys.get("prepare_memmap.py") and data_key}


def _read_recordings(
    input: str | list[str], encoding: str | None = None, columns: dict[str, str] | None = None
) -> list[Record]:
    report, renames = Report(skip_bad_rows), renames_of(columns)
    found = find_inputs(input, encoding, renames, report)
    inputs = {one.name: sound_records([one], encoding, renames, report) for one in found}
    records = funcy.lcat(inputs.values())
    if not records or records[0].kind != "recordings" or clip_of(records[0]).is_codes:
        raise UserError(f"{records[0].origin if records else input} is no single recording. Give speech as --input.")
    if not any(record.prompt for record in records):
        return records
    survey = Survey(report)
    for name, own in inputs.items():
        survey.add(name, own)
    survey.choose_splits(0.0, 0)
    return [record for split in ("train", "val", "test") for record in survey.records(split)]


def _require_english(records: list[Record]) -> None:
    """Another language, read by English rules, would still train."""
    if sum(bool(record.prompt) for record in records) >= _ENOUGH_TO_TELL and not looks_english(records):
        raise UserError("The transcripts don't look like English. Name their language, as --language=de or en-us.")


def _advise_on_length(records: list[Record]) -> None:
    minutes = sum(clip_of(record).seconds for record in records if record.split in (None, "train")) / 60
    print(f"{minutes:.1f} minutes of speech, in {len(records):,} clips")
    if minutes < _ENOUGH_MINUTES:
        print(f"warning: with less than {_ENOUGH_MINUTES} minutes, the voice will be hard to understand. Record more.")


def _contents(records: list[Record]) -> str:
    """Changes when a recording or its row does, and not when they move."""
    digest = funcy.memoize(hash_file)
    rows = ((one.prompt, one.split, speaker_of(one), clip_of(one)) for one in records)
    return fingerprint([[*said, clip.name, clip.start, clip.stop, digest(clip.path)] for *said, clip in rows])


def _write_tables(tables: Path, records: list[Record], data_dir: Path, model: Path) -> None:
    stored = open_model(model)
    tokenizer, splits = stored.processor.tokenizer, prepared_splits(records, data_dir)
    assert tokenizer

    def fits(text: str) -> bool:
        return len(tokenizer.encode_start(text)) <= stored.config.t_text

    lengths = write_tables(tables, splits, fits, most={"train": _MAX_TUNED, "val": max_judged})
    if not lengths["val"]:
        raise UserError("No sentence is held out to judge the voice by. Raise val_fraction, or add recordings.")
    print(f"\n{lengths['train']:,} sentences to tune on, and {lengths['val']:,} to judge by: those that fit t_text")


def _training_dtype() -> str:
    return "bfloat16" if dtype == "auto" and pick_device(device).type == "cpu" and has_fast_bfloat16() else dtype


def _check_settings() -> dict[str, str]:
    """Return the heading of each judge."""
    if not input:
        raise UserError("Name the recordings: --input=FOLDER, or: make voice DATA=FOLDER")
    language_code(language)  # which the judges must know
    if val_fraction == 0:
        raise UserError("The voice is judged on held-out sentences. Set val_fraction above 0.")
    if any(argument.startswith("--language") for argument in [*prepare, *tune]):
        raise UserError("All stages and judges need the same language. Give it to this script, as --language.")
    titles = {name: spec.kind.column for name, spec in parse_rewards(judges).items() if spec.kind.column}
    if next(iter(titles.values()), None) != "WER":
        raise UserError("The page opens with word errors. Start judges with wer, or wer:MODEL.")
    return titles


if __name__ == "__main__":
    main()
