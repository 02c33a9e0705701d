"""The run folder: who may write it, whether a command may go on with the run in it, and with which settings."""

import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import funcy

from ..errors import UserError
from ..files import checked, is_ours, read_json, refuse_to_replace, remove, write_json
from ..model_files import has_finished
from ..resuming import ADDED, differences, migrated
from ..settings import Config
from .ranks import place

FORMAT = 2  # of config.json; 1 had no began_in_format, configs or given
PRELOADED = "preloaded"  # the run's own copy of the model that it starts from
STOP_NOTE = ".stopped"  # holds the signal on which a rank has left during the report
_OUTPUTS = (
    "summary.json",
    "checkpoints",
    "model",
    "best",
    PRELOADED,
    "report.html",
    "metrics.jsonl",
    "metrics.csv",
    "tensorboard",
    "progress.json",
    "environment.json",
    "calibration.json",
    STOP_NOTE,
)
_OF_ITS_END = ("summary.json", "model", "report.html", "calibration.json", STOP_NOTE)
_WAYS_OUT = "Use a new out_dir, or add --overwrite=True to discard that run."
_OF_ONE_LAUNCH = (
    *("out_dir", "resume", "overwrite", "dry_run", "eval_only"),
    *("master_addr", "master_port", "shard_group_size"),
    *("dummy_data", "debug_val_only"),  # or a real run could go on from a trial
)
_INPUTS = {"data_dir", "prompts", "preload_checkpoint"}  # an edit to one of these is the user's, and no upgrade


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """`run` in config.json."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    launch: str | None = field(default_factory=lambda: _launch())
    n_steps: int
    decay_iters: int
    started_from: dict[str, Any] | None
    identity: dict[str, Any]
    hub_revisions: dict[str, str] = field(default_factory=dict)
    began_in_format: int = 1
    configs: list[str] | None = None  # the shipped ones that its commands have named; None: unknown
    given: list[str] = field(default_factory=list)  # in order


class RunFolder:
    """Used by the main rank alone. Only `begin` changes anything."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def saved_run(self) -> RunRecord | None:
        path = self.path / "config.json"
        if not is_ours(path, "run"):
            return None
        return checked(RunRecord, read_json(path, FORMAT)["run"], path)

    def kept_run(self, overwrite: bool) -> RunRecord | None:
        """The saved run, unless it has nothing to lose or is to be discarded."""
        saved = self.saved_run()
        has_work = self._has_checkpoint() or (self.path / "model").exists() or (self.path / "best").exists()
        if saved is None or not has_work:
            return None
        is_own_work = is_restart() and saved.launch == _launch()  # of a requeued job, which keeps it
        return None if overwrite and not is_own_work else saved

    def resumed_run(
        self, new: RunRecord, has_own_decay: bool, resume: str | bool, overwrite: bool, eval_only: bool
    ) -> RunRecord | None:
        """The record of the run that this command goes on with. None if it starts the `new` one."""
        if self.saved_run() is None:
            refuse_to_replace(self.path / name for name in (*_OUTPUTS, "config.json"))
        if resume is True and not self._has_checkpoint():
            raise UserError(f"resume=True, but {self.path} has no checkpoint. Check out_dir, or use --resume=auto.")
        saved = self.kept_run(overwrite)
        if saved is None:
            return None
        ways_out = f"Use a new out_dir, with --preload_checkpoint={self.path}." if eval_only else _WAYS_OUT
        if eval_only and not self._has_checkpoint():
            raise UserError(f"{self.path} holds a run with no checkpoint to evaluate. {ways_out}")
        if resume is False and not overwrite:
            raise UserError(f"resume=False, but {self.path} already holds a run. {ways_out}")
        decay_iters = new.decay_iters if has_own_decay else saved.decay_iters
        before, now = saved.identity, new.identity
        if new.n_steps <= saved.n_steps:  # only a longer run may change these
            before = before | {"max_iters": saved.n_steps, "lr_decay_iters": saved.decay_iters}
            now = now | {"max_iters": new.n_steps, "lr_decay_iters": decay_iters}
        if changes := differences(before, now):
            raise UserError(f"{self.path} holds a run with other settings: {changes}. {ways_out}")
        if not (self._has_checkpoint() or (self.path / "model").exists()):  # it died before its first checkpoint
            return None
        configs = None if saved.configs is None else sorted({*saved.configs, *(new.configs or ())})
        return replace(
            new, id=saved.id, decay_iters=decay_iters, began_in_format=saved.began_in_format, configs=configs
        )

    def is_complete(self, n_steps: int) -> bool:
        saved = self.saved_run()
        return saved is not None and saved.n_steps == n_steps and has_finished(self.path)

    def begin(self, record: RunRecord, resumes: bool, settings: Mapping[str, Any], environment: dict[str, Any]) -> None:
        for name in _OF_ITS_END if resumes else _OUTPUTS:
            remove(self.path / name)
        write_json(self.path / "config.json", {"format": FORMAT, **settings, "run": asdict(record)})
        write_json(self.path / "environment.json", {"format": 1, **environment})

    def _has_checkpoint(self) -> bool:
        return bool(saved_steps(self.path / "checkpoints"))


