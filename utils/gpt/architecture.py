"""How a model's shape is settled between the settings, the data and a preloaded model."""

from dataclasses import asdict, fields, replace
from typing import Any

import funcy

from ..data.batch import Streams
from ..data.folder import Data
from ..data.lengths import LENGTH_NAMES, Needs, settle_lengths
from ..errors import UserError
from ..layouts import layout_of
from ..settings import Config, Count, Positive, Share, Whole
from . import GPTConfig

# As the delay pattern has them. Another layout states its own, in `shape_fields`.
_OF_THE_LAYOUT: dict[str, Any] = {"is_aligned": False, "turn_ids": None, "n_spare_ids": 1}
_NOT_SETTINGS = (
    "rope_scaling",
    "max_position_embeddings",
    "trained_contexts",
    "stage",
    "depth_decoder",
    *_OF_THE_LAYOUT,
)
# Any trainer accepts these names, and checks them against the data or the model.
_CHECKED_TYPES: dict[Any, Any] = {int: Count, float: Positive, int | None: Count | None}
SHAPE_NAMES: dict[str, Any] = {
    **{f.name: _CHECKED_TYPES.get(f.type, f.type) for f in fields(GPTConfig) if f.name not in _NOT_SETTINGS},
    **{f.name: Whole for f in fields(GPTConfig) if f.type is int and f.default == 0 and f.name not in _NOT_SETTINGS},
    "dropout": Share,
}
ARCHITECTURE_NAMES = (*SHAPE_NAMES, "depth_n_layer", "depth_n_head")
_STREAM_NAMES = [field.name for field in fields(Streams)]
_AUDIO_NAMES = ("t_text", "t_audio", "semantic_shift_factor", "coarse_shift_factor", "use_text_loss")
_LONGEST_WINDOW = 2048  # by default, of an imported model, whose whole context could take any amount of memory
_PER_RUN_NAMES = (*LENGTH_NAMES, "dropout", "use_text_loss")  # a preloaded model doesn't fix these


def settle_architecture(
    settings: Config,
    data_streams: dict[str, int] | None,
    needs: Needs,
    preloaded: GPTConfig | None,
    strict: bool,
    fills_block: bool = False,
) -> GPTConfig:
    """`settings` are those of ARCHITECTURE_NAMES. Those that the user hasn't given yield to the data and the model.

    A run `fills_block` if its rows are as long as block_size, whatever that is.
    """
    chosen = {name: settings[name] for name in SHAPE_NAMES if settings.get(name) is not None}
    stated = settings.stated(SHAPE_NAMES)
    if "attention_sliding_window_size" in settings.given:  # here None is a value, not "leave it to the model"
        stated["attention_sliding_window_size"] = settings["attention_sliding_window_size"]
    streams = _settle_streams(stated, data_streams, preloaded, strict)
    earlier: dict[str, int] = {}
    if preloaded:
        inherited = asdict(preloaded)
        if not preloaded.audio_streams:
            inherited = funcy.omit(inherited, [*_AUDIO_NAMES, "hears_itself"])
        for name, value in stated.items():
            if strict and name not in (*_PER_RUN_NAMES, *_STREAM_NAMES) and inherited.get(name, value) != value:
                raise UserError(
                    f"{name}={value}, but the preloaded model has {name}={inherited[name]}. Leave the setting out, "
                    "or add --preload_strict=False to keep only the weights that fit."
                )
        earlier = {name: inherited.pop(name) for name in LENGTH_NAMES if name in inherited}
        if earlier.get("t_text") == 0:  # a model that reads no prompt still reads none
            inherited["t_text"] = 0
        if streams.get("semantic_n_codebooks") and not preloaded.audio_streams:
            earlier = {}
        elif not fills_block:
            earlier["block_size"] = preloaded.context
        elif preloaded.block_size == preloaded.max_position_embeddings and not preloaded.audio_streams:
            earlier["block_size"] = min(preloaded.block_size, _LONGEST_WINDOW)
        chosen = inherited | stated | {"dropout": settings.get("dropout", 0.0)}
    values: dict[str, Any] = chosen | streams
    _settle_widths(values)
    is_fixed = bool(preloaded and preloaded.audio_streams and strict)
    _settle_depth(values, settings.get("depth_n_layer"), settings.get("depth_n_head"), is_fixed)
    if not values.get("semantic_n_codebooks") and (misplaced := next(filter(stated.get, _AUDIO_NAMES), None)):
        raise UserError(f"{misplaced} is for audio, and this data is text. Leave it out; block_size sets the length.")
    if values.keys() >= {"t_text", "t_audio"} and values.get("semantic_n_codebooks"):
        values.setdefault("block_size", values["t_text"] + values["t_audio"])
    values |= settle_lengths(values, needs, earlier, values.get("max_position_embeddings"))
    config = GPTConfig(**values)
    _check(config)
    return config


