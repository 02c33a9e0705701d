"""A data folder: its manifest, how it is opened and checked, and how a new one takes an old one's place."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, as_typed
from ..files import (
    Spool,
    fingerprint,
    flush_to_disk,
    is_ours,
    read_json,
    refuse_to_replace,
    remove,
    sole_writer,
    write_json,
)
from ..resuming import read_lines
from ..text.tokenizer_files import load_tokenizer
from .processor import Processor
from .shards import SUFFIXES, Split, checksum, file_names, id_dtype

_FORMAT = 1
_MANIFEST = "manifest.json"
TEST_FOLDER = "test"  # a data folder of its own, whose rows are all held out
RESUMABLE = ".encoded"  # work in hand, which a failed or killed preparation leaves for the next
_TEST_SOURCE = "test rows"
# The input, and each shard's size, time and hash; apart, so that equal data has an equal manifest.
_STAMPS = ".stamps.json"


@dataclass(frozen=True)
class Data:
    path: Path
    kind: str  # "corpus" (text, read in windows), "rows" or "pairs"
    streams: dict[str, int]  # the fields of `Streams`
    processor: Processor
    splits: dict[str, Split]
    fingerprint: str  # of all that a model reads
    datasets: dict[str, str]  # name -> task, in the order of their numbers in the index
    frame_rate: float | None = None
    fixed_width: dict[str, Any] = field(default_factory=dict)  # the settings that it was adopted with
    notes: dict[str, dict[str, Path]] = field(default_factory=dict)  # by split: its metas and info files

    @property
    def holds_recordings(self) -> bool:
        return bool(self.streams["semantic_n_codebooks"] or self.processor.codec)

    @cached_property
    def metas(self) -> dict[str, Spool]:
        """By split: each row's further fields."""
        return {split: Spool(read_lines(notes["metas"])) for split, notes in self.notes.items()}


class Target(NamedTuple):
    """Where a data folder is to go."""

    path: Path
    source: str = ""  # stands for the input
    overwrite: bool = True  # whether it may take the place of another input's data

    def check(self) -> None:
        _require_ours(self.path, [])
        is_kept = not self.overwrite and is_data_folder(self.path, whole=True)
        if is_kept and _read_stamps(self.path).get("source", self.source) != self.source:
            raise _holds_other_data(self.path)

    def check_coding(self, processor: Processor) -> None:
        """Models of the data that is there couldn't read ids that mean other things."""
        is_kept = not self.overwrite and is_data_folder(self.path, whole=True)
        if is_kept and Processor.load(self.path, as_stored=True).fingerprint != processor.fingerprint:
            raise UserError(
                f"{self.path} holds data with another tokenizer or codec, which its models need. To keep them, add "
                f"--like={self.path}. Or give another out_dir, or add --overwrite=True."
            )


def is_data_folder(path: Path, whole: bool = False, adopted: bool = True) -> bool:
    manifest = read_json(path / _MANIFEST) if is_ours(path / _MANIFEST) else None
    return (
        manifest is not None and not (whole and manifest.get("unfinished")) and (adopted or "adopted" not in manifest)
    )


def hash_shards(path: Path) -> str:
    """Check a folder's shards and return their fingerprint. Only files whose size or time changed are read."""
    manifest = _read_manifest(path)
    noted, records, stamps = _read_stamps(path), _records(manifest), {}
    known = noted.get("files", {})
    sources = manifest.get("sources", {})
    for name in (*_shard_names(manifest), *sources):
        file = path / name
        if name not in sources:
            _require_size(file, records[name]["size"])
        stamps[name] = known[name] if known.get(name, [])[:2] == _stamp(file) else [*_stamp(file), checksum(file)]
        if stamps[name][2] != records[name]["checksum"]:
            if name in sources:
                raise UserError(f"{file} has changed since the shards were adopted. Run prepare_memmap.py again.")
            raise UserError(f"{file} is damaged, or has been edited. Restore it, or run prepare_memmap.py again.")
    if stamps != known:
        with suppress(OSError):  # only saves time: a read-only folder is hashed again
            write_json(path / _STAMPS, {"format": _FORMAT, **noted, "files": stamps})
    return fingerprint([manifest["kind"], manifest["streams"], [stamps[name][2] for name in _shard_names(manifest)]])


