"""A stored vision-language model's answers, for sample.py and for a run's report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import funcy
import torch

from ..data.processor import Processor
from ..data.samples import Job, Sample, sample_id
from ..errors import UserError, at
from ..files import fingerprint
from ..layouts.layout import Prompt, Request
from ..layouts.text import Text
from ..nn.generation import Sampler, Sampling, published_sampling
from ..nn.layers import rounded
from ..settings import Config
from .adapted import AdaptedCollator
from .foveated import Foveated, FoveatedCollator, Glances
from .scenes import Media, Scene, as_turns, take_media
from .storage import open_vision_model

_MAX_NEW_TOKENS = 256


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
