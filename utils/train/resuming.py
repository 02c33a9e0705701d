"""A run that goes on takes its settings from its own config.json, so that no new default strands it."""

from pathlib import Path
from typing import Any

from configurator import Config

import funcy

from utils.files import read_json
from utils.identity import ADDED, migrated
from utils.train.folder import RunFolder, RunRecord
from utils.train.ranks import place

_OF_ONE_LAUNCH = (
    *("out_dir", "resume", "overwrite", "dry_run", "eval_only"),
    *("master_addr", "master_port", "shard_group_size"),
    *("dummy_data", "debug_val_only"),  # or a real run could go on from a trial
)
_INPUTS = {"data_dir", "prompts", "preload_checkpoint"}  # an edit to one of these is the user's, and no upgrade


def settings_of_the_run(config: Config) -> dict[str, Any]:
    """Those that the command doesn't give. Nor do its own shipped configs give any, since an upgrade may edit them."""
    if _kept_run(config) is None:
        config["out_dir"] = _named_by_earlier_defaults(config) or config.out_dir
    run = _kept_run(config)
    if run is None or migrated(run.identity).get("trainer") != config.script.name:
        return {}
    stored = funcy.project(ADDED, config) | read_json(Path(config.out_dir) / "config.json")
    own_configs = (
        names for file, names in shipped_configs(config).items() if run.configs is None or file in run.configs
    )
    yielding = set(funcy.cat(own_configs)) - _INPUTS
    commanded = set(config.given) - yielding
    left_alone = {*_OF_ONE_LAUNCH, *commanded}
    if commanded & {"max_iters", "epochs"}:  # or the stored one would still end the run
        left_alone |= {"max_iters", "epochs"} - yielding
    settings = funcy.omit(funcy.omit(stored, run.given) | {name: stored.get(name) for name in run.given}, left_alone)
    if _is_floor_implied(stored) and "min_lr" in settings:
        settings["min_lr"] = None

    rank, n_ranks, *_ = place()
    rows_at_once = settings.get("batch_size", config.batch_size) * n_ranks
    n_micro_steps, rest = divmod(migrated(run.identity).get("global_batch", 0), rows_at_once)
    if n_micro_steps and not rest and "gradient_accumulation_steps" in settings:
        settings["gradient_accumulation_steps"] = n_micro_steps

    chosen = sorted({*yielding, *run.given} & settings.keys() & config.keys())
    if (kept := [f"{name}={stored.get(name)}" for name in chosen if stored.get(name) != config[name]]) and rank == 0:
        print(f"note: this run keeps its own {', '.join(kept)}. A flag overrides that.")
    return settings


def shipped_configs(config: Config) -> dict[str, tuple[str, ...]]:
    """By file name: the settings that each of the command's gives."""
    folder = config.script.parent / "config"
    shipped = [folder / name for name in (folder / "shipped.txt").read_text().split()]  # users keep theirs there too
    return {Path(file).name: names for file, names in config.files.items() if Path(file) in shipped}


def checks_rows(config: Config) -> bool:
    """A run that began in format 1 left no row out, and validated on test rows. It has to go on with the same rows."""
    run = _kept_run(config)
    return run is None or run.began_in_format > 1


def _kept_run(config: Config) -> RunRecord | None:
    return RunFolder(Path(config.out_dir)).kept_run(config.overwrite)


def _named_by_earlier_defaults(config: Config) -> str | None:
    """A folder's name may hold a beta. In format 1, every loss took the script's."""
    earlier = funcy.omit(funcy.project(config.defaults, ["dpo_beta", "logp_reduction"]), config.given)
    folder = Path(config.templates["out_dir"].format_map({**config, **earlier}))
    run = RunFolder(folder).kept_run(config.overwrite)
    is_theirs = (
        run and run.began_in_format == 1 and funcy.project(read_json(folder / "config.json"), earlier) == earlier
    )
    return str(folder) if is_theirs else None


def _is_floor_implied(stored: dict[str, Any]) -> bool:
    """config.json has the floor that the schedule came to, also where none was given."""
    has_no_floor = stored.get("lr_schedule") in ("constant", "converging")
    return has_no_floor or stored.get("min_lr") == stored.get("learning_rate", 0) / 10