def fitted_to_rows(config: GPTConfig, data: Data) -> GPTConfig:
    """With what the data's layout decides."""
    plain = replace(config, **_OF_THE_LAYOUT, hears_itself=True)
    return replace(plain, **layout_of(plain, data.processor).shape_fields(config, Needs.of(data).prompt))


def _settle_streams(
    stated: dict[str, Any], data: dict[str, int] | None, preloaded: GPTConfig | None, strict: bool
) -> dict[str, int]:
    model = {name: getattr(preloaded, name) for name in _STREAM_NAMES} if preloaded else {}
    wanted = {name: stated[name] for name in _STREAM_NAMES if name in stated}
    if data is None:
        return model | wanted
    streams = asdict(Streams(**data))
    if not strict:
        model = {}
    elif preloaded and not preloaded.audio_streams:  # a text model can start an audio model
        model = {"text_codebook_size": preloaded.text_codebook_size}
    for source, sizes in (("the preloaded model has", model), ("the settings say", wanted)):
        for name, value in sizes.items():
            # A model may use just the first coarse streams, and may have more text ids than its tokenizer.
            fewer_streams = (
                name == "coarse_n_codebooks" and value < streams[name] and not (sizes is wanted and name in model)
            )
            n_spare = value - streams[name]
            spare_ids = (
                name == "text_codebook_size" and n_spare > 0 and (sizes is model or (n_spare < 64 and not model))
            )
            if value != streams[name] and not fewer_streams and not spare_ids:
                raise UserError(
                    f"The data has {name}={streams[name]}, but {source} {value}. Prepare the data with "
                    "--like=THE_MODEL, or correct the setting."
                )
            streams[name] = value
    return streams


def _settle_widths(values: dict[str, Any]) -> None:
    values.setdefault("n_kv_head", values["n_head"])
    values.setdefault("n_embd", values["n_head"] * values["d_head"])
    values.setdefault("d_mlp", -(-values["n_embd"] * 8 // 96) * 32)  # as many weights as a plain MLP of 4x


def _settle_depth(values: dict[str, Any], n_layer: int | None, n_head: int | None, is_fixed: bool) -> None:
    stated = {name: value for name, value in {"n_layer": n_layer, "n_head": n_head}.items() if value}
    own = values.get("depth_decoder") or {}
    if not stated.items() <= own.items():
        if is_fixed:
            raise UserError("The preloaded model has no such depth decoder. Leave out depth_n_layer and depth_n_head.")
        if not n_layer:
            raise UserError("depth_n_head would have no effect without a depth decoder. Add --depth_n_layer=2.")
        own = {"n_layer": n_layer, "n_head": n_head or max(1, values["n_head"] // 2), "d_head": values["d_head"]}
        _settle_widths(own)
        values["depth_decoder"] = own
    if own:  # it takes the place of the delays
        values.setdefault("semantic_shift_factor", 0)
        values.setdefault("coarse_shift_factor", 0)


def _check(config: GPTConfig) -> None:
    if config.n_head % config.n_kv_head:
        raise UserError(f"n_head={config.n_head} must be a multiple of n_kv_head={config.n_kv_head}. Change either.")
    if config.d_head % 2:
        raise UserError(f"d_head={config.d_head} must be even, since RoPE turns pairs of features.")
    if config.depth_decoder and (config.coarse_shift_factor or config.use_text_loss or len(config.depth_streams) < 2):
        raise UserError(
            "A depth decoder writes two or more audio streams of one frame. Give it data with coarse streams, and "
            "leave out coarse_shift_factor and use_text_loss."
        )
    if not config.audio_streams:
        return
    if config.t_text + config.t_audio > config.block_size or config.t_audio < 1:
        raise UserError(
            f"t_text={config.t_text} and t_audio={config.t_audio} don't fit in block_size={config.block_size}. "
            "Raise block_size, or lower them."
        )
    if config.max_frames < 1:
        raise UserError(
            f"The delay pattern takes {max(config.delays)} positions, which leaves none of t_audio={config.t_audio} "
            "for audio. Raise block_size, or lower semantic_shift_factor and coarse_shift_factor."
        )
