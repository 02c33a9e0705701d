"""The examples that a GPT trains and validates on: those that fit, are wanted and are at hand, with their draws."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..data.batch import RowShape
from ..data.conditioning import NONE, Chances, Conditioning, read_artists, read_originals
from ..data.examples import Rows, Windows
from ..data.folder import Data, open_data
from ..data.lengths import Needs
from ..data.selection import (
    by_data_set,
    describe_filter,
    examples_of,
    parse_weights,
    read_filter,
    select,
    tell_of_left_out,
    without_misfits,
)
from ..data.stand_ins import stage_share
from ..errors import UserError
from ..files import fingerprint
from ..layouts.layout import Layout
from ..train.ranks import Ranks
from ..train.task import TaskData
from .evaluation import reranking_benchmark

_SHARES_IF_TRUE = {"allow_artist": 0.5, "allow_cover": 1.0, "infill_augment": 0.25, "dropout_semantic": 0.1}
_MIN_FRAMES = 8  # for a context, its mark and a target
_ByRow = dict[str, np.ndarray]  # for each split


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What pretraining does to its rows. train_pretrain.py explains the fields."""

    allow_artist: float | bool
    allow_cover: float | bool
    infill_augment: float | bool
    dropout_semantic: float | bool
    text_dropout: float
    tag_dropout: float
    suppress_text: bool
    depth_share: float
    sentence_windows: bool
    prefix_crop_probability: float
    prefix_crop_min_tokens: int

    @property
    def shares(self) -> dict[str, float]:
        return {
            name: usual if vars(self)[name] is True else float(vars(self)[name])
            for name, usual in _SHARES_IF_TRUE.items()
        }

    def check(self, data: Data, shape: RowShape) -> None:
        if (self.sentence_windows or self.prefix_crop_probability) and data.kind != "corpus":
            name = "sentence_windows" if self.sentence_windows else "prefix_crop_probability"
            raise UserError(
                f"{name} needs documents (text files, or a 'text' column alone), not {data.kind}. Leave it out."
            )
        if self.suppress_text and (self.text_dropout or shape.use_text_loss):
            raise UserError("suppress_text hides every prompt, so text_dropout and use_text_loss have none. Drop one.")
        if (self.allow_artist or self.allow_cover or self.infill_augment) and shape.max_frames < _MIN_FRAMES:
            raise UserError(f"A context needs rows of {_MIN_FRAMES} frames besides the delay. Raise block_size.")

    def apply(self, examples: Rows | Windows, seed: int | None, links: list[_ByRow], **options: Any) -> Rows | Windows:
        """Validation has no `seed`. It gets the same kinds of context, the same each time, and no crops or dropout."""
        split, layout = examples.split, cast(Layout, examples.layout)
        if isinstance(examples, Windows):
            ends = np.array(layout.tokenizer.ends_a_line()) if self.sentence_windows else None
            crop, least = self.prefix_crop_probability, self.prefix_crop_min_tokens
            return replace(examples, seed=seed, ends_a_line=ends, crop_probability=crop, crop_min_tokens=least)
        if not layout.shape.audio_streams:
            return examples
        chances = [*self.shares.values(), self.text_dropout, 1 - self.depth_share, self.tag_dropout]
        chances = chances[:3] if seed is None else chances
        artists, originals = (by_split.get(split.name) for by_split in links)
        keeps_start = layout.says_whole_prompt or seed is None
        conditioning = Conditioning(
            split, layout, seed or 0, Chances(*chances), artists, originals, keeps_start, **options
        )
        return replace(examples, conditioning=conditioning)


def rule_for_long_rows(data: Data, *, long_rows: str, block_size: int | None, t_audio: int | None) -> str:
    if long_rows != "auto":
        return long_rows
    if block_size is None and t_audio is None:
        return "leave_out"
    return "force" if data.fixed_width else "cut"  # such shards are made wider than a row, to draw windows from


