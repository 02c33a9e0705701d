"""Turn text, recordings or preference pairs into a data folder of token shards.

$ python prepare_memmap.py                                         # the demo: synthetic melodies
$ python prepare_memmap.py --input=book.txt --out_dir=data/book
$ python prepare_memmap.py --input=recordings/ --out_dir=data/clips
$ python prepare_memmap.py --input=pairs.jsonl --out_dir=data/pairs --like=out/pretrain
"""

import codecs
import tempfile
from pathlib import Path

from configurator import Count, Share, Whole, configure
from utils.audio.codec import Codec
from utils.audio.mel_codec import MelCodec
from utils.audio.melodies import write_melodies
from utils.data.coding import Coding
from utils.data.folder import is_data_folder
from utils.data.prepare import Source, find_input, open_source, texts_of, training_waves, write_data_folder
from utils.data.table_file import TableFile
from utils.data.tokenizer import Tokenizer, fit_tokenizer, load_tokenizer
from utils.errors import UserError, exit_on_user_error
from utils.nn.stored_model import find_model, open_model

# input and output
input: str | None = None  # a text file, a folder of recordings, or a file of pairs; None makes the demo
out_dir: str | None = None  # None: data/<the input's name>
encoding: str | None = None  # of the input; None is UTF-8
val_fraction: Share = 0.1  # held out for validation, unless the rows have a split column
seed: Whole = 1337  # of the split, the codec and the demo
# tokenizer
like: str | None = None  # a model, run or data folder whose tokenizer and codec to reuse
tokenizer: str = "bytes"  # bytes, char, bpe, a tokenizer.json or a model folder
bpe_vocab_size: Count = 4096  # the end token included
# codec, fitted to the training recordings
sample_rate: Count | None = None  # None: the recordings' usual rate, up to 24,000
coarse_n_codebooks: Whole = 7  # streams that refine the one semantic stream
codebook_size: Count = 256  # codes in each stream

config = configure(globals())


@exit_on_user_error()
def main() -> None:
    _check_settings()
    if input is not None:
        path = Path(input).expanduser()
        _prepare(find_input(path), path.resolve().stem, Path(out_dir or f"data/{path.resolve().stem}"), like)
        return
    print("No --input, so this is the demo: synthetic melodies, with their note names as prompts.")
    folder = Path(out_dir or "data/demo")
    with tempfile.TemporaryDirectory() as scratch:
        clips, pairs = write_melodies(Path(scratch), seed)
        _prepare(clips, "melodies", folder, like)
        _prepare(pairs, "melodies", folder / "pairs", like=str(folder))


def _prepare(path: Path, name: str, folder: Path, like: str | None) -> None:
    borrowed = _coding_of(like) if like else Coding()
    source = open_source(path, encoding, val_fraction, seed)
    codec = None
    if isinstance(source, TableFile) and source.first.split:
        _refuse_given(["val_fraction"], "the rows have a split column")
    if isinstance(source, TableFile) and source.first.is_audio:
        codec = borrowed.codec or _fit_codec(source)
    if codec is None or (borrowed.codec and input):
        _refuse_given(["sample_rate", "coarse_n_codebooks", "codebook_size"], "no codec is fitted for this input")
    report = write_data_folder(source, name, borrowed.tokenizer or _make_tokenizer(source), codec, folder)
    print(f"wrote {folder}", *report, sep="\n  ")


def _make_tokenizer(source: Source) -> Tokenizer:
    if tokenizer in ("bytes", "char", "bpe"):
        splits = ("train", "val") if tokenizer == "char" else ("train",)  # every character needs an id
        return fit_tokenizer(tokenizer, texts_of(source, splits), bpe_vocab_size)
    if Path(tokenizer).is_file():
        return load_tokenizer(Path(tokenizer))
    return load_tokenizer(_folder_of(tokenizer, "tokenizer"))


def _fit_codec(source: TableFile) -> Codec:
    rate = sample_rate or min(source.sample_rates.most_common(1)[0][0], 24_000)
    return MelCodec.fit(training_waves(source, rate, seed), rate, 1 + coarse_n_codebooks, codebook_size, seed)


def _folder_of(name: str, setting: str) -> Path:
    return Path(name) if is_data_folder(Path(name)) else find_model(name, setting, with_weights=False)


def _coding_of(name: str) -> Coding:
    path = _folder_of(name, "like")
    coding = open_model(path).coding if path.is_file() else Coding.load(path)
    if coding.tokenizer is None:
        raise UserError(f"like={name} has no tokenizer.json. Give the data folder that it was trained on.")
    return coding


def _check_settings() -> None:
    if like:
        _refuse_given(["tokenizer"], "--like brings its own")
    if tokenizer != "bpe":
        _refuse_given(["bpe_vocab_size"], "the tokenizer isn't bpe")
    if bpe_vocab_size < 257:
        raise UserError("bpe_vocab_size must be at least 257, for the bytes and the end token.")
    if codebook_size > 16_384 or coarse_n_codebooks > 63 or not 4_000 <= (sample_rate or 4_000) <= 48_000:
        raise UserError("The codec takes codebook_size to 16384, coarse_n_codebooks to 63, sample_rate 4000 to 48000.")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise UserError(f"Unknown encoding '{encoding}'. Try utf-8, utf-16 or cp1252.") from None


def _refuse_given(names: list[str], reason: str) -> None:
    for name in sorted(config.given.intersection(names)):
        raise UserError(f"{name} would have no effect, because {reason}. Leave it out.")


if __name__ == "__main__":
    main()
