"""Text <-> ids. Every tokenizer, ours included, is a `tokenizers` file, stored as transformers stores it."""

import copy
import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import funcy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ..errors import UserError
from ..files import fingerprint, write_json
from .template import ChatTemplate, Conversation, run_template

END = "<|endoftext|>"
_DEFAULT_TEMPLATE = (
    "{% for m in messages %}{{ '\n\n' + ('Human' if m.role == 'user' else m.role.title()) + ': ' + m.content }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '\n\nAssistant:' }}{% endif %}"
)
_PLAIN_KEY = "reads_plain_text"  # in tokenizer_config.json
LANGUAGE_KEY = "phoneme_language"  # likewise
_SHORT = 64  # characters: such texts are mostly a template's own, and come again and again


class Tokenizer:
    gives_text_back = True  # whether ids decode to the text that they were made of
    has_added_end = False  # whether its file had no end token
    fingerprint_of_file: str | None = None  # without the tokens that only its settings add, if there are any

    def __init__(
        self, backend: tokenizers.Tokenizer, settings: dict[str, Any], generation: dict[str, Any] | None = None
    ) -> None:
        """`settings` are those of a tokenizer_config.json, and `generation` those of a generation_config.json."""
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = settings.get("split_special_tokens", False)
        self._backend = backend
        self.settings = settings
        self.generation = generation or {}
        self.language: str | None = settings.get(LANGUAGE_KEY)
        self._encode_short = lru_cache(256)(lambda text: self._encode(backend, [text])[0])
        vocabulary = backend.get_vocab()
        self.end_id: int = vocabulary[settings["eos_token"]]
        self.size: int = max(vocabulary.values()) + 1
        # Whether there is a BOS is the tokenizer's own decision: see what it puts in front of a text.
        sample = backend.encode(backend.id_to_token(0) or "a")
        self.bos_id: int | None = sample.ids[0] if sample.sequence_ids[:1] == [None] else None

    @cached_property
    def fingerprint(self) -> str:
        """Of what the ids mean, which is what a model depends on."""
        return fingerprint(self._backend.get_vocab())

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that a text can spell."""
        added = {} if self._backend.encode_special_tokens else self._backend.get_added_tokens_decoder()
        return {token.content: i for i, token in added.items() if token.special}

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def with_tokens(self, tokens: Sequence[str], **settings: str) -> "Tokenizer":
        """Those that it lacks are added, and a text may spell any."""
        backend = self.copy_of_backend()
        backend.add_special_tokens(list(tokens))
        return Tokenizer(backend, self.settings | settings | {"split_special_tokens": False}, self.generation)

    def encode_starts(self, texts: list[str]) -> list[list[int]]:
        """Ids of texts that open a row: with the tokenizer's BOS, once."""
        bos = [] if self.bos_id is None else [self.bos_id]
        return [ids if ids[: len(bos)] == bos else bos + ids for ids in self._encode(self._backend, texts)]

    def encode_start(self, text: str) -> list[int]:
        return self.encode_starts([text])[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Ids of a text that follows another. Encoded apart, a reply can't change its prompt's ids."""
        return self._encode(self._continuing, [text])[0]

    def encode_whole(self, text: str) -> list[int]:
        """Of a text that a chat template wrote, with any BOS that it is to have."""
        return list(self._encode_short(text)) if len(text) < _SHORT else self._encode(self._backend, [text])[0]

    def ended(self, ids: list[int]) -> list[int]:
        """With one end token."""
        return ids if ids[-1:] == [self.end_id] else [*ids, self.end_id]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def decode_start(self, ids: Iterable[int]) -> str:
        """Without the BOS that `encode_start` added."""
        return self.decode(i for place, i in enumerate(ids) if place or i != self.bos_id)

    def decode_continuation(self, ids: Iterable[int]) -> str:
        """Keeps a leading space, which SentencePiece's decoder would take for its own."""
        return self._continuing.decode([int(i) for i in ids], skip_special_tokens=False)

    def count_characters(self, ids: list[int]) -> int:
        """Without end tokens. A character that a window's edge cuts in two counts on both sides."""
        return len(self.decode_continuation(i for i in ids if i not in self.ends))

    def ends_a_line(self) -> list[bool]:
        """For each id."""
        texts = self._backend.decode_batch([[i] for i in range(self.size)], skip_special_tokens=False)
        return ["\n" in text or i in self.ends for i, text in enumerate(texts)]

    @cached_property
    def ends(self) -> list[int]:
        """Every id that ends a sample: a chat model may have several, and its template may end turns with others."""
        endings = (self.template.ending, self.template.call_ending) if self.settings.get("chat_template") else ()
        return sorted({*self._stated_ends, *(self.special_tokens[end.token] for end in endings if end.token)})

    @cached_property
    def template(self) -> ChatTemplate:
        ends = [token for i in self._stated_ends if (token := self._backend.id_to_token(i))]
        return ChatTemplate(self._write_chat, self.special_tokens, ends)

    @property
    def template_source(self) -> str | list[dict[str, str]]:
        """Its own chat template, or several by name; or else the form of the HH dialogues."""
        if own := self.settings.get("chat_template"):
            return own
        bos = "" if self.bos_id is None else self._backend.id_to_token(self.bos_id)
        return bos + _DEFAULT_TEMPLATE if bos in self.special_tokens else _DEFAULT_TEMPLATE

    def with_template(self, source: str) -> "Tokenizer":
        return Tokenizer(self._backend, self.settings | {"chat_template": source}, self.generation)

    @property
    def reads_plain_text(self) -> bool:
        """Whether its model was last trained without the chat template that it has."""
        return bool(self.settings.get(_PLAIN_KEY))

    def for_plain_text(self, is_plain: bool) -> "Tokenizer":
        marked = copy.copy(self)
        marked.settings = {name: value for name, value in self.settings.items() if name != _PLAIN_KEY}
        if is_plain and self.settings.get("chat_template"):
            marked.settings[_PLAIN_KEY] = True
        return marked

    def copy_of_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        # This class takes tokenizer.json as it is. A model's own class may rebuild it, and split text otherwise.
        write_json(folder / "tokenizer_config.json", self.settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
        if self.generation:
            write_json(folder / "generation_config.json", self.generation)

    @property
    def _stated_ends(self) -> list[int]:
        stated = self.generation.get("eos_token_id") or []
        return [self.end_id, *(stated if isinstance(stated, list) else [stated])]

    @cached_property
    def _named_tokens(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name.endswith("_token") and value}

    def _write_chat(self, messages: Conversation, add_generation_prompt: bool, options: dict[str, Any]) -> str:
        source = self.template_source
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            name = "tool_use" if "tools" in options and "tool_use" in named else "default"
            if name not in named:
                raise UserError("none of the tokenizer's chat templates is its default. Give --chat_template=FILE.")
            source = named[name]
        conversation = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return run_template(source, self._named_tokens | options | conversation)

    @cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        """The same tokenizer, without the space that SentencePiece and others put before a text."""

        def without_prefix(part: dict[str, Any]) -> dict[str, Any]:
            if part.get("type") == "Prepend":
                return {"type": "Sequence", "normalizers": []}
            if part.get("type") == "Strip" and "start" in part:  # the decoder's way of taking it off again
                return part | {"start": 0}
            if part.get("type") == "Metaspace":
                return part | {"prepend_scheme": "never"}
            return part | {"add_prefix_space": False} if part.get("type") == "ByteLevel" else part

        spec = json.loads(self._backend.to_str(), object_hook=without_prefix)
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        backend.encode_special_tokens = self._backend.encode_special_tokens
        return backend

    @staticmethod
    def _encode(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # tokenizers has no narrower class
            unknown = sorted(char for char in set().union(*texts) if backend.token_to_id(char) is None)
            if not unknown:
                raise
            raise UserError(
                f"the tokenizer has no id for {', '.join(map(repr, unknown[:8]))}. Remove such characters, "
                "or use a model with --tokenizer=bytes or bpe, which take any text."
            ) from error


def fit_tokenizer(kind: str, texts: Iterable[str], bpe_vocab_size: int) -> Tokenizer:
    """Make a `bytes`, `char` or `bpe` tokenizer. None has a BOS, and no text can spell its end token."""
    if kind == "char":
        alphabet = set(funcy.cat(texts))
        return char_tokenizer(sorted(alphabet) or [" "])
    backend = tokenizers.Tokenizer(models.BPE(_numbered(_byte_symbols()), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if kind == "bpe":
        trainer = trainers.BpeTrainer(
            vocab_size=bpe_vocab_size - 1, initial_alphabet=_byte_symbols(), show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
    return _ours(backend)


def char_tokenizer(characters: list[str]) -> Tokenizer:
    # An unk_token outside the vocabulary makes an unknown character an error, where it would be dropped.
    backend = tokenizers.Tokenizer(models.BPE(_numbered(characters), [], unk_token="<unknown>"))
    backend.decoder = decoders.Fuse()
    return _ours(backend)


def _ours(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END])
    return Tokenizer(backend, {"eos_token": END, "split_special_tokens": True})


def _numbered(symbols: list[str]) -> dict[str, int]:
    return {symbol: i for i, symbol in enumerate(symbols)}


def _byte_symbols() -> list[str]:
    """ByteLevel's symbols in byte order: a printable byte stands for itself, the others count up from 256."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
