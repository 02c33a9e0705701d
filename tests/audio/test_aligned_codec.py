"""Parallel codebooks, and the aligner."""

import itertools

import numpy as np
import pytest
import torch

from tests.helpers import FRAME, letters_wave, random_word
from utils.audio.aligner import Aligner
from utils.audio.codec_table import load_codec
from utils.audio.mel_codec import MelCodec, nearest, parallel_codebooks
from utils.audio.wrapping_codecs import AlignedCodec
from utils.errors import UserError


def test_parallel_codebooks_lie_at_right_angles_and_the_weaker_components_share_a_stream():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(4000, 12, generator=generator) * torch.tensor([16.0, 4, 4, *[0.01] * 9]) + 3
    books = parallel_codebooks(points, 2, 16, generator)
    first, second = books - books.mean(dim=1, keepdim=True)
    assert (first @ second.T).abs().max() < 1e-2
    assert [int(torch.linalg.matrix_rank(book, atol=0.1)) for book in (first, second)] == [1, 2]
    assert torch.equal(
        nearest(points - books[0][nearest(points, books[0])], books[1]), nearest(points - points.mean(0), books[1])
    )


def test_the_path_is_the_best_of_all_paths():
    rng = np.random.default_rng(0)
    model = Aligner(rng.normal(size=(2, 5, 3)), rng.normal(size=(4, 3)), rng.uniform(0.2, 0.8, 4))
    for _ in range(20):
        codes, states = rng.integers(5, size=(9, 2)), np.array([3, *rng.integers(3, size=2), 3])
        frames = model.features[0][codes[:, 0]] + model.features[1][codes[:, 1]]

        def log_probability(path, states=states, frames=frames):
            owners = states[path]
            moves = np.where(np.diff(path), 1 - model.stay[owners[:-1]], model.stay[owners[:-1]])
            return -0.3 * np.square(frames - model.means[owners]).sum() / 2 + np.log(moves).sum()

        paths = [np.searchsorted(cuts, range(9), side="right") for cuts in itertools.combinations(range(1, 9), 3)]
        assert log_probability(model.places(codes, states[1:-1].tolist())) == pytest.approx(
            max(map(log_probability, paths))
        )


def test_the_aligner_finds_where_unseen_letters_start_and_keeps_that_when_stored(tmp_path):
    rng = np.random.default_rng(0)
    words = [random_word(rng) for _ in range(50)]
    clips = [(*letters_wave(word, rng), ["abcd".index(letter) for letter in word]) for word in words]
    acoustic = MelCodec.fit((wave for wave, _, _ in clips[:40]), 25 * FRAME, 3, 16, 0, is_parallel=True)
    fitted = AlignedCodec.fit(acoustic, ((wave, ids) for wave, _, ids in clips[:40]), 4)
    fitted.store(tmp_path)
    codec = load_codec(tmp_path)
    assert codec.fingerprint == fitted.fingerprint
    for wave, starts, ids in clips[40:]:
        codes = codec.align(codec.encode(wave), ids)
        assert np.abs(np.flatnonzero(codes[:, 0]) - starts).max() <= 1
        assert np.array_equal(codec.decode(codes), acoustic.decode(acoustic.encode(wave)))
    for prompt in ([], [0] * 100):
        with pytest.raises(UserError, match="belong together"):
            codec.align(codes, prompt)
