"""Open either kind of model, to train or to sample, and write it back. docs/formats.md describes the folders."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import torch
from torch import Tensor, nn

from ..errors import UserError, require
from ..files import fingerprint, read_json
from ..gpt import GPT
from ..gpt.storage import new_parameters, open_model, write_model
from ..hub import is_hub_id, load_from_transformers, transformers_folder
from ..model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    find_model,
    hash_weights,
    list_tensors,
    read_card,
    read_tensors,
    require_family,
    save_tensors,
    weight_files,
    write_card,
)
from ..nn.lora import Adapter, settle_adapter, stored_name
from ..settings import Config
from ..train.task import WeightOf
from .adapted import MODEL_TYPES, Adapted, AdaptedCollator
from .encoder import EncoderConfig, dinov2_weight
from .examples import Collator
from .foveated import Foveated, FoveatedCollator, FoveatedConfig
from .scenes import Framing

_LEAST_BLOCK_SIZE = 2048  # beside a language model of our own, which states no limit
_PIXELS = {"max_pixels_single": 512 * 512, "max_pixels_sequence": 256 * 256}
_ONLY_FOVEATED = [field.name for field in fields(FoveatedConfig)]
_ONLY_FOVEATED += ["dino", "llm", "image_size", "lambda_coarse", "freeze_dino", "freeze_llm", "tuned_parts"]
_ONLY_FOVEATED += ["lr_connector", "lr_dino", "lr_llm"]
_LORA = ["lora_r", "lora_alpha", "lora_targets"]
_ONLY_ADAPTED = [*_LORA, "lora_dropout", *_PIXELS]


@dataclass(frozen=True)
class Opened:
    model: Foveated | Adapted
    collator: Collator
    blocks: list[nn.Module]
    settings: dict[str, Any]  # all that decides its outputs, besides the weights
    caption_prompt: str  # empty if a model that is only to answer has none
    hash_weights: Callable[[], str]
    weight_of: WeightOf | None
    write: Callable[[Path, Mapping[str, Tensor]], None]
    read: Callable[[Path], WeightOf]


def open_vision_model(path: Path | None, config: Config) -> Opened:
    """A setting that the user hasn't given is the stored model's."""
    as_parts = "To start a foveated one from a language model or a DINOv2, give that as --llm or --dino."
    if path is None or require_family(path, "foveated", "image-text", if_plain=as_parts) == "foveated":
        config.refuse(_ONLY_ADAPTED, "the model is foveated; LoRA is for a public model as preload_checkpoint")
        return _open_foveated(path, config)
    config.refuse(_ONLY_FOVEATED, "the preloaded model isn't foveated")
    return _open_adapted(path, config)


def _open_foveated(path: Path | None, config: Config) -> Opened:
    card = read_card(path, ["encoder", *funcy.without(asdict(FoveatedConfig()), "tracking")]) if path else {}
    own = FoveatedConfig(**config.over(card, asdict(FoveatedConfig())))
    if own.tracking:
        config.refuse(["deep_query"], "with tracking, a glance reads the encoder's output")
    if own.coarse_only and config.get("lambda_coarse"):
        raise UserError("A coarse_only model has one pass, so lambda_coarse would count it twice. Leave it out.")
    if path:
        config.refuse(["dino", "llm"], "the preloaded model brings its own")
        encoder, stored = EncoderConfig(**card["encoder"]), open_model(path / "llm")
        for name, value in {"image_size": encoder.image_size, "query_dim": card["query_dim"]}.items():
            if name in config.given and config[name] != value:
                raise UserError(f"{name}={config[name]}, but the preloaded model has {value}. Leave the setting out.")
    else:
        dino = transformers_folder(config.dino, "dino")
        encoder = EncoderConfig.of_dinov2(dino, config.image_size)
        stored = open_model(find_model(config.llm, "llm")).merged()
    if stored.config.audio_streams or not stored.processor.tokenizer:
        raise UserError(f"{stored.path} is no text model with a tokenizer. Try --llm=HuggingFaceTB/SmolLM2-135M.")
    context = stored.config.max_position_embeddings or max(stored.config.block_size, _LEAST_BLOCK_SIZE)
    framing = Framing(**config.over(card, asdict(Framing())))
    block_size = config.get("block_size") or card.get("block_size", context)
    llm_config = replace(stored.config, block_size=block_size, dropout=0.0)
    with torch.device("meta"):
        model = Foveated(own, encoder, GPT(llm_config))
    new_parameters(model.llm, stored, strict=True, say=print)
    settings = {**asdict(own), **asdict(framing), "block_size": block_size, "encoder": asdict(encoder)}

    def new_weight(name: str, shape: torch.Size) -> Tensor:
        part, _, rest = name.partition(".")
        if part == "connector":
            draws = torch.Generator().manual_seed(zlib.crc32(f"{config.seed} {name}".encode()))
            return torch.zeros(shape) if len(shape) == 1 else torch.randn(shape, generator=draws) / math.sqrt(shape[1])
        return stored.tensor(rest) if part == "llm" else dinov2_weight(dino, encoder, rest, shape)

    caption_prompt = config.over(card, ["caption_prompt"]).get("caption_prompt", "")

    def write(folder: Path, weights: Mapping[str, Tensor]) -> None:
        write_card(folder, "foveated", settings | {"caption_prompt": caption_prompt})
        save_tensors(
            {name: weight for name, weight in weights.items() if not name.startswith("llm.")}, folder / WEIGHTS
        )
        (folder / "llm").mkdir()
        llm = {name.removeprefix("llm."): weight for name, weight in weights.items() if name.startswith("llm.")}
        write_model(folder / "llm", llm, llm_config, stored.processor, None, None)

    return Opened(
        model=model,
        collator=FoveatedCollator(
            framing, block_size, stored.processor.tokenizer, encoder.image_size, own.replicate_image_frames
        ),
        blocks=[*model.dino.layers, *model.llm.layers],
        settings=settings | {"llm": llm_config.essentials(), "tokenizer": stored.processor.fingerprint},
        caption_prompt=caption_prompt,
        hash_weights=lambda: fingerprint(
            [hash_weights(path or dino), hash_weights(stored.path), None if path else config.seed]
        ),
        weight_of=_read_foveated(path) if path else new_weight,
        write=write,
        read=_read_foveated,
    )


def _read_foveated(folder: Path) -> WeightOf:
    own, llm = read_tensors(folder / WEIGHTS), read_tensors(folder / "llm" / WEIGHTS)
    return lambda name, shape: llm(name.removeprefix("llm."), shape) if name.startswith("llm.") else own(name, shape)


def _open_adapted(path: Path, config: Config) -> Opened:
    card, is_trained = read_card(path, _LORA), "preload_checkpoint" in config
    if card:
        setting = f"{path / ADAPTER_CONFIG}: base_model_name_or_path"
        base = str(read_json(path / ADAPTER_CONFIG).get("base_model_name_or_path"))
    else:
        setting = "preload_checkpoint" if is_trained else "checkpoint"
        base = config[setting]
    base = base if is_hub_id(base) else str(Path(base if card else path).resolve())
    model_config = load_from_transformers("AutoConfig", base, setting)
    if model_config.model_type not in MODEL_TYPES:
        raise UserError(f"{base} is a {model_config.model_type} model. Choose a Qwen2.5-VL or a SmolVLM (idefics3).")
    earlier = Adapter(card["lora_r"], card["lora_alpha"], tuple(card["lora_targets"])) if card else None
    adapter = config.call(settle_adapter, earlier)
    if is_trained and not adapter:
        raise UserError("A public image-text model is tuned through LoRA. Add --lora_r=16.")
    processor = _processor(base, setting, model_config)
    options = {"dtype": _stored_dtype(transformers_folder(base, setting)), "output_loading_info": True}
    tuned, loading = load_from_transformers("AutoModelForImageTextToText", base, setting, **options)
    if missing := sorted(loading["missing_keys"]):  # which transformers would draw at random
        raise UserError(f"{base} has no weights for {', '.join(missing[:4])}. Restore it from a copy.")
    pixels, framing = _PIXELS | config.over(card, _PIXELS), Framing(**config.over(card, asdict(Framing())))
    context = model_config.get_text_config().max_position_embeddings
    block_size = config.get("block_size") or card.get("block_size", context)
    settings = {**pixels, **asdict(framing), "block_size": block_size}
    if adapter:
        settings |= {"lora_r": adapter.r, "lora_alpha": adapter.alpha, "lora_targets": list(adapter.targets)}
        tuned = _with_adapter(tuned, adapter, config.get("lora_dropout", 0.0), config.seed)
        tuned.peft_config["default"].base_model_name_or_path = base
    model = Adapted(tuned)
    with torch.no_grad():
        stored = _read_adapter(path) if card else None
        for name, weight in model.named_parameters():
            if stored and weight.requires_grad:
                weight.copy_(stored(name, weight.shape))

    caption_prompt = config.over(card, ["caption_prompt"]).get("caption_prompt", "")

    def write(folder: Path, weights: Mapping[str, Tensor]) -> None:
        write_card(folder, "image-text", settings | {"caption_prompt": caption_prompt})
        tuned.peft_config["default"].save_pretrained(folder)
        save_tensors(funcy.walk_keys(_in_peft_file, dict(weights)), folder / ADAPTER_WEIGHTS)

    return Opened(
        model=model,
        collator=AdaptedCollator(framing, block_size, processor, model_config, **pixels),
        blocks=list(tuned.get_decoder().layers),
        settings=settings | {"base": base},
        caption_prompt=caption_prompt,
        hash_weights=partial(hash_weights, path),
        weight_of=None,
        write=write,
        read=_read_adapter,
    )


def _stored_dtype(folder: Path) -> torch.dtype:
    """Loaded in that, weights are views of their files, and take no memory. The config's own dtype may be narrower."""
    tensors = (stored for file in weight_files(folder) for stored in list_tensors(file).values())
    dtypes = {stored.read().dtype for stored in tensors}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def _with_adapter(model: Any, adapter: Adapter, dropout: float, seed: int) -> Any:
    peft = require("peft", "LoRA")
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    pattern = rf"{decoder}\..*\.({'|'.join(adapter.targets)})"  # the vision tower has layers of the same names
    torch.manual_seed(seed)  # every rank must draw the same start
    settings = peft.LoraConfig(r=adapter.r, lora_alpha=adapter.alpha, lora_dropout=dropout, target_modules=pattern)
    return peft.get_peft_model(model, settings)


def _in_peft_file(name: str) -> str:
    return stored_name(name).removeprefix("tuned.")


def _read_adapter(folder: Path) -> WeightOf:
    read = read_tensors(folder / ADAPTER_WEIGHTS)
    return lambda name, shape: read(_in_peft_file(name), shape)


def _processor(name: str, setting: str, model_config: Any) -> Any:
    """The model's own, less its part for video, which needs torchvision: we pass frames as images."""
    own = require("transformers", setting).PROCESSOR_MAPPING[type(model_config)]
    without_video = type(
        own.__name__, (own,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
    )
    try:
        processor = without_video.from_pretrained(transformers_folder(name, setting), trust_remote_code=False)  # type: ignore[attr-defined]
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{name} has no whole processor ({str(error).splitlines()[0]:.200}). Save it again.") from None
    if not processor.chat_template:
        raise UserError(f"{name} has no chat template. Restore its chat_template file, or choose an Instruct model.")
    # Without its files, transformers makes a tokenizer that knows no words.
    if processor.tokenizer.get_vocab().keys() <= processor.tokenizer.get_added_vocab().keys():
        raise UserError(f"{name} has no tokenizer. Restore its tokenizer.json.")
    return processor
