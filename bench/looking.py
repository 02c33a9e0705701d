"""A video task on which looking must matter. An item is shown, and then moves among others: where does it end?

$ python -m bench.looking VISION WORK_FOLDER val|test tracking,coarse,untracked,patches [flags for train_vlm.py]

Videos of each split are made from that split's own photos. The val videos choose settings.
"""

import json
import os
import runpy
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import funcy
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.common import command, run_script
from utils.data.batch import NOTHING
from utils.files import write_jsonl
from utils.nn.generation import Sampling
from utils.vision.answering import Answerer
from utils.vision.examples import Encoded, VisionBatch
from utils.vision.foveated import Foveated, FoveatedCollator, Glances, track
from utils.vision.scenes import Image, Media, Scene, as_turns

_ITEMS = ("banana", "carrots", "cucumber", "milk", "pineapple", "tomato")
_PLACES = ("northwest", "northeast", "southwest", "southeast")
_QUESTION = "Where does it end?"
_N_VIDEOS = {"train": 2400, "val": 300, "test": 600}
_N_LATER_FRAMES = 2
_SIDE, _ITEM_SIDE, _SCRAP_SIDE, _PATCH_SIDE = 112, 48, 14, 14
_SMALL_LLM: dict[str, Any] = {"n_layer": 2, "n_head": 4, "d_head": 32, "max_iters": 0, "report": False}
_TRAINING: dict[str, Any] = {"image_size": _SIDE, "freeze_dino": True, "learning_rate": 1e-3, "warmup_iters": 10}
_TRAINING |= {"epochs": 1, "eval_interval": 0, "eval_iters": 2, "full_validation": False, "log_interval": 50}
_MODELS: dict[str, dict[str, Any]] = {
    "tracking": {"tracking": True},
    "coarse": {"tracking": True, "coarse_only": True},
    "untracked": {"tracking": False},
    "patches": {"tracking": True, "coarse_only": True, "report": False},
}


class _EveryPatch(Foveated):
    """The peer: the same encoder and language model, with a token for each patch."""

    def glance(self, batch: VisionBatch, whole_rows: bool = False) -> Glances:
        """Each patch as a `tracking` glance would give it, with its place."""
        patches, places = self.dino.patch_states(batch.visual[0]["pixels"]), self.dino.position_embeddings[0, 1:]
        width = patches.shape[-1:]
        features = F.layer_norm(patches, width) + F.layer_norm(places - places.mean(dim=0), width)
        tokens = self.config.visual_scale * self.connector.projection(F.rms_norm(features, width))
        attention = torch.eye(len(places)).expand(len(patches), -1, -1)
        return Glances(tokens.flatten(0, 1), attention, attention, None)