def verify_checksums(path: Path) -> int:
    """Read every file, and return how many there are."""
    records = _records(_read_manifest(path))
    for name, record in records.items():
        _require_size(path / name, record["size"])
        if checksum(path / name) != record["checksum"]:
            raise UserError(
                f"{path / name} fails its checksum: it has changed since it was prepared. Prepare it again."
            )
    return len(records)


def processor_of_data(path: Path) -> Processor:
    manifest = _read_manifest(path)
    for name in manifest["files"]:  # without one of these it would still load, and mean other things
        if name.startswith(("tokenizer", "codec", "speech_format")) and not (path / name).exists():
            raise UserError(f"{path / name} is missing. Copy or prepare it again.")
    tokenizer = load_tokenizer(path / manifest.get("tokenizer", "tokenizer.json"), as_stored=True)
    return Processor.with_tokenizer(tokenizer, path)


def open_data(path: Path, shard_fingerprint: str) -> Data:
    manifest, processor = _read_manifest(path), processor_of_data(path)
    streams, records = manifest["streams"], _records(manifest)
    for name in _shard_names(manifest):
        _require_size(path / name, records[name]["size"])
    width = max(1, streams["semantic_n_codebooks"] + streams["coarse_n_codebooks"])
    splits = {}
    for split in SUFFIXES:
        files = {part: path / name for part, name in _files_of(manifest, split).items()}
        splits[split] = Split.open(split, files, width, manifest["dtype"], manifest["prompt_dtype"])
    frame_rate = processor.codec.frame_rate if processor.codec else manifest.get("frame_rate")
    details = (manifest["datasets"], frame_rate, manifest.get("fixed_width", {}), _notes(path, manifest))
    return Data(path, manifest["kind"], streams, processor, splits, shard_fingerprint, *details)


def new_manifest(kind: str, datasets: dict[str, str], streams: dict[str, int], dtype: str) -> dict[str, Any]:
    """Its `rows` gets each split's count, once that is written."""
    dtypes = {"dtype": dtype, "prompt_dtype": id_dtype(streams["text_codebook_size"])}
    return {"kind": kind, "rows": {}, "datasets": datasets, "streams": streams, **dtypes}


