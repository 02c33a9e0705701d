"""Names that existing config files hold, besides the trainers' own settings, and what each does here."""

import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import funcy
from torch import Tensor

from ..data.batch import Streams
from ..data.folder import Data
from ..data.lengths import LENGTH_NAMES
from ..errors import UserError, as_typed
from ..settings import Config, Count, Positive, Whole
from . import GPTConfig
from .architecture import SHAPE_NAMES

# name -> the setting that it spells, and that setting's value for False and for True
_SPELLINGS = {
    "do_ipo": ("loss_type", "sigmoid", "ipo"),
    "local_shuffle_data": ("shuffle_data", False, True),
    "model_as_bfloat16": ("dtype", "auto", "bfloat16"),
}
_NO_EFFECT = ("attention_type", "is_finetune", "suppress_compile_warnings", "t_memmap", "checkpoint_save_old_format")
_ONE_VALUE: dict[str, Any] = (
    dict.fromkeys(("use_rotary_pos_emb", "mask_padding"), True)
    | dict.fromkeys(("layer_init", "use_mmbert", "use_vae_input", "use_hoot", "use_ditto"), False)
    | {"output_paradigm": "gpt", "output_distribution": "semantic"}
)
PRETRAINING_ONLY = ("allow_artist", "allow_cover", "infill_augment", "dropout_semantic", "suppress_text", "pack")
_FIXED_WIDTH: dict[str, Any] = (
    {f"{split}{part}_filename": str for split in ("train", "val") for part in ("", "_metas", "_info")}
    | {"tokenizer_filename": str, "prompt_field": str | None, "loss_start_field": str | None}
    | {"t_data_memmap": Count, "filler_id": Whole | None, "data_coarse_n_codebooks": Whole, "pairs": bool}
)
_SIZES = ("text_vocab_size", "semantic_vocab_size", "coarse_vocab_size", "text_pad_token")
_RATES = ("semantic_rate_hz", "coarse_rate_hz")

LEGACY_SETTINGS: dict[str, Any] = (
    SHAPE_NAMES
    | _FIXED_WIDTH
    | dict.fromkeys(_SPELLINGS, bool)
    | dict.fromkeys((*_NO_EFFECT, *_ONE_VALUE, *PRETRAINING_ONLY), bool | int | float | str | None)
    | dict.fromkeys(_SIZES, Count)
    | dict.fromkeys(_RATES, Positive)
    | {"custom_seed_offset": Whole}
)
_THEIR_OWN = {*_SPELLINGS, *_NO_EFFECT, *_ONE_VALUE, *_SIZES, "coarse_rate_hz", "custom_seed_offset"}  # no script's
# These are the user's to choose, or follow from the data and the model.
_NOT_DEFAULTS = ("data_dir", "preload_checkpoint", "out_dir", "wandb_run_name", *LENGTH_NAMES, *Streams.__annotations__)


def apply_legacy_settings(config: Config) -> None:
    first_file = next(iter(config.files.values()), ())
    if _THEIR_OWN & set(first_file):  # with none of ours before it
        config.fill(funcy.omit(_full_size_values(config.script.name), _NOT_DEFAULTS))
    for name, (setting, *values) in _SPELLINGS.items():
        # Of two spellings, the later one counts.
        if name in config and setting in config and setting not in config.given[config.given.index(name) :]:
            config.give(setting, values[config[name]])
    if config.get("custom_seed_offset"):
        config.give("seed", config.seed + config.custom_seed_offset)
    _require_supported(config)


def architecture_of(model_args: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The fields of GPTConfig, from a checkpoint whose `model_args` may have these config files' names."""
    if not _THEIR_OWN & model_args.keys() and model_args.keys() >= {"n_embd", "d_mlp"}:
        return dict(model_args)
    _require_supported(model_args)
    values = (
        funcy.project(_full_size_values("train_pretrain.py"), SHAPE_NAMES) if _THEIR_OWN & model_args.keys() else {}
    )
    values |= funcy.omit(dict(model_args), LEGACY_SETTINGS.keys() - SHAPE_NAMES.keys())
    if "block_size" not in model_args and values.keys() >= {"t_text", "t_audio"}:
        values["block_size"] = values["t_text"] + values["t_audio"]
    if (gate := weights.get("layers.0.mlp.gate_proj.weight")) is not None:
        values = dict(zip(("d_mlp", "n_embd"), gate.shape, strict=True)) | funcy.select_values(funcy.notnone, values)
    return values | {"n_kv_head": model_args.get("n_kv_head") or values.get("n_head")}


def _full_size_values(script: str) -> dict[str, Any]:
    """The defaults that such files were written against."""
    name = "dpo_music.py" if script == "train_dpo.py" else "pretrain_music.py"
    values = runpy.run_path(str(Path(__file__).resolve().parents[2] / "config" / name))
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _require_supported(settings: Mapping[str, Any]) -> None:
    for name, value in _ONE_VALUE.items():
        if settings.get(name, value) != value:
            raise UserError(f"{name}={settings[name]} is unsupported. Leave it out, or set it to {value}.")


def check_legacy_settings(config: Config, model: GPTConfig, data: Data | None, say: Callable[[str], None]) -> None:
    def padded(n_ids: int) -> int:
        return math.ceil(n_ids / 64) * 64

    n_text = model.text_codebook_size
    actual: dict[str, list[Any]] = {
        "text_vocab_size": [padded(n_text), padded(n_text + 1)],  # theirs has room for a pad token, which we never use
        "text_pad_token": [n_text],
        "semantic_vocab_size": [padded(model.semantic_codebook_size + 2)],
        "coarse_vocab_size": [padded(model.coarse_codebook_size + 2)],
    }
    if data:
        actual |= {name: [value] for name, value in data.fixed_width.items() if value is not None or "loss" in name}
        actual |= {"data_coarse_n_codebooks": [data.streams["coarse_n_codebooks"]], "pairs": [data.kind == "pairs"]}
        actual |= dict.fromkeys(_RATES if data.frame_rate else (), [data.frame_rate])  # noqa: RUF024
    for name, values in actual.items():
        if config.get(name, values[0]) not in values:
            raise UserError(f"{name}={config[name]}, but the data and the model have {values[0]}. Correct the setting.")
    unused = [*_NO_EFFECT, *(name for name in (*_FIXED_WIDTH, *_RATES) if name not in actual)]
    unused += [name for name, (setting, *_) in _SPELLINGS.items() if setting not in config]
    unused += [] if model.audio_streams else ["semantic_codebook_weight", "last_codebook_weight"]
    if given := [name for name in unused if name in config.given]:
        say(f"note: these settings have no effect here: {', '.join(given)}")


def refuse_unadopted(path: Path, config: Mapping[str, Any], paired: bool) -> None:
    """If `path` holds shards with no manifest, give the command that adopts them."""
    flags: dict[str, Any] = {"input": path}
    if (path / config.get("train_filename", "data_tr.bin")).is_file():
        names = [*_FIXED_WIDTH, "semantic_n_codebooks", "semantic_codebook_size", "coarse_codebook_size", _RATES[0]]
        flags |= {"data_coarse_n_codebooks": config.get("coarse_n_codebooks"), "pairs": paired or None}
        flags |= {name: config[name] for name in names if name in config}
    elif not (path / "train.bin").is_file():
        return
    command = as_typed("prepare_memmap.py", *(f"--{key}={value}" for key, value in flags.items() if value is not None))
    raise UserError(
        f"{path} holds shards with no manifest. This adopts them where they are, with no copy (if the folder is "
        f"read-only, add --out_dir and train on that):\n  {command}"
    )
