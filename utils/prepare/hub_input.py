"""A data set of the Hugging Face hub, as the Arrow files that `datasets` makes of it."""

from pathlib import Path

from utils.errors import UserError
from utils.extras import require
from utils.prepare.split_names import split_mentioned


def fetch_data_set(spec: str) -> dict[Path, str]:
    """`owner/name`, perhaps with `:CONFIG` and `:SPLIT+SPLIT`. Return each file with the name of its split."""
    name, _, rest = spec.partition(":")
    config, _, wanted = rest.partition(":")
    datasets = require("datasets", f"There is no file or folder at {spec}, and a data set from the hub")
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # it raises its own classes, and those of the hub's client and its HTTP library
        cause = " ".join(str(error).split())
        raise UserError(
            f"There is no file or folder at {spec}, and no such data set can be loaded ({cause:.300}). "
            "Check --input. A data set's configuration is named as owner/name:CONFIG."
        ) from None
    chosen = wanted.split("+") if wanted else list(splits)
    trained_on = [split for split in chosen if split_mentioned(split) in (None, "train")]
    if not set(chosen) <= set(splits) or (not wanted and len(trained_on) > 1):  # they may well hold the same rows
        raise UserError(f"{name} has the splits {', '.join(splits)}. Choose, as --input={name}:{config}:SPLIT+SPLIT.")
    return {Path(file["filename"]): split for split in chosen for file in splits[split].cache_files}
