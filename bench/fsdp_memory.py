"""Peak memory for each rank, with a model of 100M parameters, under DDP and FSDP; or with LoRA on a public one.

$ python -m bench.fsdp_memory
$ python -m bench.fsdp_memory HuggingFaceTB/SmolVLM-500M-Instruct
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import PIL.Image

from bench.common import command, read_metrics, watch
from utils.files import write_jsonl

_MODEL: dict[str, Any] = {"n_layer": 14, "n_head": 12, "d_head": 64, "text_codebook_size": 1024, "block_size": 32}
_MODEL |= {"dummy_data": True, "data_dir": "none"}
_LAYOUTS = ((1, False), (2, False), (2, True), (4, True))
_RUN = {"batch_size": 1, "max_iters": 2, "log_interval": 1, "report": False}


def main() -> None:
    for ranks, fsdp in _LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            arguments = command("train_pretrain.py", ranks=ranks, fsdp=fsdp, out_dir=folder, **_MODEL | _RUN)
            subprocess.run(arguments, check=True, capture_output=True)
            last_step = read_metrics(Path(folder))[-1]
            n_params = json.loads((Path(folder) / "summary.json").read_text())["n_params"]
        print(f"{n_params:,} parameters, {_name(ranks, fsdp)}: {last_step['peak_memory_gb']:.2f} GB", flush=True)


def _lora(model: str) -> None:
    """From the start through two steps. Private memory leaves out the mapped files, which a node's ranks share."""
    for ranks, fsdp in _LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            PIL.Image.effect_noise((256, 256), 64).save(Path(folder, "noise.png"))
            write_jsonl(Path(folder, "metadata.jsonl"), [{"file_name": "noise.png", "label": "noise"}] * 8)
            places = {"preload_checkpoint": model, "data_dir": folder, "cache_dir": folder, "out_dir": f"{folder}/run"}
            settings: dict[str, Any] = _RUN | places | {"fsdp": fsdp, "val_fraction": 0, "max_pixels_single": 256 * 256}
            arguments = command("train_vlm.py", "config/vlm_lora_a.py", ranks=ranks, **settings)
            peak = watch(arguments, "Anonymous", of_processes=max)[1]
        print(f"{_name(ranks, fsdp)}: {peak * 2**20 / 1e9:.2f} GB in the largest rank", flush=True)


def _name(ranks: int, fsdp: bool) -> str:
    return f"{ranks} ranks, {'FSDP' if fsdp else 'DDP' if ranks > 1 else 'plain'}"


if __name__ == "__main__":
    _lora(sys.argv[1]) if sys.argv[1:] else main()
