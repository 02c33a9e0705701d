"""The foveated model's peer: the same encoder and language model, with a token for each patch. This times both.

$ python -m bench.patch_tokens VIDEO

bench/looking.py compares their accuracy.
"""

import sys
import timeit
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from configurator import Config

import torch
import torch.nn.functional as F

from bench.common import spread
from utils.data.batch import NOTHING
from utils.train.hardware import tune
from utils.train.parallel import ParallelModel
from utils.train.ranks import Ranks
from utils.vision.examples import Encoded, VisionBatch
from utils.vision.foveated import Foveated, FoveatedCollator, Glances
from utils.vision.scenes import Media, Scene, as_turns
from utils.vision.storage import open_vision_model

_PATCH_SIDE = 14
_MODEL: dict[str, Any] = {"dino": "facebook/dinov2-small", "llm": "HuggingFaceTB/SmolLM2-135M", "image_size": 224}
_MODEL |= {"tracking": True, "min_frames": 8, "max_frames": 8, "block_size": 4096, "seed": 0}


class _EveryPatch(Foveated):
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


def every_patch() -> AbstractContextManager[Any]:
    """While this holds, a foveated model that is opened is the peer."""
    return mock.patch.multiple("utils.vision.storage", Foveated=_EveryPatch, FoveatedCollator=_EveryPatchCollator)


def _time(name: str, video: str) -> None:
    opened = open_vision_model(None, Config(_MODEL))
    opened.model.get_submodule("dino").requires_grad_(False)
    model = ParallelModel(opened.model, opened.blocks, opened.weight_of, Ranks(torch.device("cpu")), torch.float32)
    scene = Scene([Media(video)], as_turns("What is shown?", "user"), [as_turns("Bottles on a table.", "assistant")])
    batch = opened.collator.collate([opened.collator.encode(scene)], [0], "train")
    calls = {"forward": torch.no_grad()(lambda: model(batch)), "with backward": lambda: model(batch)["fine"].backward()}
    for kind, call in calls.items():
        seconds = timeit.repeat(call, number=1, repeat=4)[1:]
        print(f"RESULT {name}, {batch.n_positions} positions, {kind}: {spread(seconds, 2)} s", flush=True)


def main() -> None:
    tune(torch.device("cpu"), "float32")
    _time("a glance", sys.argv[1])
    with every_patch():
        _time("a token for each patch", sys.argv[1])


if __name__ == "__main__":
    main()
