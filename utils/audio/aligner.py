"""Which frame of a recording says which token of its transcript, and whether the two belong together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UserError

Said = tuple[np.ndarray, list[int]]  # a recording's codes, and its transcript's tokens
_N_FEATURES = 32
_ROUNDS = 12
_PRIOR_FRAMES = 3  # draws a rare token's mean towards that of all frames
_ACOUSTIC_SCALE = 0.3  # neighbouring frames are far from independent, which would drown the durations
_LEAST_CHECKED, _MOST_CHECKED = 50, 500  # clips
_LEAST_TOKENS = 8
_MOST_DOUBT, _MOST_USUAL_DOUBT = 0.8, 0.6  # of a row, and of the median one
_MOST_CELLS = 1 << 22  # frames x states, held at once


class Aligner(NamedTuple):
    """A hidden Markov model with one Gaussian for each state, over the sum of a frame's code vectors.

    Its states are the tokens, and then the silence at either end. It is fitted to the user's own recordings by Viterbi
    training, from an even spread of each transcript over its clip.
    """

    features: np.ndarray  # (streams, codes, features), whitened
    means: np.ndarray  # (states, features)
    stay: np.ndarray  # (states,): the probability of another frame

    @classmethod
    def fit(cls, vectors: np.ndarray, clips: Sequence[Said], n_tokens: int) -> "Aligner":
        features = _principal_features(vectors, np.vstack([codes for codes, _ in clips]))
        rows = [(codes, _states(prompt, n_tokens)) for codes, prompt in clips]
        paths = [np.arange(len(codes)) * len(states) // len(codes) for codes, states in rows]
        for _ in range(_ROUNDS):
            aligner = _estimate(features, rows, paths, n_tokens + 1)
            paths = [aligner.places(*clip) for clip in clips]
        return aligner

    def places(self, codes: np.ndarray, prompt: list[int]) -> np.ndarray:
        """Each frame's place among a silence, the tokens and another silence, on the likeliest path through them."""
        scores = _ACOUSTIC_SCALE * self._likelihoods(codes)
        scores += np.log(self.stay)  # every path leaves each state once, so only staying tells them apart
        return best_path(scores, _states(prompt, len(self.means) - 1))

    def may_say(self, codes: np.ndarray, prompt: list[int]) -> bool:
        return can_align(codes, prompt) and (len(prompt) < _LEAST_TOKENS or self._doubt(codes, prompt) <= _MOST_DOUBT)

    def check_corpus(self, clips: Sequence[Said]) -> bool:
        """Refuse one whose transcripts are mostly wrong. Return whether it is large enough to tell wrong rows by."""
        long_enough = [clip for clip in clips if len(clip[1]) >= _LEAST_TOKENS][:_MOST_CHECKED]
        if len(long_enough) < _LEAST_CHECKED:
            return False
        if np.median([self._doubt(*clip) for clip in long_enough]) > _MOST_USUAL_DOUBT:
            raise UserError(
                "Most transcripts don't fit their recordings. Check that no column is shifted against the file names, "
                "and that language is right. If this is no speech, set --align=False."
            )
        return True

    def _doubt(self, codes: np.ndarray, prompt: list[int]) -> float:
        """The transcript's misfit, over that of its tokens in reverse: about 0.3 if it is right, and 1 if it is wrong.

        A misfit alone would also condemn whatever is shouted or sung.
        """
        return self._misfit(codes, prompt) / max(self._misfit(codes, prompt[::-1]), 1e-9)

    def _misfit(self, codes: np.ndarray, prompt: list[int]) -> float:
        """By how many nats a frame's token is less likely than the best of all, on average."""
        likelihoods, places = self._likelihoods(codes), self.places(codes, prompt)
        own = likelihoods[np.arange(len(codes)), _states(prompt, len(self.means) - 1)[places]]
        return float((likelihoods.max(axis=1) - own).mean())

    def _likelihoods(self, codes: np.ndarray) -> np.ndarray:
        """(frames, states), as logarithms and but for a constant."""
        return _frames(self.features, codes) @ self.means.T - np.square(self.means).sum(axis=1) / 2


def can_align(codes: np.ndarray, prompt: list[int]) -> bool:
    return 0 < len(prompt) <= len(codes) - 2


def best_path(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    """(frames, kinds of state) -> each frame's place among `states`, from the first to the last, with none skipped.

    A long clip is halved where its path crosses the middle (Hirschberg 1975), so memory is linear in its length.
    """
    if len(scores) * len(states) > _MOST_CELLS and len(scores) > 2:
        middle = len(scores) // 2
        onward = _best_sums(scores[: middle + 1], states)
        backward = _best_sums(scores[middle:][::-1], states[::-1])[::-1]
        crossing = int((onward + backward - scores[middle, states]).argmax())
        first = best_path(scores[: middle + 1], states[: crossing + 1])
        return np.concatenate([first[:-1], crossing + best_path(scores[middle:], states[crossing:])])
    has_moved = np.zeros((len(scores), len(states)), bool)
    _best_sums(scores, states, has_moved)
    places = np.full(len(scores), len(states) - 1)
    for t in range(len(scores) - 1, 0, -1):
        places[t - 1] = places[t] - has_moved[t, places[t]]
    return places


def _best_sums(scores: np.ndarray, states: np.ndarray, has_moved: np.ndarray | None = None) -> np.ndarray:
    """Of the best path to each place, at the last frame."""
    best = np.full(1 + len(states), -np.inf)  # entry 0 is before the first state
    best[1] = 0
    for t in range(1, len(scores)):
        if has_moved is not None:
            has_moved[t] = best[:-1] > best[1:]
        best[1:] = np.maximum(best[1:], best[:-1]) + scores[t, states]
    return best[1:]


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
) -> Aligner:
    """All states share one covariance, which goes into the features."""
    frames = _frames(features, np.vstack([codes for codes, _ in rows]))
    owners = np.concatenate([states[path] for (_, states), path in zip(rows, paths, strict=True)])
    n_frames = np.bincount(owners, minlength=n_states)
    n_visits = np.bincount(np.concatenate([states for _, states in rows]), minlength=n_states)
    sums = np.stack([np.bincount(owners, column, n_states) for column in frames.T], axis=1)
    means = sums / (n_frames + _PRIOR_FRAMES)[:, None]
    covariance = np.cov((frames - means[owners]).T, bias=True) + 1e-4 * np.eye(frames.shape[1])
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    return Aligner(features @ whitening, means @ whitening, (n_frames - n_visits + 1) / (n_frames + 2))