class _EveryPatchCollator(FoveatedCollator):
    def _encode(self, scene: Scene) -> Encoded:
        encoded, n_patches = super()._encode(scene), (self.image_size // _PATCH_SIDE) ** 2
        return encoded._replace(prompt=[i for i in encoded.prompt for _ in range(n_patches if i == NOTHING else 1)])


def _every_patch() -> AbstractContextManager[Any]:
    """While this holds, a foveated model that is opened is the peer."""
    return mock.patch.multiple("utils.vision.storage", Foveated=_EveryPatch, FoveatedCollator=_EveryPatchCollator)


def _video(photos: dict[str, list[Image]], rng: np.random.Generator) -> tuple[list[Image], str]:
    """The frames, and the first item's last place."""

    def any_of(images: list[Image], side: int) -> Image:
        return images[rng.integers(len(images))].resize((side, side))

    items = [any_of(photos[name], _ITEM_SIDE) for name in rng.permutation(_ITEMS)[: len(_PLACES)]]
    scraps = funcy.lcat(images for name, images in photos.items() if name not in _ITEMS)
    clutter = PIL.Image.new("RGB", (_SIDE, _SIDE), "grey")
    for x, y in rng.integers(_SIDE - _SCRAP_SIDE, size=(24, 2)).tolist():
        clutter.paste(any_of(scraps, _SCRAP_SIDE), (x, y))
    frames = [items[0].resize((_SIDE, _SIDE))]
    for _ in range(_N_LATER_FRAMES):  # each deals the places anew, so only the last holds the answer
        places, frame = rng.permutation(len(_PLACES)), clutter.copy()
        corners = np.stack([places % 2, places // 2], 1) * _SIDE // 2
        corners += rng.integers(_SIDE // 2 - _ITEM_SIDE + 1, size=corners.shape)
        for item, (x, y) in zip(items, corners.tolist(), strict=True):
            frame.paste(item, (x, y))
        frames.append(frame)
    return frames, _PLACES[places[0]]


def _write_videos(vision: Path) -> None:
    listed = [json.loads(line) for line in (vision / "metadata.jsonl").read_text().splitlines()]
    photos: dict[str, dict[str, list[Image]]] = {split: {} for split in _N_VIDEOS}
    for i, row in enumerate(listed):
        photo = PIL.Image.open(vision / row["file_name"]).convert("RGB").resize((_SIDE, _SIDE))
        split = "val" if row["split"] == "train" and i % 6 == 0 else row["split"]
        photos[split].setdefault(row["label"], []).append(photo)
    Path("frames").mkdir(exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for split, n_videos in _N_VIDEOS.items():
        for i in range(n_videos):
            frames, place = _video(photos[split], rng)
            files = [f"frames/{split}_{i}_{k}.jpg" for k in range(len(frames))]
            for frame, file in zip(frames, files, strict=True):
                frame.save(file, quality=95)
            rows.append({"images": files, "question": _QUESTION, "answer": place, "split": split})
    write_jsonl(Path("videos.jsonl"), rows)
    write_jsonl(Path("training.jsonl"), (row for row in rows if row["split"] != "test"))


def _write_llm() -> None:
    """A small one with random weights, whose words are the task's."""
    write_jsonl(Path("words.jsonl"), ({"prompt": _QUESTION, "completion": place} for place in _PLACES * 20))
    run_script("prepare_memmap.py", input="words.jsonl", tokenizer="bpe", out_dir="words", val_fraction=0)
    run_script("train_pretrain.py", data_dir="words", out_dir="llm", **_SMALL_LLM)


def _train_in_this_process(*flags: str, **settings: Any) -> None:
    sys.argv = command("train_vlm.py", *flags, **settings)[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:  # 0: the run was complete already
            raise


def _shuffled(patches: Tensor, places: Tensor, queries: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
    """Each video's last frame gets the whole query of the video before it: its start, and the language model's part."""
    if follows.any():
        n = 1 + _N_LATER_FRAMES
        is_last = torch.arange(len(patches)) % n == n - 1
        patches, queries = torch.where(is_last[:, None, None], patches, patches.roll(n, 0)), queries.roll(n, 0)
    return track(patches, places, queries, follows)


def _unasked(patches: Tensor, places: Tensor, queries: Tensor, follows: Tensor) -> tuple[Tensor, Tensor]:
    return track(patches, places, queries * ~follows.any(), follows)


def _measure(run: Path, rows: list[dict[str, Any]]) -> None:
    answerer = Answerer(run / "model", torch.device("cpu"), "float32")
    model, glance = answerer.model, answerer.glance
    assert isinstance(model, Foveated)
    controls: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {"": track}
    if model.config.tracking and not model.config.coarse_only:
        controls |= {", queries shuffled": _shuffled, ", no query from the language model": _unasked}
    n_right, on_item = Counter[str](), defaultdict[str, list[float]](list)
    for some in funcy.chunks(50, rows):
        scenes = [Scene(funcy.lmap(Media, row["images"]), as_turns(_QUESTION, "user"), []) for row in some]
        for name, control in controls.items():
            with mock.patch("utils.vision.foveated.track", control):
                seen = glance(scenes)
            answerer.glance = funcy.constantly(seen)  # type: ignore[method-assign]
            answers = answerer.answer(scenes, [[0]] * len(some), Sampling(temperature=0, max_new_tokens=8))
            n_right[name] += sum(text == row["answer"] for (text, _), row in zip(answers, some, strict=True))
            half = model.dino.config.grid // 2
            quarters = seen[1].attention.reshape(len(some), -1, 2, half, 2, half).sum(dim=(3, 5))[:, -1].flatten(1)
            on_item[name] += [float(own[_PLACES.index(row["answer"])]) for own, row in zip(quarters, some, strict=True)]
    for name in controls:
        print(f"RESULT {run.name}{name}: {n_right[name] / len(rows):.1%} of {len(rows)} are right", flush=True)
        if type(model) is Foveated:  # the peer doesn't glance
            print(f"RESULT {np.mean(on_item[name]):.1%} of the last glance is on the item's quarter", flush=True)


def main() -> None:
    vision, work, split, models, *flags = sys.argv[1:]
    source = Path(vision).resolve()
    Path(work).mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    if not Path("llm").exists():
        _write_videos(source)
        _write_llm()
    rows = [row for row in map(json.loads, Path("videos.jsonl").read_text().splitlines()) if row["split"] == split]
    for name in models.split(","):
        run, places = Path("".join([name, *flags])), {"data_dir": "training.jsonl", "llm": "llm"}
        own = [f"--{key}={value}" for key, value in (_TRAINING | places).items() if f"--{key}=" not in "".join(flags)]
        with _every_patch() if name == "patches" else nullcontext():
            _train_in_this_process(*own, *flags, out_dir=run, **_MODELS[name])
            _measure(run, rows)


if __name__ == "__main__":
    main()
