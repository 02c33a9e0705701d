"""Rows and samples of a bare model, which has no tokenizer and no codec."""

import numpy as np

from utils.data.batch import StoredRow
from utils.data.processor import Processor
from utils.layouts import layout_of
from utils.nn.generation import Sampler


def bare_layout(shape, ends=(), bos_id=None):
    """`ends` are the ids that end a text."""
    layout = layout_of(shape, Processor())
    layout.bos_id = bos_id
    if not shape.audio_streams:
        layout.ends = list(ends)
    return layout


def stored(frames, loss_start=0, prompt=()):
    frames = np.array(frames).reshape(len(frames), -1)
    return StoredRow(0, frames, np.array(prompt, int), np.array([[loss_start, len(frames)]]))


def row_of(shape, stored_row):
    return bare_layout(shape).rows([stored_row])[0]


def generate(model, requests, sampling, ends=(), batch_size=None):
    return Sampler(model, bare_layout(model.config, ends)).generate(requests, sampling, batch_size)


def drawn_row(shape, request, codes, limit=None):
    layout = bare_layout(shape)
    return layout.drawn_row(0, request, layout.sample(request, codes, limit))
