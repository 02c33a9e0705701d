"""Print the bytes of frozen weights that this rank holds, once the given image-text model is under FSDP."""

import sys
from pathlib import Path

from configurator import Config

import torch

from utils.train.parallel import ParallelModel, local_part
from utils.train.ranks import join_ranks
from utils.train.task import TaskModel
from utils.vision.storage import open_vision_model

opened = open_vision_model(Path(sys.argv[1]), Config(preload_checkpoint=sys.argv[1], lora_r=2, seed=0))
with join_ranks(device="cpu", master_addr=None, master_port=None, join_timeout_seconds=60) as ranks:
    task = TaskModel(module=opened.model, blocks=opened.blocks, weight_of=None, write=None, read=None, identity={})
    model = ParallelModel(task, ranks, torch.float32, n_shards=ranks.size)
    print(sum(local_part(weight).nbytes for weight in model.parameters.values() if not weight.requires_grad), "bytes")
