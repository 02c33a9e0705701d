"""A stored vision-language model's answers: for sample.py, and in a run's report, with where each glance looked."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import funcy
import numpy as np
import torch
from matplotlib.figure import Figure

from ..data.processor import Processor
from ..data.samples import Job, Sample, sample_id
from ..errors import UserError, at
from ..files import fingerprint
from ..layouts.layout import Prompt, Request
from ..layouts.text import Text
from ..nn.generation import Sampler, Sampling, published_sampling
from ..nn.layers import rounded
from ..pages.figures import png
from ..pages.report import Cell, Section, answer_of_log, logged_rows, training_warnings, write_page
from ..settings import Config
from .adapted import AdaptedCollator
from .examples import Scenes
from .foveated import Foveated, FoveatedCollator, Glances
from .scenes import Image, Media, Scene, as_turns, take_media
from .storage import open_vision_model

_MAX_NEW_TOKENS = 256
_N_SCENES = 6
_N_GLANCES = 4
_MAX_TOKENS = 32
_SIDE = 160


def with_media(prompts: Sequence[Prompt], image: str | None, video: str | None, folder: Path) -> list[Prompt]:
    """Give each prompt a field `images` or `video` with whole paths: the settings', or its own, from `folder`."""
    stated = [Media(name) for name in (image, video) if name]
    placed = []
    for prompt in prompts:
        fields = prompt.fields | {"file_name": prompt.file_name}
        with at(prompt.origin):
            own = take_media(fields, folder)
            if len(stated) + bool(own) > 1:
                raise UserError("it has more than one of --image, --video and a file of its own. Keep one.")
        if own and prompt.is_from_text:  # as in training, that is the answer
            fields["caption"] = prompt.text
            prompt = prompt._replace(text="")
        paths = [str(Path(one.file).absolute()) for one in own or stated]
        is_video = len(paths) == 1 and Media(paths[0]).is_video
        placed.append(prompt._replace(fields=fields | ({"video": paths[0]} if is_video else {"images": paths})))
    return placed


