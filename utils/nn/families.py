"""The file that says which kind of model a folder holds, when it isn't a GPT."""

from pathlib import Path
from typing import Any, Literal

from utils.errors import UserError
from utils.files import read_json, write_json

_FORMAT, _CARD = 1, "nanopref.json"
Family = Literal["gpt", "foveated", "image-text", "decision"]
_TOOLS = {
    "gpt": "train_pretrain.py, train_dpo.py, sample.py, evaluate.py or export.py",
    "foveated": "train_vlm.py or sample.py",
    "image-text": "train_vlm.py or sample.py",
    "decision": "train_decision.py or evaluate.py",
}


def write_card(folder: Path, family: Family, settings: dict[str, Any]) -> None:
    write_json(folder / _CARD, {"format": _FORMAT, "family": family, "settings": settings})


def read_card(folder: Path) -> dict[str, Any]:
    """Its settings; none for a folder that we didn't write."""
    return read_json(folder / _CARD, _FORMAT)["settings"] if (folder / _CARD).exists() else {}


def family_of(path: Path) -> Family:
    if (path / _CARD).exists():
        return read_json(path / _CARD, _FORMAT)["family"]
    is_public = (path / "config.json").exists() and "vision_config" in read_json(path / "config.json")
    return "image-text" if is_public else "gpt"


def require_family(path: Path, *wanted: Family) -> Family:
    if (family := family_of(path)) not in wanted:
        raise UserError(f"{path} holds a model of the {family} family. Use it with {_TOOLS[family]}.")
    return family
