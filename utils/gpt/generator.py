"""`nanopref.load`: a stored GPT for use from a program, with the settings and the results of sample.py."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import funcy
import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from utils.data.contexts import Context
from utils.errors import UserError
from utils.gpt.loaded_model import LoadedModel
from utils.gpt.prompter import pause, with_audio
from utils.nn.drafts import Request
from utils.nn.families import require_family
from utils.nn.model_files import find_model
from utils.nn.sampling import Sampling
from utils.prepare.prompts import Prompt, given_prompts, with_fields
from utils.train.parallel import pick_dtype
from utils.train.ranks import pick_device

_Text = str | Sequence[dict[str, Any]]  # or a conversation


class _Settings(BaseModel, extra="forbid", allow_inf_nan=False):
    """sample.py explains them."""

    chat: bool | None = None
    num_samples: PositiveInt = 1
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    coarse_temperature: NonNegativeFloat | None = None
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: PositiveFloat | None = None
    guidance_scale: NonNegativeFloat = 1.0
    seed: NonNegativeInt = 1337
    cut_prompts: bool = False
    by_sentence: bool | None = None
    speaker: str | int | None = None
    reference_text: str | None = None
    batch_size: PositiveInt = 32


class _Sample(dict[str, Any]):
    """A row of samples.jsonl, whose fields are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def load(
    checkpoint: str | os.PathLike[str],
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    speech_format: str | None = None,
    decoder: str | None = None,
) -> "Generator":
    """From a run, a model folder, a .pt file or a hub id."""
    if dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise UserError(f"dtype={dtype!r} is unknown. Give 'auto', 'float32', 'bfloat16' or 'float16'.")
    path, place = find_model(os.fspath(checkpoint), "checkpoint"), pick_device(device)
    require_family(path, "gpt")
    return Generator(LoadedModel(path, place, pick_dtype(dtype, place), speech_format=speech_format, decoder=decoder))


class Generator:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.sample_rate = model.codec.sample_rate if model.codec else None

    def generate(self, prompt: _Text | Iterable[_Text], **settings: Any) -> list[dict[str, Any]]:
        """`num_samples` of each prompt, in order. Each has `text`, or `audio` and `sample_rate`."""
        prompts, requests, chosen = self._read(_as_list(prompt), settings)
        jobs = list(itertools.product(range(len(prompts)), range(chosen.num_samples)))
        samples = self._model.sample(prompts, requests, jobs, self._sampling(chosen), chosen.seed, chosen.batch_size)
        return funcy.lmap(_Sample, with_audio(samples, self._model.codec))

    def stream(self, prompt: _Text, **settings: Any) -> Iterator[str] | Iterator[np.ndarray]:
        """The one sample that `generate` would give, in pieces as it is made: strings, or sound at `sample_rate`."""
        _, requests, chosen = self._read(_as_list(prompt), settings)
        if len(requests) * chosen.num_samples != 1:
            raise UserError("stream makes one sample of one prompt. Use generate for more.")
        if self._model.config.audio_streams and not self._model.codec:
            raise UserError(f"{self._model.path} has no codec, so it has no sound to stream. Use generate.")
        sentences = self._model.draw(requests[0], self._sampling(chosen), chosen.seed)
        return self._sound(sentences, requests[0]) if self._model.codec else self._text(next(sentences))

    def _read(self, texts: list[_Text], settings: dict[str, Any]) -> tuple[list[Prompt], list[Request], _Settings]:
        try:
            chosen = _Settings(**funcy.omit(settings, Context._fields))
        except ValidationError as error:
            fault = error.errors()[0]
            names = ", ".join([*_Settings.model_fields, *Context._fields])
            raise UserError(
                f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}. The settings are {names}."
            ) from None
        for name in ("reference_audio", "original_audio", "continue_from", "infill_audio"):
            if not isinstance(settings.get(name), str | os.PathLike | None):
                raise UserError(f"{name} is the path of a recording. Write the sound to a file, and give that.")
        self._sampling(chosen).check(self._model.config)
        if not self._model.processor.speech_format and (chosen.speaker, chosen.reference_text) != (None, None):
            raise UserError("speaker and reference_text are for CSM, or a model with a speech_format. Leave them out.")
        prompts = with_fields(given_prompts(texts, chosen.chat, Context.of(settings, Path())), settings)
        return prompts, self._model.requests(prompts, warnings.warn, chosen.cut_prompts, chosen.by_sentence), chosen

    def _sampling(self, chosen: _Settings) -> Sampling:
        return Sampling.of(vars(chosen), self._model.published_sampling)

    def _sound(self, sentences: Iterator[Iterator[np.ndarray]], request: Request) -> Iterator[np.ndarray]:
        codec, given = self._model.codec, request.given
        assert codec
        if self._model.processor.flattened:
            sentences = (self._model.processor.codes_in(int(ids[0, 0]) for ids in own) for own in sentences)
        has_spoken = False
        for frames in sentences:
            if (first := next(frames, None)) is None:
                continue
            if has_spoken:
                yield pause(codec)
            frames, has_spoken = itertools.chain([first], frames), True
            yield from codec.decode_stream(itertools.chain([given.before], frames, [given.after]) if given else frames)
        if not has_spoken:
            yield pause(codec)

    def _text(self, pieces: Iterator[np.ndarray]) -> Iterator[str]:
        tokenizer, ids = self._model.tokenizer, list[int]()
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
