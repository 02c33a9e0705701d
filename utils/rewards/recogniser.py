"""A speech recogniser: what it hears in a clip, and how likely it finds a text."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import funcy
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..audio.whisper import Whisper
from ..errors import UserError, require
from ..hub import load_from_transformers
from ..text.written_out import base_of
from ..train.hardware import fast_dtype, tune
from .judge import FRAME_SECONDS, SAMPLE_RATE, frame_levels, silences

_DIGITS = {word: str(i) for i, word in enumerate("zero one two three four five six seven eight nine".split())}  # noqa: SIM905
_BATCH_SECONDS = 120
_CTC_BATCH_SECONDS = 20  # its first layers take about 30 MB for each
_WINDOW_SECONDS = 30  # Whisper's own
_SENTENCE_SECONDS = 12  # the window for a person's sentences, in which Whisper is three times as fast
_REPEAT = re.compile(r"(.{10}).*\1")  # a sign that it has looped in that window
_HOP, _N_BINS = 160, 257  # of `Codec.spectra`, at SAMPLE_RATE
_PAUSE_SECONDS = 0.5
_MAX_TOKENS_A_SECOND = 25  # more than speech has in any script: it only ends a transcript that is stuck in a loop
_WHISPERS_NAMES = {"cmn": "zh", "nb": "no"}  # of languages that espeak-ng names otherwise


class Recogniser:
    """Whisper, or a CTC model such as wav2vec2. Waves are at SAMPLE_RATE.

    A clip's padding depends on it alone, so its batch doesn't matter.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        whisper_seconds: float = 5.0,
        language: str = "en",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        stored = load_from_transformers("AutoConfig", name, "reward")
        self.is_whisper = stored.model_type == "whisper"
        if not self.is_whisper and not any("ForCTC" in kind for kind in stored.architectures or ["ForCTC"]):
            raise UserError(f"The reward's {name} has no CTC head, so its scores would be random. Choose a recogniser.")
        self._name = name
        self._is_multilingual = self.is_whisper and stored.vocab_size > 51_864
        self.listen_for(language)
        if self.is_whisper:
            self._whisper = Whisper(name, "reward", device, dtype)
            self._model = self._whisper.model
        else:
            self._model = load_from_transformers("AutoModelForCTC", name, "reward", dtype=torch.float32).to(device)
        self._processor = load_from_transformers("AutoProcessor", name, "reward")
        self.american_spellings = getattr(self._processor.tokenizer, "english_spelling_normalizer", None) or {}
        self._device = device
        self._whisper_seconds = whisper_seconds

    def listen_for(self, language: str) -> None:
        self.language = language_code(language)
        if self.is_whisper and not self._is_multilingual and self.language != "en":
            raise UserError(f"{self._name} knows only English, and language={language}. Choose a multilingual Whisper.")

    @torch.inference_mode()
    def transcribe(self, waves: Sequence[np.ndarray], window_seconds: float = _WINDOW_SECONDS) -> list[str]:
        """Greedily, and of any length. In a window shorter than its own, Whisper may loop."""
        owners, pieces = [], []
        for i, wave in enumerate(waves):
            for piece in _pieces(wave, at_pauses=self.is_whisper):
                owners.append(i)
                pieces.append(piece)
        texts = np.empty(len(pieces), object)
        transcribe = self._whisper_texts if self.is_whisper else self._ctc_texts
        for batch, length in self._batches(map(len, pieces), window_seconds):
            texts[batch] = transcribe([pieces[i] for i in batch], length)
        by_clip = funcy.group_values(zip(owners, texts, strict=True))
        return [" ".join(" ".join(by_clip[i]).split()) for i in range(len(waves))]

    @torch.inference_mode()
    def log_likelihoods(self, waves: Sequence[np.ndarray], texts: Sequence[str], is_whole: bool) -> Tensor:
        """(clips, texts), whatever the texts' case. If `is_whole`, nothing may follow the text."""
        scores = torch.zeros(len(waves), len(texts))
        for batch, length in self._batches(map(len, waves), self._whisper_seconds):  # a text needs no whole window
            clips = [waves[i] for i in batch]
            if self.is_whisper:
                scores[batch] = self._whisper_likelihoods(clips, length, texts, is_whole).cpu()
            else:
                scores[batch] = self._ctc_likelihoods(clips, length, texts)
        return scores

    def spectra_likelihoods(self, clips: Sequence[Tensor], texts: Sequence[str]) -> Tensor:
        """(clips,): Whisper's log-likelihood of each one's own text, with a gradient. See `Codec.spectra`."""
        scores, encode = torch.zeros(len(clips), device=self._device), self._processor.tokenizer.encode
        for batch, length in self._batches((len(clip) * _HOP for clip in clips), self._whisper_seconds):
            features = self._features_of_spectra([clips[i] for i in batch], length // _HOP)
            rows = [self._opening + encode(f" {_as_written(texts[i])}", add_special_tokens=False) for i in batch]
            ids = pad_sequence(funcy.lmap(torch.tensor, rows), True, -1).to(self._device)
            targets = ids[:, len(self._opening) :]
            hidden = self._model.model(features, decoder_input_ids=ids[:, :-1].clamp(min=0), use_cache=False)[0]
            logits = self._model.proj_out(hidden[:, len(self._opening) - 1 :][targets >= 0])
            losses = F.cross_entropy(logits.float(), targets[targets >= 0], reduction="none")
            scores = scores.index_add(0, ids.new_tensor(batch)[(targets >= 0).nonzero()[:, 0]], -losses)
        return scores

    @property
    def _opening(self) -> list[int]:
        task = [f"<|{self.language}|>", "<|transcribe|>"] if self._is_multilingual else []
        return self._processor.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", *task, "<|notimestamps|>"])

    def _batches(self, sizes: Iterable[int], whisper_seconds: float) -> Iterator[tuple[list[int], int]]:
        """Places of waves with so many samples, and the length to which all of them are padded."""
        lengths = [self._padded_length(size, whisper_seconds) for size in sizes]
        seconds = _BATCH_SECONDS if self.is_whisper else _CTC_BATCH_SECONDS
        room = seconds * SAMPLE_RATE * (8 if self._device.type == "cuda" else 1)
        for length, members in funcy.group_by(lengths.__getitem__, range(len(lengths))).items():
            for batch in funcy.chunks(max(1, room // length), members):
                yield batch, length

    def _padded_length(self, n_samples: int, step: float) -> int:
        if not self.is_whisper:  # it misses words that touch either end, so a quarter second goes before and after
            return (math.ceil(4 * n_samples / SAMPLE_RATE) + 2) * SAMPLE_RATE // 4
        if n_samples > _WINDOW_SECONDS * SAMPLE_RATE:
            raise UserError("With Whisper, asr hears 30 s at most. Use wer or cer, which take any length.")
        seconds = min(_WINDOW_SECONDS, step * math.ceil(max(1, n_samples) / SAMPLE_RATE / step))
        return round(seconds * 50) * SAMPLE_RATE // 50

    def _whisper_features(self, waves: list[np.ndarray], length: int) -> Tensor:
        extract = self._processor.feature_extractor
        features = extract(waves, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt").input_features
        return self._whisper.taking(features)

    def _features_of_spectra(self, clips: list[Tensor], n_spectra: int) -> Tensor:
        """What Whisper's extractor makes of their sound, nearly: its own window is a little shorter."""
        extractor, bank = self._processor.feature_extractor, require("transformers.audio_utils", "asr").mel_filter_bank
        filters = bank(_N_BINS, extractor.feature_size, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        spectra = torch.stack([F.pad(clip, (0, _N_BINS - clip.shape[1], 0, n_spectra - len(clip))) for clip in clips])
        levels = ((spectra * extractor.n_fft / 4).square() @ spectra.new_tensor(filters)).clamp(min=1e-10).log10()
        floored = levels.maximum(levels.detach().amax(dim=(1, 2), keepdim=True) - 8)
        return self._whisper.taking(floored.mT / 4 + 1)

    def _whisper_texts(self, waves: list[np.ndarray], length: int) -> list[str]:
        room = self._model.config.max_target_positions - 4  # after the opening
        limits = [min(room, 10 + _MAX_TOKENS_A_SECOND * len(wave) // SAMPLE_RATE) for wave in waves]
        task = {"language": self.language, "task": "transcribe"} if self._is_multilingual else {}
        features = self._whisper_features(waves, length)
        rows = self._model.generate(features, max_new_tokens=max(limits), num_beams=1, **task)
        kept = [row[:limit] for row, limit in zip(rows.tolist(), limits, strict=True)]
        return self._processor.tokenizer.batch_decode(kept, skip_special_tokens=True)

    def _whisper_likelihoods(
        self, waves: list[np.ndarray], length: int, texts: Sequence[str], is_whole: bool
    ) -> Tensor:
        model = self._model.model
        tokenizer = self._processor.tokenizer
        heard = model.encoder(self._whisper_features(waves, length)).last_hidden_state
        opening = self._opening
        endings = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids([".", "!", "?"])]

        @funcy.memoize
        def after(ids: tuple[int, ...]) -> tuple[Tensor, Tensor]:
            """The log-likelihood of `ids`, and of each next token. One-token texts all share the pass of no ids."""
            inputs = torch.tensor([[*opening, *ids]], device=self._device).expand(len(waves), -1)
            hidden = model.decoder(inputs, encoder_hidden_states=heard, use_cache=False).last_hidden_state
            logp = self._model.proj_out(hidden[:, len(opening) - 1 :]).float().log_softmax(dim=-1)
            return logp[:, range(len(ids)), list(ids)].sum(dim=1), logp[:, -1].clone()

        def likelihood(spelling: str) -> Tensor:
            ids = tuple(tokenizer.encode(f" {spelling}", add_special_tokens=False))
            known, following = after(ids if is_whole else ids[:-1])
            return known + following[:, endings if is_whole else [ids[-1]]].logsumexp(dim=1)

        spelt = [torch.stack([likelihood(spelling) for spelling in _spellings(text)]) for text in texts]
        return torch.stack([ways.logsumexp(dim=0) for ways in spelt], dim=1)

    def _ctc_logits(self, waves: list[np.ndarray], length: int) -> Tensor:
        """(clips, frames, letters)."""
        padded = [np.pad(wave, (SAMPLE_RATE // 4, length - len(wave) - SAMPLE_RATE // 4)) for wave in waves]
        inputs = self._processor.feature_extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return self._model(**inputs.to(self._device)).logits.cpu()

    def _ctc_texts(self, waves: list[np.ndarray], length: int) -> list[str]:
        return self._processor.tokenizer.batch_decode(self._ctc_logits(waves, length).argmax(dim=2))

    def _ctc_likelihoods(self, waves: list[np.ndarray], length: int, texts: Sequence[str]) -> Tensor:
        tokenizer: Any = self._processor.tokenizer
        logp = self._ctc_logits(waves, length).log_softmax(dim=-1).transpose(0, 1)  # (frames, clips, letters)
        columns = []
        for text in texts:
            words = " ".join(re.findall(r"[\w']+", text))
            words = _spell_digits(words.upper() if "A" in tokenizer.get_vocab() else words.lower())
            ids = torch.tensor(tokenizer(words).input_ids, dtype=torch.long).expand(len(waves), -1)
            sizes = torch.full((len(waves),), len(logp)), torch.full((len(waves),), ids.shape[1])
            columns.append(-F.ctc_loss(logp, ids, *sizes, blank=self._model.config.pad_token_id, reduction="none"))
        return torch.stack(columns, dim=1).clamp(min=-1e4)  # a text too long for its clip is impossible


def transcriber(name: str, language: str, device: torch.device) -> Callable[[Sequence[np.ndarray]], list[str]]:
    """It loads its model only if it is called."""
    recogniser = cache(lambda: Recogniser(name, device, language=language, dtype=fast_dtype(device)))
    language_code(language)
    tune(device, "float32")

    def transcribe(waves: Sequence[np.ndarray]) -> list[str]:
        drafts = zip(waves, recogniser().transcribe(waves, _SENTENCE_SECONDS), strict=True)
        return [recogniser().transcribe([wave])[0] if _REPEAT.search(text) else text for wave, text in drafts]

    return transcribe


def _spell_digits(words: str) -> str:
    """CTC vocabularies have no digits."""
    names = {digit: word.upper() if words == words.upper() else word for word, digit in _DIGITS.items()}
    return " ".join(names.get(word, word) for word in words.split())


def _spellings(text: str) -> list[str]:
    """The ways in which Whisper may write a text: in lower case, as sentences, and a lone digit as a figure."""
    bare = text.strip().rstrip(".!?").lower()
    return sorted({bare, _as_sentences(bare), _DIGITS.get(bare, bare)})


def _as_written(text: str) -> str:
    """Whisper writes sentences, so a text in capitals or with none would be unlikely however well it is said."""
    bare = text.strip().rstrip(".!?")
    return _as_sentences(bare.lower()) if bare.isupper() or bare.islower() else bare


def _as_sentences(lower: str) -> str:
    return re.sub(r"^\w|(?<=[.!?] )\w|\bi\b", lambda letter: letter[0].upper(), lower)


def _pieces(wave: np.ndarray, at_pauses: bool) -> Iterator[np.ndarray]:
    """Cut what is longer than a window where it is quietest. And at pauses, after which Whisper may skip a repeat."""
    frame = round(FRAME_SECONDS * SAMPLE_RATE)
    window = _WINDOW_SECONDS * SAMPLE_RATE
    starts, stops = silences(frame_levels(wave, SAMPLE_RATE))
    is_pause = ((stops - starts) * FRAME_SECONDS >= _PAUSE_SECONDS) & (starts > 0) & (stops < len(wave) // frame)
    for piece in np.split(wave, (starts + stops)[is_pause & at_pauses] // 2 * frame):
        while len(piece) > window:
            levels = np.convolve(frame_levels(piece[window // 2 : window], SAMPLE_RATE), np.ones(10), "valid")
            cut = window // 2 + (int(levels.argmin()) + 5) * frame
            yield piece[:cut]
            piece = piece[cut:]
        yield piece


def language_code(language: str) -> str:
    known = require("transformers.models.whisper.tokenization_whisper", "A recogniser")
    base = base_of(language.lower())
    code = (known.TO_LANGUAGE_CODE | _WHISPERS_NAMES).get(base, base)
    if code not in known.LANGUAGES:
        raise UserError(f"language={language} is unknown. Give one of Whisper's codes or names, such as de or german.")
    return code
