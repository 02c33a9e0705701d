"""Write a model for other tools: a folder that transformers loads, or one .pt file. An adapter is merged in.

$ python export.py --checkpoint=out/smollm_sigmoid_beta0.1 --out_dir=out/exported
$ python export.py --checkpoint=out/pretrain --out_dir=out/exported --format=pt
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from configurator import configure

import torch
from filelock import FileLock

from utils.errors import UserError, exit_on_user_error
from utils.files import atomic, refuse_to_replace
from utils.gpt.exports import holds_only_an_export, write_pt, write_transformers
from utils.gpt.storage import open_whole_model
from utils.model_files import find_model
from utils.nn.layers import rounded

# export
checkpoint: str | None = None  # a run or model folder, a .pt file, or a hub id
out_dir: str = "out/exported"  # the folder to write; a .pt goes into it as model.pt, unless this ends in .pt
format: Literal["transformers", "pt"] | None = None  # None: pt if out_dir ends in .pt, and else transformers
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the weights; auto is float32
overwrite: bool = False  # replace an earlier export

config = configure(globals())


@exit_on_user_error()
def main() -> None:
    if checkpoint is None:
        raise UserError("Name the model to export: --checkpoint=out/pretrain.")
    if format == "transformers" and out_dir.endswith(".pt"):
        raise UserError(f"format=transformers writes a folder, and out_dir={out_dir} names a .pt file. Change either.")
    stored = open_whole_model(find_model(checkpoint, "checkpoint"))
    target = Path(out_dir)
    is_pt = format == "pt" or (format is None and target.suffix == ".pt")
    if is_pt and target.suffix != ".pt":
        target /= "model.pt"
    target.parent.mkdir(parents=True, exist_ok=True)
    precision = getattr(torch, "float32" if dtype == "auto" else dtype)
    place = target.resolve()
    lock = place.with_name(f".{place.name}.lock")
    with FileLock(lock), ExitStack() as cleanup:  # a second export waits, and then finds this one
        cleanup.callback(lock.unlink, missing_ok=True)
        _check_target(target, stored.path)
        weights = {name: rounded(stored.tensor(name), precision) for name in stored.entries}
        with atomic(place) as draft:
            if is_pt:
                write_pt(draft, weights, stored.config, stored.processor)
            else:
                write_transformers(draft, weights, stored.config, stored.processor, stored.path)
    print(f"wrote {target}")


def _check_target(target: Path, source: Path) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if target.resolve() == source.resolve() or not holds_only_an_export(target):
        refuse_to_replace([target])
    if not overwrite:
        raise UserError(f"{target} holds an earlier export. Choose another out_dir, or add --overwrite=True.")


if __name__ == "__main__":
    main()
