"""What every layout says: how a row is stored and becomes positions, and how a prompt becomes a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import funcy
import numpy as np

from ..data.batch import Row, RowShape, StoredRow, Streams
from ..data.contexts import Context, Given
from ..data.folder import Data
from ..data.processor import Processor
from ..data.samples import Sample
from ..errors import UserError, at
from ..files import fingerprint
from ..text.reading import MAX_TEXT
from ..text.sentences import in_parts
from ..text.tags import split_tags, with_tags
from ..text.template import Conversation
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..audio.codec import Codec

SPEAKER_SETTINGS = ("speaker", "reference_text")
_WHEN_OFF = {"guidance_scale": 1, "repetition_penalty": 1, "hears_itself": True, "coarse_temperature": None}


class Prompt(NamedTuple):
    origin: str
    text: str | Conversation
    fields: dict[str, Any]  # further columns, which its samples carry
    context: Context | None = None
    file_name: str | None = None  # its real recording; or what it asks about, if the model can see
    is_from_text: bool = False  # its row had no prompt, only a `text`
    chat: bool | None = None  # the setting: whether plain text goes into the chat template

    @property
    def sample_fields(self) -> Sample:
        """`reference_audio` tells the speaker reward which recording the model was to follow."""
        reference = self.context and self.context.reference_audio
        return (
            self.fields | ({"reference_audio": str(reference.resolve())} if reference else {}) | {"prompt": self.text}
        )


class Request(NamedTuple):
    """A prompt, as the sampler takes it."""

    prompt: list[int]
    blank_prompt: list[int]  # what guidance steers away from
    seed: Sequence[int] = ()  # each sample has draws of its own, so its batch doesn't matter
    given: Given | None = None  # audio to read first
    later_prompts: tuple[list[int], ...] = ()  # of a text that is read by sentence; each becomes a request of its own
    fields: Mapping[str, Any] = {}  # that its samples start with

    @property
    def n_context(self) -> int:
        return len(self.given.context) if self.given else 0


class Drafts(Protocol):
    """Samples while they are written. `rows` are places among the requests, and `steps` their draws so far."""

    n_steps: int  # the most that any can take

    def append(self, rows: np.ndarray, steps: np.ndarray, picks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the next inputs, and which rows need them."""

    def result(self, row: int, n_steps: int = ...) -> np.ndarray:
        """(new frames or tokens, streams), as far as they are whole after `n_steps`."""


