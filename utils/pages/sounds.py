"""A clip, and pictures of it, as data URLs."""

import base64
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..audio.phrases import Chord, Note
from ..audio.recordings import wav_bytes
from .figures import png

_ROLL = range(57, 90)  # MIDI pitches


def spectrogram(wave: np.ndarray, sample_rate: int) -> str:
    figure = Figure((3.0, 1.4))
    window = 1 << round(np.log2(sample_rate / 32))
    figure.subplots_adjust(0.17, 0.2, 0.97, 0.95)
    axes = figure.add_subplot()
    dithered = np.pad(wave, (0, 2 * window)) + np.random.default_rng(0).normal(0, 1e-6, len(wave) + 2 * window)
    axes.specgram(dithered, NFFT=window, Fs=sample_rate, noverlap=window * 3 // 4, cmap="magma", vmin=-100)
    axes.tick_params(labelsize=7)
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.yaxis.set_major_formatter(lambda hertz, _: f"{hertz / 1000:g} kHz")
    return png(figure)


def piano_roll(notes: Sequence[Note], chords: Sequence[Chord]) -> str:
    """Over bands that mark each bar's chord tones."""
    figure = Figure((2.4, 1.6))
    figure.subplots_adjust(0.12, 0.14, 0.99, 0.98)
    axes = figure.add_subplot(xlim=(0, len(chords)), ylim=(_ROLL.start, _ROLL.stop))
    tones = [(bar, pitch) for bar, chord in enumerate(chords) for pitch in _ROLL if pitch % 12 in chord.tones]
    bars, pitches = np.transpose(tones)
    axes.hlines(pitches, bars + 0.01, bars + 0.99, "#cfe8cf", linewidth=3)
    starts, stops, pitches = np.reshape(notes, (-1, 3)).T
    axes.hlines(pitches, starts, stops, "#222", linewidth=2.2)
    axes.set_xticks(np.arange(len(chords)) + 0.5, map(str, chords))
    axes.set_yticks([60, 72, 84], ["C4", "C5", "C6"])
    axes.tick_params(labelsize=8, length=0)
    return png(figure)


def sound(wave: np.ndarray, sample_rate: int) -> str:
    return f"data:audio/wav;base64,{base64.b64encode(wav_bytes(wave, sample_rate)).decode()}"
