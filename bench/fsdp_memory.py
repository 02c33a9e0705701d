"""Peak memory for each rank, with a model of 100M parameters, under DDP and FSDP.

$ python -m bench.fsdp_memory
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from bench.common import command, read_metrics

_MODEL: dict[str, Any] = {"n_layer": 14, "n_head": 12, "d_head": 64, "text_codebook_size": 1024, "block_size": 32}
_RUN = {"dummy_data": True, "data_dir": "none", "batch_size": 1, "max_iters": 2, "log_interval": 1, "report": False}


def main() -> None:
    for ranks, fsdp in ((1, False), (2, False), (2, True), (4, True)):
        with tempfile.TemporaryDirectory() as folder:
            arguments = command("train_pretrain.py", ranks=ranks, fsdp=fsdp, out_dir=folder, **_MODEL | _RUN)
            subprocess.run(arguments, check=True, capture_output=True)
            last_step = read_metrics(Path(folder))[-1]
            n_params = json.loads((Path(folder) / "summary.json").read_text())["n_params"]
        layout = "FSDP" if fsdp else "DDP" if ranks > 1 else "plain"
        print(f"{n_params:,} parameters, {ranks} ranks, {layout}: {last_step['peak_memory_gb']:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