@contextmanager
def new_data_folder(target: Target, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a draft folder to fill, inside the target. Its files then replace those of the data there, and no others.

    The caller may add to `manifest` until the block ends.
    """
    path = target.path
    is_new = not path.exists()
    draft = path / ".partial"
    with sole_writer(path):
        remove(draft)
        draft.mkdir()
        try:
            target.check()
            if "adopted" not in manifest:  # before the long work
                _require_ours(path, [file_names("train")["data"], "tokenizer.json"])
            yield draft
            _move_in(draft, target, manifest)
            remove(path / RESUMABLE)
        finally:
            holds_nothing = is_new and not is_data_folder(path) and not (path / RESUMABLE).exists()
            remove(path if holds_nothing else draft)


def test_target(target: Target) -> Target:
    return Target(target.path / TEST_FOLDER, _TEST_SOURCE, target.overwrite)


def holds_test_rows(path: Path) -> bool:
    """Of the folder above it. A user may have prepared other data under the same name."""
    return is_data_folder(path) and _read_stamps(path).get("source") == _TEST_SOURCE


def remove_test_rows(path: Path) -> None:
    """Only what we wrote there."""
    if holds_test_rows(path):
        for name in (*_require_ours(path, []), *_caches(path), _STAMPS, ".lock", _MANIFEST):
            (path / name).unlink(missing_ok=True)
        with suppress(OSError):  # the user has put something there
            path.rmdir()


def _holds_other_data(path: Path) -> UserError:
    return UserError(
        f"{path} holds other data than this command makes. Choose another out_dir, or add --overwrite=True."
    )


def _read_stamps(path: Path) -> dict[str, Any]:
    try:
        return read_json(path / _STAMPS)
    except (OSError, UserError):  # without them, the files are hashed again
        return {}


def _caches(path: Path) -> list[str]:
    """Of reference losses."""
    records = [record for record in path.glob("*_cached_loss.json") if record.with_suffix(".bin").exists()]
    return [name for record in records for name in (record.name, f"{record.stem}.bin", f".{record.stem}.lock")]


def _require_ours(path: Path, names: list[str]) -> set[str]:
    """Refuse to replace a file that no manifest of ours lists, and return those that one does."""
    if not is_ours(path / _MANIFEST):
        refuse_to_replace(path / name for name in (_MANIFEST, *names))
        return set()
    manifest = read_json(path / _MANIFEST, _FORMAT)
    ours = {name for name in manifest.get("files", ()) if Path(name).name == name}
    refuse_to_replace(path / name for name in names if name not in ours)
    return ours


def _move_in(draft: Path, target: Target, manifest: dict[str, Any]) -> None:
    path, source, overwrite = target
    names = sorted(os.listdir(draft))
    old = _require_ours(path, names) - {record["path"] for record in manifest.get("adopted", {}).values()}
    files = {name: {"size": (draft / name).stat().st_size, "checksum": checksum(draft / name)} for name in names}
    manifest = {"format": _FORMAT, **manifest, "files": files}
    if is_data_folder(path, whole=True) and _checksums(_read_manifest(path)) != _checksums(manifest):
        if not overwrite and "source" not in _read_stamps(path):  # so it may be another
            raise _holds_other_data(path)
        old.update(_caches(path))
    for name in names:
        flush_to_disk(draft / name)
    write_json(path / _MANIFEST, {"format": _FORMAT, "unfinished": True, "files": sorted(old | set(names))})
    for name in old - set(names):
        (path / name).unlink(missing_ok=True)
    for name in names:
        (draft / name).replace(path / name)
    stamps = {name: [*_stamp(path / name), _records(manifest)[name]["checksum"]] for name in _shard_names(manifest)}
    write_json(path / _STAMPS, {"format": _FORMAT, "source": source, "files": stamps})
    write_json(path / _MANIFEST, manifest)


def _checksums(manifest: dict[str, Any]) -> list[str]:
    return [_records(manifest)[name]["checksum"] for name in _shard_names(manifest)]


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / _MANIFEST).is_file():
        command = as_typed("prepare_memmap.py", "--input=YOUR_DATA", f"--out_dir={path}")
        raise UserError(
            f"There is no prepared data in {path}. Make it with: {command} (or, for the demo, with no arguments)."
        )
    manifest = read_json(path / _MANIFEST, _FORMAT)
    if not manifest.keys() >= {"kind", "streams", "dtype", "prompt_dtype", "datasets", "files"}:
        raise UserError(f"The preparation of {path} didn't finish. Run prepare_memmap.py again.")
    return manifest


def _files_of(manifest: dict[str, Any], split: str) -> dict[str, str]:
    adopted = manifest.get("adopted", {}).get(split)
    return file_names(split) | ({"data": adopted["path"]} if adopted else {})


def _notes(path: Path, manifest: dict[str, Any]) -> dict[str, dict[str, Path]]:
    files = {Path(name).name: path / name for name in _records(manifest)}
    notes: dict[str, dict[str, Path]] = {split: {} for split in SUFFIXES}
    for (split, suffix), (part, ending) in itertools.product(SUFFIXES.items(), (("metas", "jsonl"), ("info", "json"))):
        name = Path(manifest.get("fixed_width", {}).get(f"{split}_{part}_filename", f"{part}_{suffix}.{ending}")).name
        notes[split] |= {part: files[name]} if name in files else {}
    return notes


def _shard_names(manifest: dict[str, Any]) -> list[str]:
    return [name for split in SUFFIXES for name in _files_of(manifest, split).values()]


def _records(manifest: dict[str, Any]) -> dict[str, Any]:
    """Size and checksum by name. `files` are ours; adopted ones are the user's, and are never deleted."""
    return (
        manifest["files"]
        | manifest.get("sources", {})
        | {record["path"]: record for record in manifest.get("adopted", {}).values()}
    )


def _require_size(file: Path, size: int) -> None:
    if not file.exists() or file.stat().st_size != size:
        raise UserError(f"{file} is missing or isn't {size:,} bytes long. Copy or prepare it again.")


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]
