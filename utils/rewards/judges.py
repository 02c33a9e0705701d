"""The rewards by name, and their weighted sum. Each gives one number for each sample, and higher is better.

To add one, write a function like `_pitch`, and give it a line in `_KINDS`.
"""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import torch

from ..audio.clips import with_audio
from ..audio.codec import Codec
from ..audio.melodies import pitch_accuracy
from ..audio.recordings import Clip, read_at_own_rate
from ..data.samples import RECORDING_FIELDS, Sample, prompt_groups
from ..errors import UserError, load_function
from ..files import fingerprint, hash_file
from ..hub import load_from_transformers
from . import settings as defaults
from .judge import Errors, Judge, Setup, flaw_of, need
from .learnt import MOST, REWARD_FILE, LearntReward, learnt_reward
from .melody import melody_rule
from .quality import predicted_quality
from .ratings import given_rating
from .voices import speaker_similarity
from .words import character_errors, text_likelihood, word_errors

_MAX_ERROR_RATE = 4.0  # a recogniser that is stuck in a loop could give any rate
_SAMPLES_AT_ONCE = 256  # whose audio is in memory
_EARLY_SHARE = 0.75  # of another clip's length
_BATCH_TOKENS = 4096  # of a reward model


def _pitch(model: str, setup: Setup) -> Judge:
    return lambda samples: [pitch_accuracy(need(one, "audio"), one["sample_rate"], one["prompt"]) for one in samples]


def _users_function(spec: str, setup: Setup) -> Judge:
    score = load_function(spec, f"{spec.rpartition(':')[2]}(sample) must return a number.", float)
    return lambda samples: [score(copy.deepcopy(one), f"on the sample {one['id']}") for one in samples]


def _reward_model(name: str, setup: Setup) -> Judge:
    """A sequence classifier's one output, or the log-probability of its last class."""
    model = load_from_transformers("AutoModelForSequenceClassification", name, "reward", dtype=torch.float32)
    if not any("SequenceClassification" in kind for kind in model.config.architectures or ()):
        raise UserError(f"reward=model:{name} is no sequence classifier, so its scores would be random. Choose one.")
    model.to(setup.device).eval()
    tokenizer = load_from_transformers("AutoTokenizer", name, "reward")
    # A decoder finds a row's end by the padding id in its config.
    can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id

    @torch.inference_mode()
    def judge(samples: Sequence[Sample]) -> list[float]:
        rows = [_encode_exchange(tokenizer, sample) for sample in samples]
        lengths = [len(row["input_ids"]) for row in rows]
        shortest_first = sorted(range(len(rows)), key=lengths.__getitem__)
        scores = torch.zeros(len(rows))
        for batch in funcy.chunks(max(1, _BATCH_TOKENS // max(lengths)) if can_pad else 1, shortest_first):
            inputs = tokenizer.pad([rows[i] for i in batch], padding=can_pad, return_tensors="pt")
            logits = model(**inputs.to(setup.device)).logits.cpu()  # (rows, classes)
            scores[batch] = (logits if logits.shape[1] == 1 else logits.log_softmax(dim=1))[:, -1]
        return scores.tolist()

    tokenizer.padding_side = "right"  # so that positions stay as they are in a row alone
    return judge


def _encode_exchange(tokenizer: Any, sample: Sample) -> Any:
    prompt = sample["prompt"]
    reply = need(sample, "text")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not tokenizer.chat_template:
        return tokenizer("\n".join(turn["content"] for turn in turns), reply, truncation=True)
    is_marked = isinstance(prompt, str) and any(mark in prompt for mark in tokenizer.all_special_tokens)
    if is_marked and "prompt_ids" not in sample:
        raise UserError(
            f"The prompt of {sample['id']} is in a chat template already. Filter the pairs before preparing them."
        )
    return tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}])


class _Kind(NamedTuple):
    build: Callable[[str, Setup], Judge]  # gets what follows the colon
    default_model: str | None = None  # None: it takes no model; "": it must be given one
    settings: tuple[str, ...] = ()  # that it reads
    column: str | None = None  # of a speech measure, in evaluate.py's table
    flaw_penalty: float = 0.0  # more than its scores span, so that a flawed clip lies below every sound one
    likes_short_clips: bool = False  # which have had less time to go wrong
    knows_the_length: bool = False  # that the prompt asks for


