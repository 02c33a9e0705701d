"""A first stream that says when the voice moves on to the prompt's next token, so that a model can't lose its place.

The aligner is a hidden Markov model with one Gaussian for each token, over the sum of a frame's code vectors. It is
fitted to the user's own recordings by Viterbi training, from an even spread of each transcript over its clip.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import funcy
import numpy as np
import safetensors.numpy

from ..errors import UserError
from ..files import fingerprint
from .codec import Codec, WrappingCodec

_FILE = "codec_aligner.safetensors"
_MAX_FRAMES = 80_000  # to fit to
_N_FEATURES = 32
_ROUNDS = 12
_PRIOR_FRAMES = 3  # draws a rare token's mean towards that of all frames
_ACOUSTIC_SCALE = 0.3  # neighbouring frames are far from independent, which would drown the durations


class _Model(NamedTuple):
    """Its states are the tokens, and then the silence at either end."""

    features: np.ndarray  # (streams, codes, features), whitened
    means: np.ndarray  # (states, features)
    stay: np.ndarray  # (states,): the probability of another frame

    def places(self, codes: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Each frame's place among `states`, on the likeliest path through all of them in order."""
        means, stay = self.means[states], self.stay[states]
        fits = _ACOUSTIC_SCALE * (_frames(self.features, codes) @ means.T - np.square(means).sum(axis=1) / 2)
        fits += np.log(stay)  # every path leaves each state once, so only staying tells them apart
        best = np.full((len(codes), 1 + len(states)), -np.inf)  # column 0 is before the first state
        best[0, 1] = 0
        for t in range(1, len(codes)):
            best[t, 1:] = np.maximum(best[t - 1, 1:], best[t - 1, :-1]) + fits[t]
        places = np.full(len(codes), len(states) - 1)
        for t in range(len(codes) - 1, 0, -1):
            places[t - 1] = places[t] - (best[t - 1, places[t]] > best[t - 1, places[t] + 1])
        return places


class AlignedCodec(WrappingCodec):
    """`encode` knows no text, so its first stream is all 0, which stays, as a context's should. `align` fills it in."""

    is_aligned = True

    def __init__(self, acoustic: Codec, model: _Model) -> None:
        super().__init__(acoustic, first_size=2)
        self._model = model
        self.fingerprint = fingerprint([acoustic.fingerprint, hashlib.sha256(self._stored()).hexdigest()])

    @classmethod
    def fit(cls, acoustic: Codec, clips: Iterable[tuple[np.ndarray, list[int]]], n_tokens: int) -> "AlignedCodec":
        """To the first of `clips`, each a wave and its prompt, which should come in random order."""
        vectors = acoustic.code_vectors().double().numpy()
        rows, n_frames = [], 0
        for wave, prompt in clips:
            codes = acoustic.encode(wave)
            if _can_align(codes, prompt):  # the others are refused by name, when their rows are made
                rows.append((codes, _states(prompt, n_tokens)))
                n_frames += len(codes)
            if n_frames >= _MAX_FRAMES:
                break
        if not rows:
            raise UserError("align finds no recording with a transcript that fits it. Check the transcripts.")
        features = _principal_features(vectors, np.vstack([row[0] for row in rows]))
        paths = [np.arange(len(codes)) * len(states) // len(codes) for codes, states in rows]
        for _ in range(_ROUNDS):
            model = _estimate(features, rows, paths, n_tokens + 1)
            paths = [model.places(*row) for row in rows]
        return cls(acoustic, model)

    @classmethod
    def load(cls, folder: Path, settings: dict[str, Any]) -> "AlignedCodec":
        return cls(settings["acoustic"], _Model(**safetensors.numpy.load((folder / _FILE).read_bytes())))

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / _FILE).write_bytes(self._stored())
        return {"kind": "aligned", "acoustic": self.inner.save(folder)}

    def align(self, codes: np.ndarray, prompt: list[int]) -> np.ndarray:
        """The same codes, whose first stream advances onto each token, and once more into the silence after them."""
        if not _can_align(codes, prompt):
            raise UserError(
                f"its transcript has {len(prompt)} tokens, and align needs from 1 to {max(1, len(codes) - 2)} for "
                f"{len(codes)} frames of sound. Check that the two belong together, or prepare the corpus with "
                "--align=False."
            )
        places = self._model.places(codes[:, 1:], _states(prompt, len(self._model.means) - 1))
        return np.column_stack([np.diff(places, prepend=0), codes[:, 1:]])

    def encode(self, wave: np.ndarray) -> np.ndarray:
        return np.pad(self.inner.encode(wave), ((0, 0), (1, 0)))

    def _stored(self) -> bytes:
        return safetensors.numpy.save(funcy.walk_values(np.ascontiguousarray, self._model._asdict()))


def _can_align(codes: np.ndarray, prompt: list[int]) -> bool:
    return 0 < len(prompt) <= len(codes) - 2


def _states(prompt: list[int], silence: int) -> np.ndarray:
    return np.array([silence, *prompt, silence])


def _frames(vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return sum(table[ids] for table, ids in zip(vectors, codes.T, strict=True))  # type: ignore[return-value]


def _principal_features(vectors: np.ndarray, codes: np.ndarray) -> np.ndarray:
    frames = _frames(vectors, codes)
    directions = np.linalg.eigh(np.cov(frames.T, bias=True))[1][:, -_N_FEATURES:]
    return (vectors - frames.mean(axis=0) / len(vectors)) @ directions


def _estimate(
    features: np.ndarray, rows: list[tuple[np.ndarray, np.ndarray]], paths: list[np.ndarray], n_states: int
) -> _Model:
    """All states share one covariance, which goes into the features."""
    frames = _frames(features, np.vstack([codes for codes, _ in rows]))
    owners = np.concatenate([states[path] for (_, states), path in zip(rows, paths, strict=True)])
    n_frames = np.bincount(owners, minlength=n_states)
    n_visits = np.bincount(np.concatenate([states for _, states in rows]), minlength=n_states)
    sums = np.stack([np.bincount(owners, column, n_states) for column in frames.T], axis=1)
    means = sums / (n_frames + _PRIOR_FRAMES)[:, None]
    covariance = np.cov((frames - means[owners]).T, bias=True) + 1e-4 * np.eye(frames.shape[1])
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    return _Model(features @ whitening, means @ whitening, (n_frames - n_visits + 1) / (n_frames + 2))
