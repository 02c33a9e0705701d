"""Open what train_grpo.py starts from: prompts, and a model to tune."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import funcy
import numpy as np
import torch

from ..data.folder import is_data_folder, open_data
from ..data.lengths import Needs
from ..errors import UserError
from ..files import fingerprint
from ..hub import load_from_transformers
from ..layouts import layout_of
from ..layouts.layout import Layout, Prompt, fingerprint_of
from ..nn.generation import Sampling
from ..nn.lora import settle_adapter
from ..nn.scoring import sum_dtype
from ..prepare.prompts import require_whole_prompts, split_prompts, with_recordings
from ..rewards.judges import hears_voices, parse_rewards, sources_of
from ..settings import Config
from ..train.folder import RunFolder, checks_rows
from ..train.preloading import find_preloaded
from ..train.ranks import Ranks
from ..train.task import Task, TaskData
from .architecture import ARCHITECTURE_NAMES, settle_architecture
from .loaded_model import frozen_copy, processor_for
from .rollouts import OnlineInputs, Policy, PromptSet
from .starting_model import open_start, starting_model

_USUAL_TOKENS = 256
_USUAL_SECONDS = 30
# A resumed run compares what these lead to, or they don't change its updates.
_NOT_COMPARED = ("prompts", "val_prompts", "val_fraction", "sample_batch_size", "lora_r", "lora_alpha", "lora_targets")


def open_online_inputs(config: Config, ranks: Ranks, has_reference: bool) -> OnlineInputs:
    """This is as far as the settings go: each part below gets those that it names."""
    start = config.call(open_start, config.call(find_preloaded, ranks), ranks, is_tuned=True)
    stored = start.stored
    assert stored
    settled = settle_architecture(config.only(ARCHITECTURE_NAMES), None, Needs(), stored.config, strict=True)
    architecture = replace(settled, dropout=0.0)
    layout = layout_of(replace(architecture, use_text_loss=False), config.call(processor_for, stored))
    layout.refuse(config)
    if not architecture.audio_streams:
        config.refuse(["semantic_codebook_weight", "last_codebook_weight"], "this is a text model")
    if config.objective == "diffro":
        _require_spectra(layout)

    source = config.prompts or config.data_dir
    if not Path(source).exists():
        raise UserError(f"There are no prompts at {source}. Give a file of them, or a data folder, as --prompts.")
    for folder in filter(is_data_folder, map(Path, filter(None, [source, config.val_prompts]))):
        require_whole_prompts(folder, layout.processor, stored.path, ranks.say)
    if config.max_new_tokens == "auto":
        config["max_new_tokens"] = _usual_limit(layout, Path(source))
    is_given, is_checked = "val_fraction" in config.given, config.call(checks_rows)
    splits = split_prompts(
        source, config.val_prompts, config.val_fraction, is_given, config.chat, is_checked, ranks.say
    )
    empty = (one for one in funcy.cat(splits.values()) if not (str(one.text).strip() or one.context))
    if is_checked and (not architecture.audio_streams or architecture.t_text > 1) and (first := next(empty, None)):
        raise UserError(f"{first.origin}: the prompt is empty. Fill it in, or remove the row.")
    if not splits["val"]:
        config.refuse(["eval_reward"], "no prompts are held out")
    if config.debug_val_only:
        splits["train"] = splits["val"] or splits["train"]
    sets = {}
    for split, prompts in splits.items():
        if hears_voices([*config.reward, *(config.eval_reward or [])]):
            prompts = with_recordings(prompts, Path(config.val_prompts or source if split == "val" else source))
        requests = layout.requests(prompts, ranks.say, config.cut_prompts)
        sets[split] = PromptSet(split, prompts, requests, layout, config.num_samples, config.max_new_tokens)
    identity = {
        "prompt_inputs": fingerprint_of(sets["train"].requests),
        "val_inputs": fingerprint_of(sets["val"].requests),  # best/ and the warnings compare validations
        "prompt_fields": config.call(_fields_fingerprint, sets["train"].prompts),
        "reward_sources": fingerprint(sources_of(config.reward)),
    }
    per_batch = config.batch_size // config.num_samples
    data = TaskData(
        train=sets["train"], val={"val": sets["val"]}, seed=config.seed, examples_per_batch=per_batch, identity=identity
    )

    sampling = Sampling.of(config, {})  # the objective is of the model's own distribution
    n_slots = config.sample_batch_size or config.batch_size
    new_policy = partial(Policy, layout=layout, sampling=sampling, n_slots=n_slots, has_reference=has_reference)
    adapter = config.call(settle_adapter, stored.adapter)
    model, _ = config.call(starting_model, architecture, layout.processor, start, adapter, ranks.say, True, new_policy)
    weights = np.array(layout.shape.stream_weights(config.semantic_codebook_weight, config.last_codebook_weight))
    is_drawn = np.array([*model.module.temperatures.values()]) > 0
    if config.objective != "diffro" and not is_drawn.all():  # in a greedy stream, samples can't differ by chance
        weights = weights * is_drawn / (weights * is_drawn).sum()
    task = Task(model, data, start.preloaded, _NOT_COMPARED, is_likelihood=False, is_online=True)
    on_device = torch.tensor(weights, dtype=sum_dtype(ranks.device), device=ranks.device)
    return OnlineInputs(task, stored, adapter, layout, sets, sampling, n_slots, on_device, new_policy)


def _fields_fingerprint(prompts: list[Prompt], *, out_dir: str, overwrite: bool) -> str:
    """A voice's recording counts by its name, so that the folder can move. Earlier runs have stored its whole path."""
    with_paths = fingerprint([str(prompt.fields) for prompt in prompts])
    run = RunFolder(Path(out_dir)).kept_run(overwrite)
    if run and with_paths in run.identity.values():
        return with_paths
    names = [{"speaker_audio": Path(path).name} if (path := one.fields.get("speaker_audio")) else {} for one in prompts]
    return fingerprint([str(prompt.fields | name) for prompt, name in zip(prompts, names, strict=True)])


def reference_policy(inputs: OnlineInputs, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    """The starting model, whole on each rank: fresh samples leave nothing to cache."""
    with torch.device("meta"):
        policy = inputs.new_policy(inputs.task.model.module.config)
    frozen_copy(policy, inputs.stored.merged().tensor, device, dtype)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)(policy)


def _usual_limit(layout: Layout, source: Path) -> int | None:
    """An audio model's t_audio follows its data already. A text model's context may be far longer than any reply."""
    if layout.shape.audio_streams:
        return None
    splits = open_data(source, "").splits.values() if is_data_folder(source) else ()
    longest_replies = (int(np.diff(split.spans).max(initial=0)) for split in splits)
    return max([layout.n_draws(_USUAL_SECONDS, _USUAL_TOKENS), *longest_replies])


def require_gradient(reward: list[str] | None) -> None:
    (name, spec), *others = parse_rewards(reward).items()
    is_asr = name.partition(":")[0] == "asr" and spec.weight == 1 and not others
    if not is_asr or load_from_transformers("AutoConfig", spec.model, "reward").model_type != "whisper":
        raise UserError(
            "objective=diffro follows the gradient of one Whisper. Set --reward=asr:openai/whisper-tiny, "
            "with no weight, and give other judges as eval_reward. For any other reward, set "
            "--objective=grpo --num_samples=8."
        )


def _require_spectra(layout: Layout) -> None:
    if not layout.player or layout.shape.depth_decoder or not layout.shape.audio_streams:
        raise UserError("objective=diffro needs an audio model with no depth decoder. Use objective=grpo.")
    layout.player.code_vectors()
