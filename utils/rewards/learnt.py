"""A reward that learn_reward.py learns from pairs: a linear Bradley-Terry head on a frozen encoder's features."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import hub
from ..audio.whisper import Whisper
from ..data.samples import Sample, prompt_as_text
from ..errors import UserError
from ..files import checked, read_json, write_json
from .judge import SAMPLE_RATE, Judge, Setup, need, wave_of

FORMAT = 2  # the weights of 1 are for other features
REWARD_FILE = "reward.json"
MOST = 10.0  # of a score's size, in logits
ENCODERS = {"audio": "openai/whisper-tiny", "text": "sentence-transformers/all-MiniLM-L6-v2"}
Features = Callable[[Sample], Tensor]
_WINDOW = 30 * SAMPLE_RATE  # the most that Whisper hears
_HOP = 320  # samples from one of its states to the next
_ENDING = 20  # states, which last 0.4 s
_SLOW, _FAST = 6, 2  # states between two that are compared
_SHORTEST = SAMPLE_RATE // 5
_PRIOR_SPREAD = 2.0  # logits


@dataclass(frozen=True, kw_only=True)
class LearntReward:
    format: int = FORMAT
    kind: Literal["audio", "text"]
    encoder: str
    revision: str | None  # of a hub model
    n_pairs: int
    accuracy: float  # on pairs of prompts that the head wasn't fitted to
    interval: list[float]
    is_better_than_chance: bool
    weights: list[float]
    bias: float

    def save(self, folder: Path) -> None:
        write_json(folder / REWARD_FILE, asdict(self))

    @classmethod
    def open(cls, folder: Path) -> "LearntReward":
        path = folder / REWARD_FILE
        if not path.is_file():
            raise UserError(f"There is no learnt reward in {folder}. Make one with learn_reward.py.")
        reward = checked(cls, read_json(path, FORMAT), path)
        if reward.format < FORMAT:
            raise UserError(f"The reward in {folder} is of an earlier format. Run learn_reward.py on its pairs again.")
        if not reward.is_better_than_chance:
            raise UserError(
                f"The reward in {folder} is no better than chance: {reward.summary}. Train it on more pairs."
            )
        return reward

    @property
    def summary(self) -> str:
        low, high = self.interval
        return f"it orders {self.accuracy:.1%} of {self.n_pairs:,} held-out pairs rightly ({low:.1%} to {high:.1%})"


def learnt_reward(folder: str, setup: Setup) -> Judge:
    reward = LearntReward.open(Path(folder))
    if reward.revision:
        hub.revisions[reward.encoder] = reward.revision
    features = features_of(reward.kind, reward.encoder, setup.device, setup.dtype)
    weights = torch.tensor(reward.weights)
    return lambda samples: [float((features(one) @ weights + reward.bias).clamp(-MOST, MOST)) for one in samples]


def fit_head(differences: Tensor, votes: Tensor) -> Tensor:
    """(pairs, features), chosen minus rejected; and (pairs, 2) of votes for those two sides -> (features,).

    The prior gives a pair's margin a spread of _PRIOR_SPREAD, so no setting needs held-out pairs.
    """
    scale = differences.square().mean(dim=0).sqrt().clamp(min=1e-6) * differences.shape[1] ** 0.5 / _PRIOR_SPREAD
    scaled, weights = differences / scale, torch.zeros(differences.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        margins = scaled @ weights
        total = weights.square().sum() / 2 - votes[:, 0] @ F.logsigmoid(margins) - votes[:, 1] @ F.logsigmoid(-margins)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return weights.detach() / scale


def held_out_margins(differences: Tensor, votes: Tensor, folds: Sequence[Sequence[int]]) -> Tensor:
    """Each pair's, under a head that was fitted to the other folds."""
    margins = torch.zeros(len(differences))
    for fold in map(list, folds):
        others = np.setdiff1d(range(len(differences)), fold)
        margins[fold] = differences[fold] @ fit_head(differences[others], votes[others])
    return margins


def features_of(kind: str, encoder: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Features:
    """One sample at a time: padding would make its features depend on its batch."""
    return torch.no_grad()(
        _sound_features(encoder, device, dtype) if kind == "audio" else _text_features(encoder, device)
    )


def _sound_features(name: str, device: torch.device, dtype: torch.dtype) -> Features:
    """Of every layer: its states' mean, spread and rate of change, and the first and the last of these at the end."""
    whisper = Whisper(name, "encoder", device, dtype)
    extract = hub.load_from_transformers("AutoFeatureExtractor", name, "encoder")

    def states_of(wave: np.ndarray) -> Tensor:
        n_states = -(-max(len(wave), _SHORTEST) // _HOP)
        spectra = extract(wave, sampling_rate=SAMPLE_RATE, max_length=n_states * _HOP, return_tensors="pt")
        layers = whisper.encoder(whisper.taking(spectra.input_features), output_hidden_states=True).hidden_states
        return torch.cat(layers, dim=2)[0].float()

    def features(sample: Sample) -> Tensor:
        wave = wave_of(sample)
        states = torch.cat([states_of(part) for part in np.array_split(wave, 1 + len(wave) // _WINDOW)])
        slow, fast = ((states[gap:] - states[:-gap]).abs() for gap in (_SLOW, _FAST))
        means = [part.mean(dim=0) for part in (states, slow, states[-_ENDING:], fast[-_ENDING:])]
        return torch.cat([*means, states.std(dim=0)]).cpu()

    return features


def _text_features(name: str, device: torch.device) -> Features:
    """Every layer's mean state over the reply, which is read after the end of its prompt."""
    encoder = hub.load_from_transformers("AutoModel", name, "encoder", dtype=torch.float32).to(device).eval()
    if encoder.main_input_name != "input_ids" or encoder.config.is_encoder_decoder:
        raise UserError(f"encoder={name} is no encoder of text. Try {ENCODERS['text']}.")
    tokenizer = hub.load_from_transformers("AutoTokenizer", name, "encoder", truncation_side="left")
    room = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)

    def features(sample: Sample) -> Tensor:
        inputs = tokenizer([(prompt_as_text(sample["prompt"]), need(sample, "text"))], truncation=True, max_length=room)
        start = next((i for i, part in enumerate(inputs.sequence_ids()) if part == 1), -1)
        layers = encoder(**inputs.convert_to_tensors("pt").to(device), output_hidden_states=True).hidden_states
        return torch.cat(layers, dim=2)[0, start:].mean(dim=0).cpu()

    return features