class Answerer:
    def __init__(self, path: Path, device: torch.device, dtype: str) -> None:
        opened = open_vision_model(path, Config(checkpoint=str(path), seed=0))
        self.model, self.collator, self.hash_weights = opened.model, opened.collator, opened.hash_weights
        self._caption_prompt = opened.caption_prompt
        self._dtype = getattr(torch, dtype)
        if read := opened.weight_of:
            weights = {
                name: rounded(read(name, weight.shape), self._dtype).float()
                for name, weight in self.model.named_parameters()
            }
            self.model.load_state_dict(weights, assign=True)
        self.model.to(device).float().eval()
        self.source, self._device = {"sampled_from": str(path.resolve())}, device
        self._autocast = partial(torch.autocast, device.type, self._dtype, enabled=dtype != "float32")

    @property
    def published_sampling(self) -> dict[str, Any]:
        is_public = isinstance(self.collator, AdaptedCollator)
        return published_sampling(self.model.tuned.generation_config.to_diff_dict()) if is_public else {}  # type: ignore[operator,union-attr]

    def requests(self, prompts: Sequence[Prompt], say: Callable[[str], None]) -> list[tuple[Scene, Sample]]:
        """Each scene with the fields of its samples."""
        scenes = []
        for prompt in prompts:
            with at(prompt.origin):
                if prompt.context:
                    raise UserError("only an audio model takes an audio context. Leave it out.")
                media = take_media(dict(prompt.fields), Path())
                text = prompt.text or (self._caption_prompt if media else "")
                if not text or not any(turn["role"] == "user" for turn in as_turns(text, "user")):
                    raise UserError("it has no question. Ask one, such as --prompt='What is shown?'.")
                scenes.append(Scene(media, as_turns(text, "user"), []))
                self.collator.encode(scenes[-1])
        if not any(scene.media for scene in scenes):
            say("warning: no prompt has an image or video. Give --image or --video, or a field of that name")
        if n_captions := sum(prompt.is_from_text and not prompt.text for prompt in prompts):
            say(
                f"note: the 'text' of {n_captions:,} rows is a caption, so they are asked {self._caption_prompt!r}. "
                "If it is their question, name that column 'prompt'"
            )
        return list(
            zip(scenes, (one.fields | {"prompt": one.text or self._caption_prompt} for one in prompts), strict=True)
        )

    def fingerprint(self, requests: Sequence[tuple[Scene, Sample]]) -> str:
        return fingerprint([[scene.prompt, [one.checksum() for one in scene.media]] for scene, _ in requests])

    def sample(
        self,
        requests: Sequence[tuple[Scene, Sample]],
        jobs: Sequence[Job],
        sampling: Sampling,
        seed: int,
        batch_size: int,
        folder: Path,
    ) -> list[Sample]:
        """As LoadedModel.sample. An answer has no file to put into `folder`."""
        answers = []
        for batch in funcy.chunks(batch_size, jobs):
            answers += self.answer([requests[i][0] for i, _ in batch], [[seed, *job] for job in batch], sampling)
        return [
            requests[i][1] | {"id": sample_id(i, k), "text": text, "is_cut": is_cut}
            for (i, k), (text, is_cut) in zip(jobs, answers, strict=True)
        ]

    @torch.no_grad()
    def answer(self, scenes: Sequence[Scene], seeds: Sequence[list[int]], sampling: Sampling) -> list[tuple[str, bool]]:
        """Each answer, and whether a limit cut it off."""
        limit = sampling.max_new_tokens or _MAX_NEW_TOKENS
        if isinstance(self.collator, AdaptedCollator):
            return [self._adapted_answer(*job, sampling, limit) for job in zip(scenes, seeds, strict=True)]
        assert isinstance(self.collator, FoveatedCollator) and isinstance(self.model, Foveated)
        llm, tokenizer = self.model.llm, self.collator.tokenizer
        prompts, glances = self.glance(scenes)
        hidden = partial(llm.hidden, seen=glances.tokens)
        seeing = SimpleNamespace(config=llm.config, head=llm.head, hidden=hidden)
        requests = [Request(prompt, [], seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        sampler = Sampler(seeing, Text(llm.config, Processor(tokenizer)), self._dtype)
        results = sampler.generate(requests, replace(sampling, max_new_tokens=limit))
        texts = [tokenizer.decode_continuation(i for i in ids[:, 0] if i not in tokenizer.ends) for ids in results]
        return [(text.strip(), int(ids[-1, 0]) not in tokenizer.ends) for text, ids in zip(texts, results, strict=True)]

    @torch.no_grad()
    def glance(self, scenes: Sequence[Scene]) -> tuple[list[list[int]], Glances]:
        """The foveated model's prompts, with their slots, and what it saw for them."""
        assert isinstance(self.collator, FoveatedCollator) and isinstance(self.model, Foveated)
        encoded = [self.collator.encode(scene._replace(sides=[])) for scene in scenes]
        batch = self.collator.collate(encoded, range(len(encoded)), "val").to(self._device)
        with self._autocast():
            return [scene.prompt for scene in self.collator.place(encoded)[0]], self.model.glance(batch)  # type: ignore[arg-type]

    def _adapted_answer(self, scene: Scene, seed: list[int], sampling: Sampling, limit: int) -> tuple[str, bool]:
        assert isinstance(self.collator, AdaptedCollator)
        inputs, tuned = self.collator.inputs(scene._replace(sides=[]))[0].to(self._device), self.model.tuned
        draws = {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
        options = {"do_sample": True, **draws} if sampling.temperature else {"do_sample": False}
        penalty = {"repetition_penalty": sampling.repetition_penalty}
        torch.manual_seed(int(fingerprint(seed)[:15], 16))
        with self._autocast():
            ids = tuned.generate(**inputs, **options, **penalty, max_new_tokens=limit)  # type: ignore[operator,union-attr]
        ids, tokenizer = ids[0, inputs["input_ids"].shape[1] :].tolist(), self.collator.processor.tokenizer
        is_cut = len(ids) == limit and ids[-1] not in tokenizer.added_tokens_decoder
        return tokenizer.decode(ids, skip_special_tokens=True).strip(), is_cut


def write_vision_report(folder: Path, examples: Scenes) -> None:
    answerer = Answerer(folder / "model", torch.device("cpu"), "float32")  # the trained one fills the GPU
    rows = []
    for scene in map(examples.scene, _some(len(examples), _N_SCENES)):
        answer = answerer.answer([scene], [[0]], Sampling(temperature=0, max_new_tokens=_MAX_TOKENS))[0][0]
        texts = [scene.prompt[-1]["content"], scene.sides[-1][0]["content"], answer]
        rows.append([*({"text": text} for text in texts), _frames(answerer, scene)])
    note = f"Greedy answers on {examples.split} rows."
    if isinstance(answerer.model, Foveated):
        note += " Yellow marks the last encoder layer's attention: the static query's first, then that of each glance."
    section = Section("Answers", note, ["Prompt", "Given", "The model", "Frames"], rows)
    logged = logged_rows(folder)
    write_page(folder, answer_of_log(logged, _commands(folder)), training_warnings(logged), [section])


def _commands(folder: Path) -> str:
    samples = folder / "samples"
    sample = ["python", "sample.py", f"--checkpoint={folder}", "--prompts=HELD_OUT.jsonl", f"--out_dir={samples}"]
    rank = ["python", "rank.py", f"--samples={samples}", "--reward=YOUR_REWARD.py:score"]
    return f"{shlex.join([*sample, '--num_samples=4'])}\n{shlex.join(rank)}\n# and both again for the starting model"


def _frames(answerer: Answerer, scene: Scene) -> Cell:
    frames = answerer.collator.framing.frames(scene.media, lambda image: image.resize((_SIDE, _SIDE)))
    if not frames:
        return {"text": ""}
    if not isinstance(answerer.model, Foveated):
        return _strip([(f"frame {i + 1}", frames[i], None) for i in _some(len(frames), _N_GLANCES)])
    glances = answerer.glance([scene])[1]
    attention = glances.attention.flatten(0, 1)
    per_frame = glances.attention.shape[1]
    shown = [(f"glance {i + 1}", frames[i // per_frame], attention[i]) for i in _some(len(attention), _N_GLANCES)]
    return _strip([("static", frames[0], glances.coarse_attention[0, 0]), *shown])


def _some(n: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, n - 1, most).astype(int))


def _strip(panels: Sequence[tuple[str, Image, torch.Tensor | None]]) -> Cell:
    figure = Figure((1.2 * len(panels), 1.35))
    figure.subplots_adjust(0, 0, 1, 0.87, wspace=0.03)
    for axes, (title, frame, attention) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.imshow(frame if attention is None else frame.convert("L"), "gray", extent=(0, 1, 0, 1))
        if attention is not None:
            heat = attention.view(round(len(attention) ** 0.5), -1).numpy()
            axes.imshow(heat, "inferno", alpha=0.6, vmin=0, extent=(0, 1, 0, 1), interpolation="bilinear")
        axes.set_title(title, fontsize=8, pad=2)
        axes.set_axis_off()
    return {"image": png(figure)}
