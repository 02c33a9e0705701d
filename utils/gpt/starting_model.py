"""The model that a GPT trainer starts from: which weights are preloaded and which are new, and which of them train."""

import fnmatch
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.processor import Processor
from ..errors import UserError, as_typed
from ..model_files import hash_weights
from ..nn.lora import Adapter, is_adapter_weight, stored_name
from ..train.preloading import Preloaded, copy_to_node
from ..train.ranks import Ranks
from ..train.task import TaskModel
from . import GPT, GPTConfig
from .storage import StoredModel, new_parameters, open_model, write_model

_FROM_CODEC_STD = {"embeddings": 0.02, "heads": 0.1}


class Start(NamedTuple):
    """What a run preloads. Without that, all is None."""

    preloaded: Preloaded | None = None
    stored: StoredModel | None = None
    weights: str | None = None  # their fingerprint


def open_start(
    preloaded: Preloaded | None, ranks: Ranks, is_tuned: bool, *, dry_run: bool, local_cache_dir: str | None
) -> Start:
    if preloaded is None and is_tuned:
        command = as_typed("train_pretrain.py", "config/pretrain_base.py")
        raise UserError(
            f"Tuning needs a model to start from. Make one with: {command}, and give its out_dir as "
            "--preload_checkpoint."
        )
    if preloaded is None:
        return Start()
    path = preloaded.path
    weights = None if dry_run else ranks.on_main(partial(hash_weights, path))
    if local_cache_dir and weights:
        path = ranks.on_each_node(partial(copy_to_node, path, Path(local_cache_dir), weights))
    return Start(preloaded, open_model(path), weights)


def starting_model(
    architecture: GPTConfig,
    processor: Processor,
    start: Start,
    adapter: Adapter | None,
    say: Callable[[str], None],
    is_tuned: bool,
    build: Callable[[GPTConfig], GPT] = GPT,
    *,
    seed: int,
    freeze: list[str] | None,
    preload_checkpoint: str | None,
    preload_strict: bool = True,
    lora_dropout: float = 0.0,
    start_from_codec: bool | None = False,
) -> tuple[TaskModel, dict[str, Any]]:
    """Also all that decides its outputs at the start.

    A model that `is_tuned`, on pairs or rewards, has no dropout and doesn't learn a recording's prompt.
    """
    stored = start.stored
    decisive: dict[str, Any] = {"weights": start.weights, "architecture": architecture.essentials()}
    if stored and stored.adapter:
        decisive["adapter_scale"] = stored.adapter.alpha / stored.adapter.r
        stored = stored if adapter else stored.merged()
    with torch.device("meta"):
        model = build(architecture)
    if adapter:
        adapter.inject(model, 0.0 if is_tuned else lora_dropout)
    elif lora_dropout:
        raise UserError("lora_dropout has no effect without an adapter. Add --lora_r=8, or leave it out.")
    if new := new_parameters(model, stored, preload_strict, say):
        decisive["seed"] = seed
    features = _code_features(processor, architecture) if start_from_codec else {}
    if features and not any(f"heads.{stream}.weight" in new for stream in features):
        raise UserError("start_from_codec would have no effect on a preloaded model's own heads. Set it to False.")
    unscored = {"heads.text.weight"} if is_tuned and architecture.audio_streams else set()
    _choose_trained(model, new, freeze or [], unscored)
    if start.preloaded:
        start.preloaded.record["stage"] = architecture.stage
    base_model = (stored.base_model or preload_checkpoint) if stored else None
    lora = adapter and [adapter.r, adapter.alpha, *adapter.targets]
    task_model = TaskModel(
        module=model,
        blocks=model.blocks,
        weight_of=partial(starting_weight, model, stored, seed, features=features),
        write=partial(write_model, config=architecture, processor=processor, adapter=adapter, base_model=base_model),
        read=lambda folder: partial(starting_weight, model, open_model(folder), seed),
        identity={"weights": start.weights, "adapter": lora, **asdict(architecture)},
    )
    return task_model, decisive


def _code_features(processor: Processor, config: GPTConfig) -> dict[str, Tensor]:
    """For each stream that has sound, (codes, features): a code's vector, and its squared length.

    A Gaussian's log-density is linear in these two, so a head that is made of them can say "near this sound".
    """
    if (codec := processor.codec) is None:
        raise UserError("start_from_codec needs data with a codec. Leave it out.")
    features = {}
    for stream, vectors in zip(
        list(config.audio_streams)[codec.n_silent_streams :], codec.code_vectors(), strict=False
    ):
        centred = vectors.cpu() - vectors.cpu().mean(dim=0)
        scaled = centred / centred.square().sum(dim=1).mean().sqrt().clamp(min=1e-6)
        features[stream] = torch.cat([scaled, 1 - scaled.square().sum(dim=1, keepdim=True)], dim=1)
    return features


def starting_weight(
    model: GPT,
    stored: StoredModel | None,
    seed: int,
    live_name: str,
    shape: torch.Size,
    features: Mapping[str, Tensor] = {},
) -> Tensor:
    name = stored_name(live_name)
    if stored and stored.shape(name) == tuple(shape):
        return stored.tensor(name)
    # A seed for each parameter, so that any layout of ranks starts from the same model.
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if is_adapter_weight(name):  # as peft starts it
        bound = shape[1] ** -0.5
        return (
            torch.zeros(shape) if ".lora_B" in name else torch.empty(shape).uniform_(-bound, bound, generator=generator)
        )
    weight = model.initial_weight(name, shape, generator)
    kind, stream = name.split(".")[:2]
    if kind in _FROM_CODEC_STD and stream in features:
        projection = torch.randn(features[stream].shape[1], shape[1], generator=generator)
        weight[: len(features[stream])] = features[stream] @ projection * _FROM_CODEC_STD[kind]
    return weight


def _choose_trained(model: GPT, new: set[str], freeze: Sequence[str], unscored: set[str]) -> None:
    """A pattern in `freeze` matches a parameter's name, or a run of its dotted parts, with * and ? as wildcards."""
    parameters = {stored_name(name): parameter for name, parameter in model.named_parameters()}
    for name in new:  # peft has frozen them, but random weights must train
        parameters[name].requires_grad_(True)
    frozen = unscored & parameters.keys()  # DDP and FSDP abort on a parameter that gets no gradient
    for pattern in freeze:
        matches = {name for name in parameters if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matches:
            raise UserError(f"freeze: '{pattern}' matches no parameter. Try embeddings, layers.0 or mlp.*_proj.")
        frozen |= matches
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("freeze leaves nothing to train. Use narrower patterns.")
