"""Turn text, recordings or preference pairs into a data folder of token shards. docs/data.md shows each layout.

$ python prepare_memmap.py                                         # the demo: synthetic melodies
$ python prepare_memmap.py --input=book.txt --out_dir=data/book
$ python prepare_memmap.py --input=recordings/ --out_dir=data/clips
$ python prepare_memmap.py --input=pairs.jsonl --out_dir=data/pairs --like=out/pretrain
$ torchrun --nproc_per_node=8 prepare_memmap.py --input=LibriSpeech/ --out_dir=data/libri --codec=kyutai/mimi
$ python prepare_memmap.py --inspect=data/pairs --block_size=256
"""

import tempfile
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import cast

from configurator import Count, NonNegative, Positive, Share, Whole, configure

import funcy

from utils.audio.melodies import write_melodies
from utils.audio.recordings import Clip, read_codes
from utils.data.batch import Streams
from utils.data.folder import Data, Target, is_data_folder, open_data
from utils.data.processor import Processor
from utils.errors import UserError, exit_on_user_error
from utils.files import fingerprint
from utils.gpt.storage import open_model, place_of, processor_like
from utils.layouts import layout_of_data
from utils.layouts.csm import as_csm
from utils.layouts.flattened import as_flattened
from utils.layouts.layout import Layout
from utils.model_files import find_model
from utils.prepare.adoption import FixedWidth, adopt_fixed_width, adopt_nanogpt, nanogpt_tokenizer
from utils.prepare.audio_rows import AudioRows, Cutter, PreparedRows
from utils.prepare.encoders import Encoders, cores_of_a_rank, one_thread
from utils.prepare.fitting import (
    clips_to_fit,
    fits_alignment,
    holds_transcripts,
    new_codec,
    texts_to_fit,
    tokenizer_for_speech,
)
from utils.prepare.inputs import Input, find_inputs, with_splits_by_name
from utils.prepare.reading import InputReader, open_prepared, read_prepared, sound_records
from utils.prepare.records import Sampled, Stored, as_replies, renames_of
from utils.prepare.report import Report, inspect_folder
from utils.prepare.survey import Survey
from utils.prepare.text_rows import TextRows
from utils.prepare.transcribing import transcribed
from utils.prepare.writing import RowMaker, write_data_folder
from utils.text.phonemes import PhonemeTokenizer, require_readable
from utils.text.reading import check_encoding, open_text
from utils.text.tokenizer import Tokenizer, fit_tokenizer
from utils.text.tokenizer_files import load_tokenizer
from utils.train.ranks import join_ranks

