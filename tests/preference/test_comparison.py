"""Intervals and verdicts."""

import numpy as np
import pytest

from utils.preference import comparison
from utils.preference.comparison import mean_with_interval, side_by_side, verdict_of


def scored(values):
    """`values` is (prompts, samples)."""
    return [{"prompt": str(i), "reward": x, "rewards": {"r": x}} for i, row in enumerate(values) for x in row]


def test_the_interval_is_students_over_prompts_and_more_samples_of_them_do_not_narrow_it():
    gains = np.random.default_rng(0).normal(size=(20, 1))
    half = 2.093 * gains.std(ddof=1) / np.sqrt(20)
    for n_samples in (1, 50):
        result = side_by_side(scored(gains.repeat(n_samples, axis=1)), scored(np.zeros((20, n_samples))))
        assert result["difference"]["interval"] == pytest.approx(
            gains.mean() + np.array([-half, half]), abs=0.07 * half
        )
        assert np.ptp(result["win_rate"]["interval"]) > 0.4


def test_pairing_finds_a_gain_far_smaller_than_the_spread_between_prompts():
    rng = np.random.default_rng(0)
    before = rng.normal(0, 100, size=(12, 1))
    after = before + rng.normal(1, 0.1, size=(12, 1))
    assert [side_by_side(scored(a), scored(b))["verdict"] for a, b in ((after, before), (before, after))] == [
        "better",
        "worse",
    ]


def test_equal_models_are_told_apart_about_one_time_in_twenty(monkeypatch):
    monkeypatch.setattr(comparison, "_N_RESAMPLES", 400)
    rng, groups = np.random.default_rng(0), np.arange(40).reshape(10, 4).tolist()
    trials = (rng.normal(size=10).repeat(4) + rng.normal(size=40) for _ in range(200))
    verdicts = [verdict_of(mean_with_interval(gains, groups), groups) for gains in trials]
    assert 0.91 <= verdicts.count("can't tell") / 200 <= 0.99