def is_restart() -> bool:
    return any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _launch() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")


def settings_of_the_run(config: Config) -> dict[str, Any]:
    """The settings that a resumed run takes from its config.json, so that no new default strands it.

    Flags and the user's own config files come first, and then the run's own values. Those come before the shipped
    configs that it began with, since an upgrade may edit them.
    """
    _find_run_of_format_1(config)
    run = RunFolder(Path(config.out_dir)).kept_run(config.overwrite)
    if run is None or migrated(run.identity).get("trainer") != config.script.name:
        return {}
    stored = funcy.project(ADDED, config) | read_json(Path(config.out_dir) / "config.json")
    own_configs = (
        names for file, names in shipped_configs(config.files).items() if run.configs is None or file in run.configs
    )
    from_shipped = set(funcy.cat(own_configs)) - _INPUTS
    from_user = set(config.given) - from_shipped
    not_restored = {*_OF_ONE_LAUNCH, *from_user}
    if from_user & {"max_iters", "epochs"}:  # or the stored one would still end the run
        not_restored |= {"max_iters", "epochs"} - from_shipped
    settings = funcy.omit(funcy.omit(stored, run.given) | {name: stored.get(name) for name in run.given}, not_restored)
    if _is_floor_implied(stored) and "min_lr" in settings:
        settings["min_lr"] = None

    rank, n_ranks, *_ = place()
    rows_at_once = settings.get("batch_size", config.batch_size) * n_ranks
    n_micro_steps, rest = divmod(migrated(run.identity).get("global_batch", 0), rows_at_once)
    if n_micro_steps and not rest and "gradient_accumulation_steps" in settings:
        settings["gradient_accumulation_steps"] = n_micro_steps

    chosen = sorted({*from_shipped, *run.given} & settings.keys() & config.keys())
    if (kept := [f"{name}={stored.get(name)}" for name in chosen if stored.get(name) != config[name]]) and rank == 0:
        print(f"note: this run keeps its own {', '.join(kept)}. A flag overrides that.")
    return settings


def shipped_configs(files: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Those of a command's config files that are ours, by name, each with the settings that it gives."""
    folder = Path(__file__).resolve().parents[2] / "config"
    shipped = [folder / name for name in (folder / "shipped.txt").read_text().split()]  # users keep theirs there too
    return {Path(file).name: names for file, names in files.items() if Path(file) in shipped}


def checks_rows(*, out_dir: str, overwrite: bool) -> bool:
    """A run that began in format 1 left no row out, and validated on test rows. It has to go on with the same rows."""
    run = RunFolder(Path(out_dir)).kept_run(overwrite)
    return run is None or run.began_in_format > 1


def _find_run_of_format_1(config: Config) -> None:
    """An out_dir may expand {dpo_beta}, whose default was then the same for every loss. Point it at such a run."""
    earlier = funcy.omit(funcy.project(config.defaults, ["dpo_beta", "logp_reduction"]), config.given)
    folder = Path(config.templates["out_dir"].format_map({**config, **earlier}))
    is_new = RunFolder(Path(config.out_dir)).kept_run(config.overwrite) is None
    run = RunFolder(folder).kept_run(config.overwrite) if is_new else None
    if run and run.began_in_format == 1 and earlier.items() <= read_json(folder / "config.json").items():
        config["out_dir"] = str(folder)


def _is_floor_implied(stored: dict[str, Any]) -> bool:
    """config.json has the floor that the schedule came to, also where none was given."""
    has_no_floor = stored.get("lr_schedule") in ("constant", "converging")
    return has_no_floor or stored.get("min_lr") == stored.get("learning_rate", 0) / 10


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(match[1]) for path in folder.glob("iter_*") if (match := re.fullmatch(r"iter_(\d+)", path.name)))