def training_data(
    data: Data,
    layout: Layout,
    ranks: Ranks,
    seed: int,
    rule: str,
    is_checked: bool,
    augmentation: Augmentation | None,
    *,
    batch_size: int,
    weights_multiplier: str | None,
    filtered_indices_path: str | None,
    debug_val_only: bool,
    dry_run: bool,
    local_data_shard_dir: str | None,
    allow_data_shard_reuse: bool,
    pack: bool = False,
    eval_tasks: list[str] | None = None,
) -> TaskData:
    """With no `augmentation`, of pairs."""
    paired, is_kept = augmentation is None, None
    if filtered_indices_path and debug_val_only:
        raise UserError("filtered_indices_path lists training rows, which debug_val_only doesn't read. Drop one.")
    if filtered_indices_path:
        is_kept = read_filter(Path(filtered_indices_path), data)
        ranks.say(describe_filter(is_kept, data))
    kept = None if is_kept is None else fingerprint(is_kept.tobytes().hex())
    identity: dict[str, Any] = {"long_rows": rule, "data": data.fingerprint, "filter": kept, "data_seed": seed}
    splits = {
        name: _fitting(examples_of(data, name, layout, paired), data, rule, is_checked, ranks) for name in data.splits
    }
    if is_staged := bool(local_data_shard_dir and not dry_run):
        share = (Path(local_data_shard_dir or ""), ranks.node, ranks.n_nodes, allow_data_shard_reuse)
        local = open_data(*ranks.on_each_node(partial(stage_share, data, *share)))
        splits = {name: _share_of(examples_of(local, name, layout, paired), whole) for name, whole in splits.items()}
    every, val = splits["val" if debug_val_only else "train"], splits["val"]
    if augmentation:
        augmentation.check(data, layout.shape)
        artists = ranks.on_main(lambda: _artists(data, is_kept)) if augmentation.allow_artist else {}
        originals = ranks.on_main(lambda: _originals(data)) if augmentation.allow_cover else {}
        apply = partial(augmentation.apply, frame_rate=data.frame_rate, takes_any_window=rule == "force")
        every, val = apply(every, seed, [artists, originals]), apply(val, None, [artists, originals])
        links = [
            array.tobytes().hex() for array in (*artists.values(), *originals.values())
        ]  # metas have no fingerprint
        identity |= augmentation.shares | {"links": fingerprint(links) if links else None}
    train = select(every, is_kept, parse_weights(weights_multiplier, list(data.datasets)), seed)
    if max(ranks.gather(len(train))) == 0:
        raise UserError(
            f"No {every.split.name} rows of {data.path} are left to train on. Check weights_multiplier and t_audio."
        )
    if share_cut := every.share_cut():
        ranks.say(f"{share_cut:.1%} of training rows are cut to fit block_size={layout.shape.block_size}")
    tasks = {f"eval_tasks/{Path(file).name}": Path(file) for file in eval_tasks or ()}
    if len(tasks) < len(eval_tasks or ()):
        raise UserError("eval_tasks are logged by file name, and two have the same. Rename one.")
    return TaskData(
        train=train,
        val={"val": val} | {f"val/{name}": own for name, own in by_data_set(val, data).items()},
        seed=seed,
        examples_per_batch=batch_size // (2 if paired else 1),
        identity=identity,
        positions_per_batch=batch_size * layout.shape.block_size if pack else None,
        benchmarks={name: reranking_benchmark(path, layout, "sum", batch_size) for name, path in tasks.items()},
        is_staged=is_staged and not debug_val_only,
    )


def _fitting(every: Rows | Windows, data: Data, rule: str, is_checked: bool, ranks: Ranks) -> Rows | Windows:
    shape, kept = every.layout.shape, every.scorable()
    causes = Counter({f"have a context that fills t_audio={shape.t_audio}": len(every) - len(kept)})
    if is_checked:
        kept, more_causes = without_misfits(kept, rule, data.frame_rate)
        causes += more_causes
    what = f"{every.split.name} {'pairs' if every.is_paired else 'rows'}"
    if is_checked and (every.split.name == "train" or not len(kept)):
        tell_of_left_out(causes, len(every), what, _way_to_fit(Needs.of(data), shape, rule), ranks.say)
    elif causes.total():
        ranks.say(f"left out {causes.total():,} of {len(every):,} {what} that don't fit")
    return kept


def _way_to_fit(needs: Needs, shape: RowShape, rule: str) -> str:
    if shape.audio_streams:
        return (
            f"Set --t_text={needs.prompt} --t_audio={needs.length + max(shape.delays)} --block_size=None to keep them "
            "whole. If the prompts are tags or captions that hold for any window, add --long_rows=force."
        )
    remedy = f"Set --block_size={needs.length} to keep them whole."
    if needs.length > (shape.max_position_embeddings or needs.length):
        remedy = f"The model reads at most {shape.max_position_embeddings} positions, so shorten or remove those rows."
    cutting = " With --long_rows=cut, a row loses the start of its prompt, and stays if a pair's sides still differ."
    return remedy + cutting if rule == "leave_out" else remedy


def _share_of(share: Rows | Windows, whole: Rows | Windows) -> Rows | Windows:
    """Those of this node's rows that `whole` has kept."""
    if isinstance(whole, Windows) or whole.members is None:
        return share
    return share.only(np.isin(share.split.index["number"] // whole.stride, whole.members))


def _artists(data: Data, is_kept: np.ndarray | None) -> _ByRow:
    """A row that the filter leaves out is no artist's excerpt either."""
    by_split = {split: read_artists(data, split) for split in data.splits}
    if data.kind == "pairs":  # a rejected side is no example of its artist
        for artists in by_split.values():
            artists[::2] = NONE
    if is_kept is not None:
        by_split["train"][~is_kept] = NONE
    if np.bincount(by_split["train"] + 1)[1:].max(initial=0) < 2:
        raise UserError(
            f"allow_artist needs training rows that share an 'artist' (or 'speaker') column's value, and "
            f"{data.path} has none. Add that column and prepare the data again, or leave the setting out."
        )
    return by_split


def _originals(data: Data) -> _ByRow:
    by_split = {split: read_originals(data, split) for split in data.splits}
    if (by_split["train"] == NONE).all():
        raise UserError(
            f"allow_cover needs a 'cover_of' column (in adopted shards, an idx_map), and no training row of "
            f"{data.path} has one. Add that column and prepare the data again, or leave the setting out."
        )
    return by_split