_KINDS = {
    "wer": _Kind(word_errors, "openai/whisper-base", ("language",), "WER", _MAX_ERROR_RATE + 1, knows_the_length=True),
    "cer": _Kind(
        character_errors, "openai/whisper-base", ("language",), "CER", _MAX_ERROR_RATE + 1, knows_the_length=True
    ),
    "speaker": _Kind(speaker_similarity, "resemblyzer", column="Similarity", flaw_penalty=3),
    "quality": _Kind(
        predicted_quality, "facebook/audiobox-aesthetics", column="Quality", flaw_penalty=10, likes_short_clips=True
    ),
    "asr": _Kind(
        text_likelihood, "openai/whisper-tiny", ("language", "whisper_seconds", "asr_choices"), knows_the_length=True
    ),
    "model": _Kind(_reward_model, ""),
    "learnt": _Kind(learnt_reward, ""),
    "rating": _Kind(given_rating, "rating"),
    "pitch": _Kind(_pitch, knows_the_length=True),
    "melody": _Kind(melody_rule, "harmonics", knows_the_length=True),
}
_USAGE = ", ".join(name if kind.default_model is None else f"{name}:MODEL" for name, kind in _KINDS.items())


class _Spec(NamedTuple):
    kind: _Kind
    model: str  # or a user's file.py:function
    weight: float


class Rewards:
    """Judges that are loaded once, and then score any number of batches. A batch changes only a score's rounding."""

    def __init__(
        self,
        specs: list[str] | None,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        asr_choices: list[str] | None = None,
        whisper_seconds: float = defaults.whisper_seconds,
        language: str | None = defaults.language,
        max_silence_seconds: float = defaults.max_silence_seconds,
    ) -> None:
        parsed = parse_rewards(specs)
        is_read = any("whisper_seconds" in spec.kind.settings for spec in parsed.values())
        if whisper_seconds != defaults.whisper_seconds and not is_read:
            print("note: whisper_seconds has no effect without an asr reward", file=sys.stderr)
        self.weights = {name: spec.weight for name, spec in parsed.items()}
        self.speech_columns = {name: spec.kind.column for name, spec in parsed.items() if spec.kind.column}
        self._penalties = {name: spec.kind.flaw_penalty for name, spec in parsed.items() if spec.kind.flaw_penalty}
        self._max_silence_seconds = max_silence_seconds
        self.setup = setup = Setup(device, asr_choices, whisper_seconds, language, dtype)
        self._judges = {name: spec.kind.build(spec.model, setup) for name, spec in parsed.items()}
        is_length_known = any(spec.kind.knows_the_length for spec in parsed.values())
        self._to_dock = [name for name, spec in parsed.items() if spec.kind.likes_short_clips and not is_length_known]
        settings = [asr_choices, whisper_seconds, language or "en", max_silence_seconds]
        self.fingerprint = fingerprint([sources_of(specs), *settings, *self._to_dock])

    def score(self, samples: Sequence[Sample], folder: Path = Path(), codec: Codec | None = None) -> list[Sample]:
        """The samples, each with its `reward`, and the other SCORE_FIELDS where they apply.

        A clip is `audio` and `sample_rate`, a `file_name` that counts from `folder`, or `codes` that `codec` plays.
        """
        return funcy.lcat(self._score(chunk, folder, codec) for chunk in funcy.chunks(_SAMPLES_AT_ONCE, samples))

    def dock_early_stops(self, scored: Sequence[Sample], groups: Iterable[Sequence[int]] | None = None) -> None:
        """Unless a judge knows the right length, put each clip below its prompt's sound ones that are much longer."""
        for name, group in itertools.product(self._to_dock, groups or prompt_groups(scored)):
            sound = [scored[i] for i in group if "flaw" not in scored[i]]
            for short in sorted(sound, key=lambda one: -one["measures"]["seconds"]):
                shares = [short["measures"]["seconds"] / other["measures"]["seconds"] for other in sound]
                limits = [
                    other["rewards"][name] - (1 - share)
                    for other, share in zip(sound, shares, strict=True)
                    if share < _EARLY_SHARE
                ]
                short["rewards"][name] = min([short["measures"][name], *limits])
                short["reward"] = sum(short["rewards"][part] * weight for part, weight in self.weights.items())

    def _score(self, samples: Sequence[Sample], folder: Path, codec: Codec | None) -> list[Sample]:
        samples = [funcy.omit(sample, ["flaw", "heard", "measures"]) for sample in samples]  # of an earlier scoring
        opened = [_opened(one, folder) for one in with_audio(samples, None if "file_name" in samples[0] else codec)]
        columns = {name: judge(opened) for name, judge in self._judges.items()}
        return [
            funcy.omit(sample, ["audio", "sample_rate"])
            | self._scores(opened[i], {name: column[i] for name, column in columns.items()})
            for i, sample in enumerate(samples)
        ]

    def _scores(self, sample: Sample, values: dict[str, float | Errors]) -> dict[str, Any]:
        flaw = flaw_of(sample, self._max_silence_seconds) if self._penalties else None
        rewards = {name: _as_reward(value) for name, value in values.items()}
        if flaw:
            rewards |= {name: rewards[name] - penalty for name, penalty in self._penalties.items()}
        total = sum(rewards[name] * weight for name, weight in self.weights.items())
        if not math.isfinite(total):
            raise UserError(f"The sample {sample['id']} got the rewards {rewards}. They must be finite.")
        measures = funcy.project(values, [*self.speech_columns, *self._to_dock])
        if self._to_dock:
            measures["seconds"] = len(sample["audio"]) / sample["sample_rate"]
        details = {"flaw": flaw, "heard": sample.get("heard"), "measures": measures}
        return {"reward": total, "rewards": rewards} | funcy.compact(details)