class Layout(ABC):
    model_type: str | None = None  # of its equivalent in transformers
    holds_recordings = True
    says_whole_prompt = False  # so no window of a row can stand for it
    wraps_prompt = False  # in ids of a published format, which also name the speaker
    usual_settings: ClassVar[dict[str, Any]] = {}  # of a new model, in place of train_pretrain.py's defaults
    unsupported: dict[str, str]  # setting -> why

    def __init__(self, shape: RowShape, processor: Processor) -> None:
        self.shape = shape
        self.processor = processor
        self.end_id = processor.tokenizer.end_id if processor.tokenizer else 0
        self.bos_id = processor.tokenizer.bos_id if processor.tokenizer else None
        self.unsupported = {"hears_itself": "the data wasn't prepared with --align=True"}
        if not self.wraps_prompt:
            self.unsupported |= dict.fromkeys(SPEAKER_SETTINGS, "this model is no CSM, and has no speech_format")
        is_spelt = processor.tokenizer is None or processor.tokenizer.gives_text_back
        self.reads_tags = self.holds_recordings and is_spelt and not (self.says_whole_prompt or self.wraps_prompt)
        if not self.reads_tags:
            self.unsupported |= dict.fromkeys(("tags", "lyrics", "tag_dropout"), "this model writes text or speech")
        if not shape.coarse_n_codebooks:
            self.unsupported |= dict.fromkeys(("coarse_temperature", "dropout_semantic"), "there are no coarse streams")

    @staticmethod
    @abstractmethod
    def is_for(shape: RowShape, processor: Processor) -> bool: ...

    def shape_fields(self, earlier: RowShape, longest_prompt: int) -> dict[str, Any]:
        """What a model of this layout stores, to say so. `earlier` is from the settings and a preloaded model."""
        return {}

    def refuse(self, settings: Mapping[str, Any]) -> None:
        for name, reason in self.unsupported.items():
            if settings.get(name) not in (None, _WHEN_OFF.get(name, False)):
                raise UserError(f"{name}={settings[name]} can't be used, because {reason}. Leave it out.")

    @property
    def tokenizer(self) -> Tokenizer:
        if self.processor.tokenizer is None:
            raise UserError("This model has no tokenizer. Copy the tokenizer*.json files of its data into its folder.")
        return self.processor.tokenizer

    @property
    def arrangement(self) -> tuple[Any, ...]:
        """Models that agree on this can score the same batch."""
        shape = self.shape
        return type(self), shape.block_size, shape.hears_itself, shape.depth_streams, shape.scored_streams, shape.delays

    @property
    def usual_sampling(self) -> dict[str, Any]:
        return self.processor.speech_format.sampling if self.processor.speech_format else {}

    @property
    def player(self) -> "Codec | None":
        """What makes sound of its samples."""
        return self.processor.codec

    # A recording <-> a stored row.

    @property
    def stored_streams(self) -> Streams:
        return Streams(**{field.name: getattr(self.shape, field.name) for field in fields(Streams)})

    def prompt_ids(
        self, text: str, row: Mapping[str, Any], context: Context | None = None, codes: np.ndarray | None = None
    ) -> list[int]:
        """`row` has the further fields, and `codes` are those of the context."""
        return self.tokenizer.encode_start(text)

    def with_fewer_tags(self, prompt: np.ndarray, chance: float, rng: np.random.Generator) -> np.ndarray:
        """A stored prompt, with each of its tags left out at that chance."""
        tags, line = split_tags(self.tokenizer.decode_start(prompt))
        kept = [tag for tag in tags if rng.random() >= chance]
        return prompt if kept == tags else np.array(self.tokenizer.encode_start(with_tags(line, kept)), np.int64)

    def stored_row(self, prompt: list[int], context: np.ndarray, frames: np.ndarray, is_cut: bool) -> StoredRow:
        """A row that was cut is scored to just before its last frame, and so scores no end."""
        spans = np.array([[len(context), len(context) + max(1, len(frames) - is_cut)]])
        return StoredRow(0, np.vstack([context, frames]), np.array(prompt, np.int64), spans)

    def stored_prompt(self, data: Data, split: str, place: int) -> dict[str, Any]:
        """A row's `text`, and its `speaker` if the model reads one."""
        return funcy.project(data.metas[split][place], ["text", "speaker"] if self.wraps_prompt else ["text"])

    @abstractmethod
    def stored_reply(self, row: StoredRow) -> Sample:
        """Its `text`, or its `codes` and `is_cut`."""

    # A stored row -> positions.

    @abstractmethod
    def rows(self, sides: list[StoredRow]) -> list[Row]:
        """Of one row, or of both sides of a pair. What doesn't fit is cut."""

    @abstractmethod
    def lengths(self, index: np.ndarray, loss_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's positions before and after cutting, from the index alone."""

    @abstractmethod
    def misfit(self, sides: list[StoredRow], may_cut: bool, frame_rate: float | None) -> str | None:
        """Why what `rows` keeps of these long ones would be false, if it would."""

    # A prompt -> a request.

    def requests(
        self,
        prompts: Sequence[Prompt],
        say: Callable[[str], None],
        may_cut: bool = False,
        by_sentence: bool | None = False,
    ) -> list[Request]:
        requests = []
        for prompt in prompts:
            with at(prompt.origin):
                if len(str(prompt.text)) > 2 * MAX_TEXT:  # each turn has a limit too, and tokenizing takes much memory
                    raise UserError(f"its turns have over {2 * MAX_TEXT:,} characters. Shorten it.")
                if self.holds_recordings and not isinstance(prompt.text, str):
                    raise UserError("an audio model takes plain text, not a conversation. Leave out --chat.")
                if self.reads_tags and "tags" in prompt.fields:
                    text = with_tags(str(prompt.text).strip(), prompt.fields["tags"])
                    prompt = prompt._replace(text=text, fields=funcy.omit(prompt.fields, ["tags"]))
                is_split = not may_cut and self._reads_by_sentence(prompt) if by_sentence is None else by_sentence
                texts = self._sentences(prompt) if is_split else [prompt.text]
                first, *later = (self._request(prompt._replace(text=text), may_cut) for text in texts)
            later_prompts = tuple(one.prompt for one in later)
            requests.append(first._replace(later_prompts=later_prompts, fields=self.sample_fields(prompt)))
        return requests

    def sample_fields(self, prompt: Prompt) -> Sample:
        """A voice's samples name its language, and the judges listen in that."""
        language = self.processor.tokenizer and self.processor.tokenizer.language
        return prompt.sample_fields | ({"language": language} if language else {})

    @abstractmethod
    def _request(self, prompt: Prompt, may_cut: bool) -> Request: ...

    def _reads_by_sentence(self, prompt: Prompt) -> bool:
        """Unless the user says otherwise."""
        return False

    def _room_for_a_sentence(self, prompt: Prompt) -> int:
        """In tokens."""
        return self.shape.t_text

    def _sentences(self, prompt: Prompt) -> list[Any]:
        if not (room := self._room_for_a_sentence(prompt)):
            raise UserError("by_sentence is for plain text, and a model that makes sound of it. Leave it out.")
        if prompt.context and not prompt.context.is_only_a_voice:
            raise UserError("by_sentence would repeat this context for each sentence. Leave one of them out.")
        encode = self.tokenizer.encode_start
        parts = in_parts(str(prompt.text), lambda text: len(encode(text)) <= room, self.tokenizer.language)
        return [part for part in parts if encode(part)] or [prompt.text]

    def _require_known(self, ids: list[int], room: int) -> None:
        if len(ids) > room:
            raise UserError(f"it has {len(ids)} tokens, and the model reads {room}. Shorten it, or its context.")
        if max(ids, default=0) >= self.shape.text_codebook_size:
            raise UserError(f"the model has no id {max(ids)}. Check that its tokenizer is its own.")

    # A request -> draws -> a sample.

    @property
    @abstractmethod
    def n_drawn_ids(self) -> dict[str, int]:
        """For each stream that the model writes, how many ids the sampler chooses from."""

    def temperatures(self, temperature: float, coarse_temperature: float | None) -> dict[str, float]:
        coarse = temperature if coarse_temperature is None else coarse_temperature
        return {stream: coarse if stream.startswith("coarse") else temperature for stream in self.n_drawn_ids}

    @abstractmethod
    def n_draws(self, seconds: float, n_tokens: int) -> int:
        """For so much sound; or if it writes text, so many tokens."""

    @abstractmethod
    def room_after(self, request: Request) -> int:
        """The most new frames or tokens."""

    @abstractmethod
    def start(self, prompt: list[int], given: Given | None) -> np.ndarray:
        """(positions, input streams): all that the model reads before its first draw."""

    @abstractmethod
    def drafts(self, requests: list[Request], limit: int | None) -> Drafts: ...

    @abstractmethod
    def sample(self, request: Request, ids: np.ndarray, limit: int | None) -> Sample:
        """Of a draft's result."""

    def frames(self, pieces: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """The codes in the pieces of a draft's result."""
        return pieces

    @abstractmethod
    def drawn_row(self, number: int, request: Request, sample: Sample) -> Row:
        """What the sampler read, with only what it drew as targets."""


def fingerprint_of(requests: Sequence[Request]) -> str:
    return fingerprint(
        [[r.prompt, r.given and [part.tolist() for part in r.given[:3]], *r.later_prompts] for r in requests]
    )