# input and output
input: str | list[str] | None = None  # a file, folder, glob or hub id; several, as a=PATH,b=PATH; None makes the demo
out_dir: str | None = None  # None: data/<the input's name>, or for existing shards, their own folder
overwrite: bool = False  # replace the data of another input in out_dir
encoding: str | None = None  # of the input; None is UTF-8
columns: dict[str, str] | None = None  # for other field names: prompt=query,chosen=good
skip_bad_rows: bool = False  # go on past a bad row, and list it in bad_rows.jsonl
val_fraction: Share = 0.1  # held out for validation, unless the rows have a split column
split_by_name: bool = True  # hold out files and folders named val or test
group_by: str | None = None  # rows that share this column's value, such as speaker, share a split; None: the prompt
seed: Whole = 1337  # of the split, the codec and the demo
# machines
workers: Count | None = None  # of each rank; None: one for each of its cores
device: str = "auto"  # of a neural codec; auto takes CUDA, then MPS, then the CPU
master_addr: str | None = None  # None: the launcher's choice
master_port: Count | None = None  # None: the launcher's choice
join_timeout_seconds: Positive = 300.0  # how long to wait for every rank at start-up
# inspection
inspect: bool | str = False  # describe and verify this data folder (True: the one in input or out_dir)
block_size: Count | None = None  # say what this length would cut; None: a new model's default
# tokenizer. Speech here is 20 or more sentences whose prompts are transcripts: see `holds_transcripts`
like: str | None = None  # a model, run, data folder or hub id whose tokenizer and codec to reuse
tokenizer: str = "auto"  # bytes, char, bpe, phonemes, a file, a model or a hub id; auto: phonemes for speech, or bytes
bpe_vocab_size: Count = 4096  # the end token included
language: str = "en-us"  # of phonemes, and of transcribe: one of `espeak-ng --voices`
speech_format: str | None = None  # lay rows out for csm, for orpheus, or as in a file like config/orpheus.json
# conversations
chat: bool | None = None  # put plain prompts into the chat template; None: if the tokenizer has one
chat_template: str | None = None  # a Jinja file to use, and to store, in place of the tokenizer's own template
last_turn_only: bool = False  # score only the last of the assistant's turns
# recordings
transcribe: str | None = None  # a recogniser, such as openai/whisper-base, for speech that has no text
window_seconds: Positive | None = None  # cut recordings into windows of this length; None: keep them whole
augment_copies: Whole = 0  # further rows of each training recording, each a little changed
augment_speed: Share = 0.07  # a copy is up to so much slower or faster
augment_gain_db: NonNegative = 0.0  # and up to so much quieter or louder
# codec
codec: str = "mel"  # the built-in one; for speech, kyutai/mimi; or a folder or hub id of Mimi, EnCodec, DAC or SNAC
normalize_level: bool = False  # bring each recording to one level; stored with the codec
trim_silence: bool = False  # cut the silence at each recording's ends; stored with the codec
coarse_n_codebooks: Whole = 7  # streams after the one semantic stream
sample_rate: Count | None = None  # of the built-in codec; None: the recordings' usual rate, up to 24,000
codebook_size: Count = 256  # of the built-in codec
parallel_codebooks: bool | None = None  # of the built-in codec: each takes its own part of a frame; None: if aligned
vocoder: str | None = None  # of the built-in codec: kyutai/mimi learns to play it naturally; None: Griffin-Lim
vocoder_iters: Count = 700  # steps of that, and then a tenth as many on its sound
align: bool | None = None  # add a first stream that walks through the transcript; None: for speech, if codec is mel
semantic_model: str | None = None  # make the semantic stream from this speech encoder, such as a wav2vec2
semantic_layer: Count = 6  # whose features are clustered
semantic_codebook_size: Count | None = None  # None: 256 with semantic_model, and 4,000 for fixed-width shards
# codes made elsewhere: .npy files, or fixed-width shards
semantic_n_codebooks: Count = 1  # the first streams
coarse_codebook_size: Count | None = None  # None: 2,048 for fixed-width shards
semantic_rate_hz: Positive | None = None  # of fixed-width shards: frames in a second
# fixed-width shards, which are adopted with no copy
pairs: bool = False  # row 2i is rejected, and row 2i + 1 is chosen
data_coarse_n_codebooks: Whole = 12  # coarse streams in the shards
t_data_memmap: Count | None = None  # frames in a row; None: from the file's size
filler_id: Whole | None = None  # fills out short rows; None: any id past the codebook
prompt_field: str | None = None  # in the metas; None: tags, and text or else prompt
loss_start_field: str | None = None  # in the metas: frames of context, which aren't scored
train_filename: str = "data_tr.bin"  # the codes
train_metas_filename: str = "metas_tr.jsonl"  # a JSON object for each row
train_info_filename: str = "info_tr.json"  # the rows of each data set
val_filename: str = "data_val.bin"  # the same, for validation
val_metas_filename: str = "metas_val.jsonl"  # the same
val_info_filename: str = "info_val.json"  # the same
tokenizer_filename: str = "tokenizer_60k.json"  # unless tokenizer or like is given

config = configure(globals())

# The settings that each kind of job reads. Any other that is given is refused.
_FOR_RANKS = ("workers", "device", "master_addr", "master_port", "join_timeout_seconds")
_ALWAYS = ("input", "out_dir", "overwrite", "like", *_FOR_RANKS)
_FOR_ROWS = ("skip_bad_rows", "seed")
_FOR_FILES = ("encoding", "columns", "split_by_name")
_FOR_CONVERSATIONS = ("chat", "chat_template", "last_turn_only")
_FOR_SPLITTING = ("val_fraction", "group_by")
_FOR_CODES = ("semantic_n_codebooks", "semantic_codebook_size", "coarse_codebook_size")
_FOR_FIXED_WIDTH = (*(field.name for field in fields(FixedWidth)), "data_coarse_n_codebooks", "semantic_rate_hz")


@exit_on_user_error()
def main() -> None:
    with config.call(join_ranks) as ranks, one_thread():
        encoders = Encoders(ranks, workers or cores_of_a_rank(len(ranks.on_this_node)))
        if ranks.is_main:
            with encoders.leading():
                _do_the_job(encoders)
        else:
            encoders.serve()


