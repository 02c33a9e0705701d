"""Fetch a public model's files from the Hugging Face hub."""

import difflib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .errors import UserError, require
from .files import read_json

SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "adapter_config.json",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]

_JUDGES = {  # a reward mustn't change with an upload
    "openai/whisper-base": "e37978b90ca9030d5170a5c07aadb050351a65bb",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "facebook/audiobox-aesthetics": "9b1dd8e5df9af7216e836a98974fe3b82c56ded6",
}
_USUAL_FOLDERS = (
    *("out", "output", "run", "result", "checkpoint", "ckpt", "model", "export", "sample", "tmp", "scratch"),
    *("experiment", "corpus", "speech", "music", "prompt", "pair"),
    *("data", "dataset", "recording", "audio", "clip", "wav"),
)
_FILE_ENDING = re.compile(r".*\.(pt|pth|bin|safetensors|json|jsonl|csv|tsv|txt|parquet|wav|py)", re.IGNORECASE)

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the hub's client reads it when it is imported

# The commit of each model that this process has fetched. A resumed run fills it first, and so gets the same files.
revisions: dict[str, str] = {}


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it looks like a path that is merely missing."""
    if not re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name) or _FILE_ENDING.fullmatch(name):
        return False
    owner, _, rest = name.partition("/")
    here = [folder.name for folder in Path().iterdir() if os.path.exists(folder / rest)]
    is_misspelt = name not in _JUDGES and difflib.get_close_matches(owner, here, cutoff=0.6)
    is_usual = any(_is_a_slip_of(word, usual) for word in owner.split("_") for usual in _USUAL_FOLDERS)
    return not (Path(owner).exists() or is_misspelt or is_usual)


def _is_a_slip_of(typed: str, meant: str) -> bool:
    """The same word, with letters swapped, or with one more or less."""
    surplus, lack = Counter(typed.lower()) - Counter(meant), Counter(meant) - Counter(typed.lower())
    return surplus.total() + lack.total() <= 1


def download_weights(name: str, setting: str) -> Path:
    """With its settings. CSM's config.json names its weights, and its model.safetensors is of another format."""
    own = named_weights(download(name, SETTINGS_FILES, setting))
    return download(
        name, SETTINGS_FILES + ([own, f"{own.partition('.')[0]}-*.safetensors"] if own else _WEIGHTS), setting
    )


def named_weights(folder: Path) -> str | None:
    """The file of weights, or of their index, that a transformers config puts in place of the usual ones."""
    name = read_json(folder / "config.json").get("transformers_weights") if (folder / "config.json").is_file() else None
    return Path(name).name if name else None


def transformers_folder(name: str, setting: str) -> Path:
    folder = (
        download(name, ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"], setting)
        if is_hub_id(name)
        else Path(name)
    )
    if not (folder / "config.json").exists():
        raise UserError(
            f"{setting}={name} holds no transformers model. Give its folder, or a hub id such as owner/name."
        )
    if kernel := re.search(
        r'_implementation\w*": *(\{[^}]*)?"[^"]*/[^"]*"', json.dumps(read_json(folder / "config.json"))
    ):
        raise UserError(f"{folder / 'config.json'} names a kernel from the hub, which is code. Remove ...{kernel[0]}")
    return folder


def load_from_transformers(kind: str, name: str, setting: str, **options: Any) -> Any:
    """`kind` is one of its Auto classes. Only safetensors weights are read, and no code."""
    transformers = require("transformers", f"{setting}={name}")
    transformers.logging.set_verbosity_error()  # it would list every weight that this use leaves out
    transformers.logging.disable_progress_bar()
    folder = transformers_folder(name, setting)
    safely = {"use_safetensors": True} if "Model" in kind else {}
    try:
        return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False, **safely | options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"{setting}={name} can't be loaded as an {kind}: {str(error).splitlines()[0]:.200}") from None


def download(name: str, patterns: list[str], setting: str) -> Path:
    from huggingface_hub import snapshot_download  # comes with tokenizers, and is slow to import

    try:
        folder = Path(
            snapshot_download(name, revision=revisions.get(name) or _JUDGES.get(name), allow_patterns=patterns)
        )
    except Exception as error:  # the hub's client raises its own classes, and those of its HTTP library
        raise UserError(
            f"{setting}={name} is no folder, and can't be downloaded ({str(error).strip().splitlines()[0][:160]}). "
            "Check the name and the network, run `hf auth login` for a gated model, or give a folder that holds it."
        ) from None
    revisions[name] = folder.name
    return folder
