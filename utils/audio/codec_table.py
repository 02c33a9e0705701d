"""The table of codecs, and a codec in a data or model folder: codec.json, beside its kind's weights."""

from pathlib import Path
from typing import Any

import funcy
from safetensors import SafetensorError

from ..errors import UserError
from ..files import read_json
from ..hub import transformers_folder
from .codec import CODEC_FORMAT, Codec
from .mel_codec import MelCodec
from .neural_codecs import CODECS, NeuralCodec, SnacCodec
from .vocoder import VocodedCodec
from .wrapping_codecs import AlignedCodec, LevelledCodec, SemanticCodec

CODEC_KINDS: dict[str, type[Codec]] = {
    "mel": MelCodec,
    "neural": NeuralCodec,
    "snac": SnacCodec,
    "semantic": SemanticCodec,
    "aligned": AlignedCodec,
    "levelled": LevelledCodec,
    "vocoded": VocodedCodec,
}


def fetch_codec(name: str, n_streams: int) -> Codec:
    """A published one."""
    config = read_json(transformers_folder(name, "codec") / "config.json")
    if codec := funcy.some(kind.fetch(name, config, n_streams) for kind in CODEC_KINDS.values()):
        return codec
    raise UserError(f"codec={name} is a {config.get('model_type')}. Give one of {', '.join(CODECS)} or SNAC.")


def load_codec(folder: Path) -> Codec | None:
    if not (folder / "codec.json").exists():
        return None
    try:
        return _load(folder, read_json(folder / "codec.json", CODEC_FORMAT))
    except SafetensorError as error:
        weights = ", ".join(sorted(file.name for file in folder.glob("codec*.safetensors")))
        raise UserError(f"The codec's weights in {folder} ({weights}) are damaged ({error}). Restore them.") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The codec in {folder} is damaged ({error!r}). Restore its files.") from None


def _load(folder: Path, settings: dict[str, Any]) -> Codec:
    if (kind := settings["kind"]) not in CODEC_KINDS:
        raise UserError(f"{folder / 'codec.json'} names the codec {kind!r}, unknown here. Upgrade nanopref.")
    wrapped = {name: _load(folder, settings[name]) for name in ("acoustic", "inner") if name in settings}
    return CODEC_KINDS[kind].load(folder, settings | wrapped)
