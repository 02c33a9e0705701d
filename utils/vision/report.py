"""A vision-language run's report: some answers, with where each glance looked."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from ..errors import as_typed
from ..nn.generation import Sampling
from ..pages.figures import png
from ..pages.report import Cell, Section, logged_rows, write_page
from ..pages.verdict import answer_of_log
from .answering import Answerer
from .examples import Scenes
from .foveated import Foveated
from .scenes import Image, Scene

_N_SCENES = 6
_N_GLANCES = 4
_MAX_TOKENS = 32
_SIDE = 160


def write_vision_report(folder: Path, examples: Scenes) -> None:
    answerer = Answerer(folder / "model", torch.device("cpu"), "float32")  # the trained one fills the GPU
    rows = []
    for scene in map(examples.scene, _some(len(examples), _N_SCENES)):
        answer = answerer.answer([scene], [[0]], Sampling(temperature=0, max_new_tokens=_MAX_TOKENS))[0][0]
        texts = [scene.prompt[-1]["content"], scene.sides[-1][0]["content"], answer]
        rows.append([*({"text": text} for text in texts), _frames(answerer, scene)])
    note = f"Greedy answers on {examples.split} rows."
    if isinstance(answerer.model, Foveated):
        note += " Yellow marks the last encoder layer's attention: the static query's first, then that of each glance."
    section = Section("Answers", note, ["Prompt", "Given", "The model", "Frames"], rows)
    write_page(folder, answer_of_log(logged_rows(folder), _commands(folder)), [section])


def _commands(folder: Path) -> str:
    samples = folder / "samples"
    sample = [f"--checkpoint={folder}", "--prompts=HELD_OUT.jsonl", f"--out_dir={samples}", "--num_samples=4"]
    rank = as_typed("rank.py", f"--samples={samples}", "--reward=YOUR_REWARD.py:score")
    return f"{as_typed('sample.py', *sample)}\n{rank}\n# and both again for the starting model"


def _frames(answerer: Answerer, scene: Scene) -> Cell:
    frames = answerer.collator.framing.frames(scene.media, lambda image: image.resize((_SIDE, _SIDE)))
    if not frames:
        return {"text": ""}
    if not isinstance(answerer.model, Foveated):
        return _strip([(f"frame {i + 1}", frames[i], None) for i in _some(len(frames), _N_GLANCES)])
    glances = answerer.glance([scene])[1]
    attention = glances.attention.flatten(0, 1)
    per_frame = glances.attention.shape[1]
    shown = [(f"glance {i + 1}", frames[i // per_frame], attention[i]) for i in _some(len(attention), _N_GLANCES)]
    return _strip([("static", frames[0], glances.coarse_attention[0, 0]), *shown])


def _some(n: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, n - 1, most).astype(int))


def _strip(panels: Sequence[tuple[str, Image, torch.Tensor | None]]) -> Cell:
    figure = Figure((1.2 * len(panels), 1.35))
    figure.subplots_adjust(0, 0, 1, 0.87, wspace=0.03)
    for axes, (title, frame, attention) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.imshow(frame if attention is None else frame.convert("L"), "gray", extent=(0, 1, 0, 1))
        if attention is not None:
            heat = attention.view(round(len(attention) ** 0.5), -1).numpy()
            axes.imshow(heat, "inferno", alpha=0.6, vmin=0, extent=(0, 1, 0, 1), interpolation="bilinear")
        axes.set_title(title, fontsize=8, pad=2)
        axes.set_axis_off()
    return {"image": png(figure)}