def _do_the_job(encoders: Encoders) -> None:
    folder = Path(input) if isinstance(input, str) else None
    holds_shards = folder and not is_data_folder(folder, adopted=False)
    if inspect:
        _allow_only(["inspect", "block_size", "input" if input else "out_dir"], "a folder is inspected")
        path = Path(inspect) if isinstance(inspect, str) else folder or Path(out_dir or "data/demo")
        print(*inspect_folder(path, block_size), sep="\n")
    elif input is None:
        _prepare_demo(Path(out_dir or "data/demo"), encoders)
    elif folder and holds_shards and (folder / train_filename).is_file():
        _adopt_fixed_width(folder, _target(Path(out_dir or folder), [folder]))
    elif folder and holds_shards and (folder / "train.bin").is_file():
        _adopt_nanogpt(folder, _target(Path(out_dir or folder), [folder]))
    else:
        _prepare(input, Path(out_dir) if out_dir else None, like, encoders)


def _target(folder: Path, sources: list[Path]) -> Target:
    target = Target(folder, fingerprint([str(path.resolve()) for path in sources]) if input else "demo", overwrite)
    target.check()
    return target


def _prepare_demo(demo: Path, encoders: Encoders) -> None:
    print("No --input, so this is the demo: synthetic melodies, with their note names as prompts.")
    folders = (demo, demo / "pairs")
    is_there = all(is_data_folder(one, whole=True) and "melodies" in open_data(one, "").datasets for one in folders)
    if is_there and set(config.given) <= {"out_dir", "workers"}:  # made anew, it might no longer fit its models
        print(f"{demo} holds them already. --overwrite=True makes them again.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        clips, melody_pairs = write_melodies(Path(scratch), seed)
        _prepare([f"melodies={clips}"], demo, like, encoders)
        _prepare([f"melodies={melody_pairs}"], demo / "pairs", str(demo), encoders, checks_settings=False)


def _prepare(
    spec: str | list[str], folder: Path | None, like: str | None, encoders: Encoders, checks_settings: bool = True
) -> None:
    _check_limits()
    if checks_settings:  # now, as far as possible, since reading the input can take long
        possible = [
            *_ALWAYS,
            *_FOR_ROWS,
            *_FOR_FILES,
            *_FOR_SPLITTING,
            *_FOR_CODES,
            *_FOR_CONVERSATIONS,
            "speech_format",
        ]
        possible += [*_cutting_settings(), *_tokenizer_settings(), *_codec_settings()]
        _allow_only(possible, "it belongs to another tokenizer, codec or job")
    borrowed = processor_like(like)
    if speech_format and speech_format != "csm":
        borrowed = as_flattened(borrowed, speech_format)
    template, report, renames = _read_template(), Report(skip_bad_rows), renames_of(columns)
    inputs = find_inputs(spec, encoding, renames, report)
    inputs = with_splits_by_name(inputs) if split_by_name else inputs
    prepared = _open_prepared(inputs, borrowed)
    target = _target(folder or Path("data") / inputs[0].name, [found.place for found in inputs])
    if transcribe:
        table = _transcribed(inputs, report, target.path.resolve(), encoders)
        inputs = [replace(inputs[0], files=[table], companions=[], splits={})]

    # The first pass checks every row and chooses its split.
    survey = config.call(Survey, report)
    has_template = template or (borrowed.tokenizer and borrowed.tokenizer.settings.get("chat_template"))
    for found in inputs:
        if prepared:
            survey.add(found.name, read_prepared(found.files[0], keeps_split=not config.stated(_FOR_SPLITTING)))
        else:
            records = InputReader(found, encoding, renames, report).records()
            survey.add(found.name, map(as_replies, records) if has_template and chat is not False else records)
    survey.refuse_repeats()
    was_split = survey.choose_splits(val_fraction, seed)
    assert survey.first
    side, meta = survey.first.sides[0], survey.first.meta
    if isinstance(side, Sampled):
        config.refuse(["tokenizer"], "sampled pairs hold their model's own ids")
        like = like or meta.get("sampled_from")
        borrowed = processor_like(like)
        borrowed = as_flattened(borrowed, meta["speech_format"]) if like and meta.get("speech_format") else borrowed
    if checks_settings:
        _allow_only_for(survey, was_split, borrowed, like)
    for remark in report.take_remarks():  # before the long work, for which there may be no point
        print(remark, flush=True)

    # The second pass encodes them.
    if prepared:
        keeps_tokenizer = not like and "tokenizer" not in config.given
        borrowed = Processor((prepared.processor if keeps_tokenizer else borrowed).tokenizer, prepared.processor.codec)
    layout = _layout(survey, _processor(survey, borrowed, template, report, encoders), prepared, like)
    target.check_coding(layout.processor)
    maker: RowMaker = config.call(TextRows, layout, _n_workers())
    if prepared:
        if layout.says_whole_prompt and layout.processor.fingerprint != prepared.processor.fingerprint:
            raise UserError(
                f"The codes of {prepared.path} are tied to its tokens, so they can't take another tokenizer. Prepare "
                "the recordings themselves with that one."
            )
        maker = PreparedRows(layout, report)
    elif isinstance(side, Clip):
        layout.refuse(config)
        maker = AudioRows(layout, config.call(Cutter), encoders, report)
    lines = write_data_folder(target, survey, maker, report)
    if encoders.n_reused:
        lines.append(f"went on from an earlier run, which had encoded {encoders.n_reused:,} rows")
    print(f"wrote {target.path}", *lines, sep="\n  ")


def _transcribed(inputs: list[Input], report: Report, folder: Path, encoders: Encoders) -> Path:
    from utils.rewards.recogniser import transcriber  # which other jobs don't need

    assert transcribe
    config.refuse(["encoding", "columns", "window_seconds"], "transcribe cuts and labels the recordings itself")
    records = sound_records(inputs, None, {}, report)
    listen = transcriber(transcribe, language, encoders.device)
    return transcribed(records, folder.with_name(f"{folder.name}_transcribed"), transcribe, language, listen)


def _processor(
    survey: Survey, borrowed: Processor, template: str | None, report: Report, encoders: Encoders
) -> Processor:
    """With the tokenizer and the codec that `like` hasn't given."""
    assert survey.first
    side, kind = survey.first.sides[0], survey.first.kind
    is_new = not (borrowed.tokenizer or speech_format)
    is_speech = is_new and isinstance(side, Clip) and holds_transcripts(survey)
    name = tokenizer_for_speech(survey, "language" in config.given) if is_speech and tokenizer == "auto" else tokenizer
    if name == "phonemes" and not borrowed.tokenizer:
        survey.check_prompts(partial(require_readable, language=language))
    text = borrowed.tokenizer or _tokenizer(name, texts_to_fit(survey, name, encoding, template))
    if not text.gives_text_back and not isinstance(side, Clip | Stored | Sampled):
        raise UserError(f"Phonemes are for recordings, and this is {kind}. Choose another tokenizer.")
    text = text.with_template(template) if template else text
    if kind == "documents" or chat is not None or isinstance(side, list):
        text = text.for_plain_text(kind == "documents" or chat is False)
    if not isinstance(side, Clip | Stored | Sampled):
        return Processor(text)
    processor = replace(borrowed, tokenizer=text)
    if not processor.codec and any(survey.sample_rates):
        has_plain_codec = codec == "mel" and not semantic_model and not window_seconds
        can_align = is_speech and has_plain_codec and fits_alignment(survey, text)
        aligns = can_align if align is None else align
        is_parallel = can_align and aligns if parallel_codebooks is None else parallel_codebooks
        clips = partial(clips_to_fit, survey, config.call(Cutter), report)
        made = config.call(
            new_codec, survey, clips, text, encoders.device, align=aligns, parallel_codebooks=is_parallel
        )
        n_coarse = coarse_n_codebooks + (1 if aligns else 0)  # the alignment takes the semantic stream's place
        if made.streams["coarse_n_codebooks"] != n_coarse:
            config.refuse(["coarse_n_codebooks"], f"{codec} always writes all of its streams")
        processor = replace(processor, codec=made)
    if processor.codec and processor.codec.ignores_level:
        config.refuse(["augment_gain_db"], "this codec brings every recording to one level")
    return as_csm(processor) if speech_format == "csm" else processor


def _layout(survey: Survey, processor: Processor, prepared: Data | None, like: str | None) -> Layout:
    assert survey.first and processor.tokenizer
    side, streams = survey.first.sides[0], {"text_codebook_size": processor.tokenizer.size}
    if prepared:
        streams = prepared.streams | streams
    elif isinstance(side, Clip):
        streams |= processor.codec.streams if processor.codec else _sizes_of_codes(read_codes(side).shape[1])
    elif isinstance(side, Sampled) and like:  # a model may have no codec, fewer streams than it, or spare ids
        streams = funcy.project(vars(open_model(find_model(like, "like")).config), Streams.__annotations__)
    return layout_of_data(streams, processor)


def _open_prepared(inputs: list[Input], borrowed: Processor) -> Data | None:
    folders = [found.files[0] for found in inputs if found.files[0].is_dir()]
    if not folders:
        return None
    if len(folders) < len(inputs):
        raise UserError(f"{folders[0]} is prepared data, and not every input is. Prepare the others with --like first.")
    prepared = open_prepared(folders)
    if out_dir is None:
        raise UserError(f"{folders[0]} is prepared data already. Name an --out_dir for its new tokenizer or split.")
    ours, theirs = prepared.processor.codec, borrowed.codec
    if theirs and (not ours or ours.fingerprint != theirs.fingerprint):
        raise UserError(f"{folders[0]} has another codec than like={like}. Prepare the recordings themselves with it.")
    return prepared


def _allow_only_for(survey: Survey, was_split: bool, borrowed: Processor, like: str | None) -> None:
    assert survey.first
    side, kind = survey.first.sides[0], survey.first.kind
    read = [*_ALWAYS, *_FOR_ROWS, *_tokenizer_settings()]
    if was_split:
        read += _FOR_SPLITTING
    if isinstance(side, Stored):
        kind = f"prepared {kind}"
    else:
        read += _FOR_FILES
    if isinstance(side, str | list):
        read += _FOR_CONVERSATIONS
    if kind == "documents" and not chat:
        read.append("chat")
    if kind == "recordings" and 0 not in survey.sample_rates:
        read += _cutting_settings()
    if isinstance(side, Clip):
        read.append("speech_format")
    elif borrowed.speech_format and not isinstance(side, Sampled):
        raise UserError(f"like={like} is a speech model, and the input is {kind}. Give the recordings themselves.")
    if isinstance(side, Clip) and not borrowed.codec:
        read += _codec_settings() if any(survey.sample_rates) else _FOR_CODES
    if tokenizer == "auto" and not (isinstance(side, Clip) and not speech_format and holds_transcripts(survey)):
        read = read if transcribe else funcy.lwithout(read, "language")
    how = "" if was_split else " with a split of its own, by a column or by names (see split_by_name)"
    coded = ", coded as in --like" if like else ""
    _allow_only(read, f"the input is {kind}{how}{coded}")


def _adopt_nanogpt(folder: Path, target: Target) -> None:
    _allow_only([*_ALWAYS, *_tokenizer_settings()], f"{folder} holds nanoGPT's shards")
    text_tokenizer = _stated_tokenizer() or nanogpt_tokenizer(folder)
    if text_tokenizer is None:
        print("There is no meta.pkl, so these are taken to be GPT-2's ids, as nanoGPT takes them.")
        text_tokenizer = load_tokenizer(place_of("openai-community/gpt2", "tokenizer"))
    lines = adopt_nanogpt(folder, target, text_tokenizer.for_plain_text(True), _n_workers())
    print(f"adopted {folder} as {target.path}", *lines, sep="\n  ")


def _adopt_fixed_width(folder: Path, target: Target) -> None:
    stated, borrowed = _stated_tokenizer(), processor_like(like)
    read = [*_ALWAYS, *_FOR_CODES, *_FOR_FIXED_WIDTH, *(_tokenizer_settings() if stated else ["tokenizer_filename"])]
    _allow_only(read, f"{folder} holds fixed-width shards")
    if name := next(
        (name for name in config.given if name.endswith("_filename") and not (folder / config[name]).exists()), None
    ):
        raise UserError(f"{name}={config[name]} isn't in {folder}. Correct it, or leave it out.")
    file = Path(tokenizer) if Path(tokenizer).is_file() else None if stated else folder / tokenizer_filename
    if file and not file.exists() and "tokenizer_filename" not in config.given:
        file = folder / "tokenizer.json"
    if file and not file.exists():
        raise UserError(f"There is no {folder / tokenizer_filename}. Set --tokenizer_filename, or name a --tokenizer.")
    text_tokenizer = load_tokenizer(file, as_stored=True) if file else stated
    assert text_tokenizer
    sizes = borrowed.codec.streams if borrowed.codec else {}
    sizes = {
        "semantic_n_codebooks": semantic_n_codebooks,
        "semantic_codebook_size": semantic_codebook_size or sizes.get("semantic_codebook_size", 4_000),
        "coarse_n_codebooks": data_coarse_n_codebooks,
        "coarse_codebook_size": coarse_codebook_size or sizes.get("coarse_codebook_size", 2_048),
    }
    if borrowed.codec and borrowed.codec.streams != sizes:
        raise UserError(
            f"The codec of {like} has {borrowed.codec.streams}, but the settings say {sizes}. Correct them."
        )
    streams = Streams(text_codebook_size=text_tokenizer.size - text_tokenizer.has_added_end, **sizes)
    layout = config.call(FixedWidth)
    processor = Processor(text_tokenizer, borrowed.codec)
    lines = adopt_fixed_width(folder, target, layout, streams, processor, file, semantic_rate_hz, _n_workers())
    print(f"adopted {folder} as {target.path}", *lines, sep="\n  ")


def _read_template() -> str | None:
    if chat_template is None:
        return None
    with open_text(Path(chat_template), None) as file:
        source = file.read()
    if "messages" not in source:
        raise UserError(f"chat_template={chat_template} never reads `messages`. Give a Jinja chat template.")
    return source


def _tokenizer(name: str, texts: Iterable[str]) -> Tokenizer:
    if name in ("auto", "bytes", "char", "bpe"):
        return fit_tokenizer(name, texts, bpe_vocab_size)
    if name == "phonemes":
        return PhonemeTokenizer.fit(texts, language)
    if Path(name).is_file():
        return load_tokenizer(Path(name))
    return cast(Tokenizer, processor_like(name, "tokenizer").tokenizer)


def _stated_tokenizer() -> Tokenizer | None:
    if tokenizer in ("char", "bpe", "phonemes"):
        raise UserError(f"tokenizer={tokenizer} is fitted to text, and these are shards. Name the one that made them.")
    return processor_like(like).tokenizer or (_tokenizer(tokenizer, []) if "tokenizer" in config.given else None)


def _sizes_of_codes(n_streams: int) -> dict[str, int]:
    n_coarse = n_streams - semantic_n_codebooks
    if not 0 <= n_coarse < 64:
        raise UserError(f"The codes have {n_streams} columns. Save them as (frames, streams), with up to 64 streams.")
    if not semantic_codebook_size or (n_coarse and not coarse_codebook_size):
        raise UserError("Codes need --semantic_codebook_size and --coarse_codebook_size, or --like for their codec.")
    return {name: config[name] or 0 for name in _FOR_CODES} | {"coarse_n_codebooks": n_coarse}


def _tokenizer_settings() -> list[str]:
    if like:
        return []
    own = {"bpe": ["bpe_vocab_size"], "phonemes": ["language"], "auto": ["language"]}
    return ["tokenizer", *own.get(tokenizer, [])]


def _codec_settings() -> list[str]:
    names = ["codec", "coarse_n_codebooks", "trim_silence"]
    if codec == "mel":
        names += ["sample_rate", "codebook_size", "parallel_codebooks", "align"]
        names += [] if semantic_model else ["vocoder", *(["vocoder_iters"] if vocoder else [])]
    else:
        names.append("normalize_level")  # mel always normalises
    if semantic_model:
        names += ["semantic_model", "semantic_layer", "semantic_codebook_size"]
    return names


def _cutting_settings() -> list[str]:
    names = ["window_seconds", "augment_copies", *(["augment_speed", "augment_gain_db"] if augment_copies else [])]
    return [*names, "transcribe", *(["language"] if transcribe else [])]


def _allow_only(names: list[str], reason: str) -> None:
    config.refuse((name for name in config if name not in names), reason)


def _check_limits() -> None:
    if bpe_vocab_size < 257:
        raise UserError("bpe_vocab_size must be at least 257, for the bytes and the end token.")
    if codebook_size > 16_384 or coarse_n_codebooks > 63 or not 4_000 <= (sample_rate or 4_000) <= 48_000:
        raise UserError("The codec takes codebook_size to 16384, coarse_n_codebooks to 63, sample_rate 4000 to 48000.")
    check_encoding(encoding)


def _n_workers() -> int:
    return workers or cores_of_a_rank(1)


if __name__ == "__main__":
    main()
