"""`nanopref.load`: a stored GPT for use from a program, with the settings and the results of sample.py."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, get_args

import funcy
import numpy as np

from ..audio.clips import stream_sound, with_audio
from ..data.contexts import Context
from ..errors import UserError
from ..layouts.layout import Request
from ..model_files import find_model, require_family
from ..nn.generation import Sampling
from ..prepare.prompts import given_prompts, with_settings
from ..settings import Config, converted, described
from ..text.tokenizer import Tokenizer
from ..train.hardware import pick_dtype
from ..train.ranks import pick_device
from . import sampling_settings
from .loaded_model import LoadedModel, sentences_of

_Text = str | Sequence[dict[str, Any]]  # or a conversation
_NOT_PER_CALL = ("prompt", "prompts", "decoder", "speech_format", "device", "dtype", "compile", "master_", "join_")
_SETTINGS = {
    name: kind for name, kind in sampling_settings.__annotations__.items() if not name.startswith(_NOT_PER_CALL)
}


class _Sample(dict[str, Any]):
    """A row of samples.jsonl, whose fields are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def load(
    checkpoint: str | os.PathLike[str],
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto",
    speech_format: str | None = None,
    decoder: str | None = None,
) -> "Generator":
    """From a run, a model folder, a .pt file or a hub id."""
    if dtype not in (known := get_args(sampling_settings.__annotations__["dtype"])):
        raise UserError(f"dtype={dtype!r} is unknown. Give one of {', '.join(known)}.")
    path, place = find_model(os.fspath(checkpoint), "checkpoint"), pick_device(device)
    require_family(path, "gpt")
    return Generator(
        LoadedModel.open(path, place, pick_dtype(dtype, place), speech_format=speech_format, decoder=decoder)
    )


class Generator:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._codec = model.layout.player
        self.sample_rate = self._codec.sample_rate if self._codec else None

    def generate(self, prompt: _Text | Iterable[_Text] = "", **settings: Any) -> list[dict[str, Any]]:
        """`num_samples` of each prompt, in order. Each has `text`, or `audio` and `sample_rate`."""
        requests, sampling, config = self._read(_as_list(prompt), settings)
        jobs = list(itertools.product(range(len(requests)), range(config.num_samples)))
        samples = self._model.sample(requests, jobs, sampling, config.seed, config.batch_size)
        return funcy.lmap(_Sample, with_audio(samples, self._codec))

    def stream(self, prompt: _Text = "", **settings: Any) -> Iterator[str] | Iterator[np.ndarray]:
        """The one sample that `generate` would give, in pieces as it is made: strings, or sound at `sample_rate`."""
        requests, sampling, config = self._read(_as_list(prompt), settings)
        layout, sampler = self._model.layout, self._model.sampler
        if len(requests) * config.num_samples != 1:
            raise UserError("stream makes one sample of one prompt. Use generate for more.")
        if layout.holds_recordings and not self._codec:
            raise UserError(f"{self._model.path} has no codec, so it has no sound to stream. Use generate.")
        sentences = (
            layout.frames(sampler.stream(part, sampling)) for part in sentences_of(requests[0], [config.seed, 0, 0])
        )
        if not self._codec:
            return _stream_text(next(sentences), layout.tokenizer)
        if given := requests[0].given:
            sentences = (itertools.chain([given.before], frames, [given.after]) for frames in sentences)
        return stream_sound(sentences, self._codec)

    def _read(self, texts: list[_Text], settings: dict[str, Any]) -> tuple[list[Request], Sampling, Config]:
        config = Config(funcy.project(vars(sampling_settings), _SETTINGS), earlier_turns=settings.get("earlier_turns"))
        for name, value in funcy.omit(settings, ["earlier_turns"]).items():
            if name not in _SETTINGS:
                raise UserError(f"{name} is unknown. The settings are {', '.join(config)}.")
            try:
                config[name] = converted(
                    str(value) if name == "speaker" and value is not None else value, _SETTINGS[name], False
                )
            except ValueError:
                wanted = "the path of a recording" if name in Context._fields[:4] else described(_SETTINGS[name])
                raise UserError(f"{name}={value!r:.40}, and it must be {wanted}.") from None
        self._model.layout.refuse(funcy.omit(dict(config), ["cut_prompts"]))
        prompts = with_settings(given_prompts(texts), config)
        requests = self._model.layout.requests(prompts, warnings.warn, config.cut_prompts, config.by_sentence)
        return requests, Sampling.of(config, self._model.published_sampling), config


def _stream_text(pieces: Iterator[np.ndarray], tokenizer: Tokenizer) -> Iterator[str]:
    ids = list[int]()
    said = text = ""
    for piece in pieces:
        ids += [i for i in piece[:, 0] if i not in tokenizer.ends]
        text = tokenizer.decode_continuation(ids)
        if len(text) > len(said) and not text.endswith("\ufffd"):  # else the rest of a character is yet to come
            yield text[len(said) :]
            said = text
    if text != said:
        yield text[len(said) :]


def _as_list(prompt: Any) -> list[_Text]:
    if isinstance(prompt, str | dict) or not isinstance(prompt, Iterable):
        return [prompt]  # type: ignore[list-item]
    items = list(prompt)
    return [items] if items and all(isinstance(item, dict) for item in items) else items