def parse_rewards(specs: list[str] | None) -> dict[str, _Spec]:
    """Loads nothing, so a script can call it to fail early."""
    if not specs:
        raise UserError(f"Name a reward, such as --reward=wer:openai/whisper-base: {_USAGE} or file.py:function.")
    parsed = {}
    for spec in specs:
        name, _, weight = spec.partition("*")
        if name in parsed:
            raise UserError(f"reward names {name} twice. Name it once, with the sum of the weights.")
        try:
            parsed[name] = _Spec(*_kind_and_model(name), float(weight or 1))
        except ValueError:
            raise UserError(f"reward={spec}: a weight is a number after a star, as in pitch*0.5.") from None
    return parsed


def hears_voices(specs: list[str]) -> bool:
    return any(_kind_and_model(spec.partition("*")[0])[0] is _KINDS["speaker"] for spec in specs)


def rating_fields(specs: list[str] | None) -> list[str]:
    return [spec.model for spec in parse_rewards(specs).values() if spec.kind is _KINDS["rating"]]


def sources_of(specs: list[str] | None) -> dict[str, Any]:
    """What changes when the user edits their function, or trains their judge again."""
    return {name: _source_of(spec) for name, spec in parse_rewards(specs).items()}


def unread_settings(specs: list[str] | None) -> list[str]:
    """The settings of settings.py to refuse, since none of these rewards reads them."""
    kinds = [spec.kind for spec in parse_rewards(specs).values()] if specs else []
    read = {name for kind in kinds for name in kind.settings}
    if any(kind.flaw_penalty for kind in kinds):
        read.add("max_silence_seconds")
    if kinds:
        read.add("whisper_seconds")  # which goes with any reward, and gets a note where it has no effect
    return [name for name in defaults.__annotations__ if name != "reward" and name not in read]


def _kind_and_model(name: str) -> tuple[_Kind, str]:
    prefix, _, model = name.partition(":")
    if prefix.endswith(".py") and model:
        if not Path(prefix).is_file():
            raise UserError(f"There is no reward file at {prefix}. Check the path.")
        return _Kind(_users_function), name
    kind = _KINDS.get(prefix)
    if kind is None or kind.default_model == (None if model else ""):
        raise UserError(f"Unknown reward '{name}'. Use {_USAGE} or file.py:function; or human alone.")
    if prefix == "learnt" and LearntReward.open(Path(model)).kind == "audio":
        kind = kind._replace(flaw_penalty=2 * MOST + 1, likes_short_clips=True)
    return kind, model or kind.default_model or ""


def _source_of(spec: _Spec) -> Any:
    path = Path(spec.model.partition(":")[0])
    if spec.kind.build is learnt_reward:
        return hash_file(Path(spec.model) / REWARD_FILE)
    if spec.model and path.is_dir():
        return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in path.iterdir())
    return hash_file(path) if path.is_file() else spec.model


def _as_reward(value: float | Errors) -> float:
    if isinstance(value, Errors):
        return 0 - min(value.n_errors / max(1, value.length), _MAX_ERROR_RATE)  # a plain minus would give -0.0
    return value


def _opened(sample: Sample, folder: Path) -> Sample:
    """A copy, in which judges may keep notes, and whose paths can be opened."""
    paths = {name: str(folder / sample[name]) for name in RECORDING_FIELDS if sample.get(name)}
    if "file_name" not in paths:
        return sample | paths
    clip = Clip(Path(paths["file_name"]))
    if not clip.path.is_file():
        raise UserError(
            f"{clip.path}, of the sample {sample['id']}, is missing. Restore it, or remove the sample's row."
        )
    if clip.is_codes:
        return sample | paths
    audio, sample_rate = read_at_own_rate(clip)
    return sample | paths | {"audio": audio, "sample_rate": sample_rate}
