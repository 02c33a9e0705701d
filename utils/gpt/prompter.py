"""Prompts become a sampler's requests, and the ids that it draws become samples."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch

from model import GPTConfig
from utils.audio.codec import Codec
from utils.audio.own_codes import attach_codes
from utils.audio.recordings import write_wav
from utils.data.chat import Conversation, encode_chat_prompt
from utils.data.contexts import ARTIST, NAMES, room_for
from utils.data.processor import Processor
from utils.data.sentences import in_parts
from utils.errors import UserError
from utils.files import fingerprint
from utils.nn.drafts import Request
from utils.nn.sampling import published_sampling
from utils.prepare.dialogues import takes_template
from utils.prepare.fields import MAX_TEXT
from utils.prepare.prompts import Prompt, as_chat
from utils.rewards.samples import Sample, voice_of

Job = tuple[int, int]  # a prompt's number, and a sample's
_BATCHES_IN_A_ROUND = 8  # results are saved after each round
_FRAMES_FOR_A_TOKEN = 3  # of an aligned model, with some to spare
_PAUSE_SECONDS = 0.25
_CLIPS_AT_ONCE = 256  # whose sound is in memory


class Prompter:
    def __init__(self, path: Path, config: GPTConfig, processor: Processor, device: torch.device) -> None:
        if processor.tokenizer is None:
            raise UserError(f"{path} has no tokenizer. Copy the tokenizer*.json files of its data into that folder.")
        self.path, self.config, self.processor = path, config, processor
        self.tokenizer = processor.tokenizer
        self.ends = processor.ends
        self.n_positions = config.block_size  # that a text's prompt and sample may take
        self.codec = processor.player(len(config.audio_streams))
        if processor.codec:
            processor.codec.move_to(device)

    @property
    def published_sampling(self) -> dict[str, Any]:
        """A model of our own may have an imported one's tokenizer, and none of its habits."""
        speech, config = self.processor.speech_format, self.config
        is_imported = config.max_position_embeddings and (config.turn_ids or not config.audio_streams)
        return (published_sampling(self.tokenizer.generation) if is_imported else {}) | (
            speech.sampling if speech else {}
        )

    def fingerprint(self, requests: Sequence[Request]) -> str:
        return fingerprint(
            [[r.prompt, r.given and [part.tolist() for part in r.given[:3]], *r.later_prompts] for r in requests]
        )

    def encode_prompt(self, text: str | Conversation) -> list[int]:
        """As preparation encodes it."""
        if self.config.audio_streams and not isinstance(text, str):
            raise UserError("an audio model takes plain text, not a conversation. Leave out --chat.")
        if self.config.audio_streams:
            return self.tokenizer.encode_start(str(text).strip()) if self.config.t_text else []
        ids = self.tokenizer.encode_start(text) if isinstance(text, str) else encode_chat_prompt(self.tokenizer, text)
        return ids or [self.tokenizer.end_id]

    def request(self, prompt: Prompt, may_cut: bool = False, by_sentence: bool | None = False) -> Request:
        """Check and encode a prompt. Each of its samples then needs a seed."""
        if len(str(prompt.text)) > 2 * MAX_TEXT:  # each turn has its own limit, and tokenizing takes much memory
            raise UserError(f"{prompt.origin}: its turns have over {2 * MAX_TEXT:,} characters. Shorten it.")
        is_plain_text = isinstance(prompt.text, str) and not (self.config.audio_streams or self.processor.flattened)
        if is_plain_text and takes_template(self.tokenizer, str(prompt.text), prompt.chat):
            prompt = as_chat(prompt)
        if by_sentence is None:
            by_sentence = not may_cut and self._is_read_by_sentence(prompt)
        try:
            texts = self._parts(prompt) if by_sentence else [prompt.text]
        except UserError as error:
            raise UserError(f"{prompt.origin}: {error}") from None
        first, *later = (self._request(prompt._replace(text=text), may_cut) for text in texts)
        return first._replace(later_prompts=tuple(one.prompt for one in later))

    def _parts(self, prompt: Prompt) -> list[str | Conversation]:
        room = self.n_positions if self.processor.flattened else self.config.t_text
        if not (room and isinstance(prompt.text, str)):
            raise UserError("by_sentence is for plain text, and a model that makes sound of it. Leave it out.")
        if prompt.context and not prompt.context.is_only_a_voice:
            raise UserError("by_sentence would repeat this context for each sentence. Leave one of them out.")
        if self.config.is_aligned:
            n_context = room_for(ARTIST, self.config.max_frames) if prompt.context else 0
            room = min(room, (self.config.max_frames - n_context) // _FRAMES_FOR_A_TOKEN)
        parts = in_parts(prompt.text, lambda text: len(self.encode_prompt(text)) <= room)
        return [part for part in parts if self.encode_prompt(part)] or [prompt.text]

    def _is_read_by_sentence(self, prompt: Prompt) -> bool:
        if not isinstance(prompt.text, str) or (prompt.context and not prompt.context.is_only_a_voice):
            return False
        return self.config.is_aligned or (not self.tokenizer.gives_text_back and self._is_too_long(prompt))

    def _request(self, prompt: Prompt, may_cut: bool) -> Request:
        try:
            if self.processor.speech_format:
                return self._published_request(prompt)
            if prompt.context and prompt.context.earlier_turns:
                raise UserError("earlier_turns are for CSM. Give this model a reference_audio in their place.")
            ids = self.encode_prompt(prompt.text)
            if self._is_too_long(prompt) and not may_cut:
                raise UserError(
                    f"it has {len(ids)} tokens, and the model was trained on at most t_text={self.config.t_text}. "
                    "Shorten or split it, or add --cut_prompts=True."
                )
            if self.config.is_aligned and not ids:
                raise UserError("it has nothing to say. Give it some words.")
            ids = ids[: self.config.t_text] if self.config.audio_streams else ids
            if len(ids) > self.n_positions:
                raise UserError(f"it has {len(ids)} tokens, and the model reads {self.n_positions}. Shorten it.")
            if max(ids, default=0) >= self.config.text_codebook_size:
                raise UserError(f"the model has no id {max(ids)}. Check that the tokenizer in {self.path} is its own.")
            sizes = list(self.config.audio_streams.values())
            room = self.config.max_frames if sizes else 0
            given = prompt.context.encode(self.processor.codec, sizes, room) if prompt.context else None
            if given and len(given.context) >= room:
                raise UserError(f"its context has {len(given.context)} frames, and the model holds {room}. Cut it.")
        except UserError as error:
            raise UserError(f"{prompt.origin}: {error}") from None
        return Request(ids, self.encode_prompt(""), [], given)

    def _published_request(self, prompt: Prompt) -> Request:
        """Such a prompt ends in ids that start the sound, so it is never cut."""
        if not isinstance(prompt.text, str):
            raise UserError("a speech model takes plain text, not a conversation. Leave out --chat.")
        assert self.processor.speech_format
        self.processor.speech_format.earlier_turns(prompt.context, prompt.fields)  # before any is encoded
        sizes = list(self.config.audio_streams.values())
        given = prompt.context.encode(self.processor.codec, sizes) if prompt.context else None
        codes = given.context if given else None
        ids = self.processor.recordings_prompt(prompt.text.strip(), prompt.fields, prompt.context, codes)
        room = self.config.t_text or self.n_positions
        if len(ids) > room or (given and len(given.context) >= self.config.max_frames):
            raise UserError(f"it takes {len(ids)} positions, and the model reads {room}. Shorten it, or its context.")
        return Request(ids, self.processor.recordings_prompt("", {}), [], given)

    def requests(
        self,
        prompts: Sequence[Prompt],
        say: Callable[[str], None],
        may_cut: bool = False,
        by_sentence: bool | None = False,
    ) -> list[Request]:
        requests = [self.request(prompt, may_cut, by_sentence) for prompt in prompts]
        if self.processor.speech_format:
            return requests
        if may_cut and (n_long := sum(map(self._is_too_long, prompts))):
            say(f"note: {n_long:,} prompts are cut to t_text={self.config.t_text} tokens")
        kinds = {prompt.context.kind for prompt in prompts if prompt.context}
        for name in (NAMES[kind] for kind in kinds if kind and NAMES[kind] not in self.config.trained_contexts):
            say(f"warning: {self.path} wasn't pretrained with {name}, so it may not know what to do with that context")
        if self.config.audio_streams and not (self.config.t_text or may_cut) and any(one.text for one in prompts):
            raise UserError(
                f"{self.path} was trained with no prompts (suppress_text, or t_text=0), and reads none. Leave the "
                "prompt out, or add --cut_prompts=True."
            )
        if n_cut := sum(request.given.is_cut for request in requests if request.given):
            say(f"note: of {n_cut:,} contexts the model reads only as much as its training rows had room for")
        return requests

    def as_sample(self, prompt: Prompt, request: Request, job: Job, ids: np.ndarray, limit: int | None) -> Sample:
        sample = prompt.fields | voice_of(prompt) | {"id": f"{job[0]:05d}_{job[1]:03d}", "prompt": prompt.text}
        if self.processor.speech_format:
            sample["prompt_ids"] = request.prompt
        if self.processor.flattened:
            drawn = ids[:, 0].tolist()
            codes, is_cut = [frame[0].tolist() for frame in self.processor.codes_in(drawn)], drawn[-1] not in self.ends
            n_stray_ids = len(drawn) - (not is_cut) - sum(map(len, codes))
            return sample | {"is_cut": is_cut, "ids": drawn, "codes": codes, "n_stray_ids": n_stray_ids}
        if not self.config.audio_streams:
            has_ended = int(ids[-1, 0]) in self.ends
            text = self.tokenizer.decode_continuation(ids[: len(ids) - has_ended, 0])
            return sample | {
                "is_cut": not has_ended,
                "text": text,
                "prompt_ids": request.prompt,
                "ids": ids[:, 0].tolist(),
            }
        room = self.config.max_frames - (len(request.given.context) if request.given else 0)
        sample["is_cut"] = len(ids) >= min(room, limit or room)
        if self.config.is_aligned:
            sample["token_frames"] = np.bincount(ids[:, 0].cumsum()).tolist()
        if request.given:
            context, before, after, _ = request.given
            sample |= {"context_codes": context.tolist(), "new_frames": [len(before), len(before) + len(ids)]}
            ids = np.vstack([before, ids, after])
        return sample | {"codes": ids.tolist()}

    def write_audio(self, samples: Sequence[Sample], folder: Path) -> list[Sample]:
        """Give each sample of codes a WAV file, or with no codec, a .npy file."""
        if not (self.config.audio_streams or self.codec):
            return list(samples)
        written = []
        for batch in funcy.chunks(_CLIPS_AT_ONCE, samples):
            for sample, decoded in zip(batch, with_audio(batch, self.codec), strict=True):
                name = f"{sample['id']}.{'wav' if self.codec else 'npy'}"
                if self.codec:
                    write_wav(folder / name, decoded["audio"], self.codec.sample_rate)
                    if "sentence_frames" not in sample and sample["codes"]:  # else it is no row that the model wrote
                        attach_codes(
                            folder / name, sample["codes"], sample.get("is_cut", False), self.codec.fingerprint
                        )
                else:
                    np.save(folder / name, np.array(sample["codes"]))
                written.append(sample | {"file_name": name})
        return written

    def _is_too_long(self, prompt: Prompt) -> bool:
        return bool(self.config.audio_streams) and len(self.encode_prompt(prompt.text)) > self.config.t_text


def pause(codec: Codec) -> np.ndarray:
    """Between sentences."""
    return np.zeros(round(_PAUSE_SECONDS * codec.sample_rate), np.float32)


def joined(sentences: list[Sample]) -> Sample:
    if len(sentences) == 1:
        return sentences[0]
    return funcy.omit(sentences[0], ["token_frames", "new_frames", "prompt_ids", "ids", "n_stray_ids"]) | {
        "is_cut": any(one["is_cut"] for one in sentences),
        "sentence_frames": [len(one["codes"]) for one in sentences],
        "codes": funcy.lcat(one["codes"] for one in sentences),
    }


def with_audio(samples: Sequence[Sample], codec: Codec | None) -> list[Sample]:
    """With `audio` and `sample_rate`, if there is a codec to play their codes."""
    if codec is None:
        return list(samples)
    clips = [_sentences(one) for one in samples]
    decoded = iter(codec.decode_batch(funcy.lcat(clips)))
    waves = [list(funcy.interpose(pause(codec), funcy.take(len(parts), decoded))) or [pause(codec)] for parts in clips]
    return [
        one | {"audio": np.concatenate(wave), "sample_rate": codec.sample_rate}
        for one, wave in zip(samples, waves, strict=True)
    ]


def _sentences(sample: Sample) -> list[np.ndarray]:
    """A flattened model may have written no whole frame."""
    cuts = np.cumsum(sample.get("sentence_frames", []), dtype=int)[:-1]
    return [codes for codes in np.split(np.array(sample["codes"]), cuts) if len(codes)]


def in_rounds(jobs: Sequence[Any], batch_size: int, n_ranks: int) -> list[list[list[Any]]]:
    """For each round, each rank's jobs. They are several batches, so that one can enter as soon as another ends."""
    n_rounds = math.ceil(len(jobs) / (_BATCHES_IN_A_ROUND * batch_size * n_ranks))
    share = math.ceil(len(jobs) / max(1, n_rounds * n_ranks))
    return funcy.lchunks(n_ranks, funcy.lchunks(max(1, share), list(jobs)))
