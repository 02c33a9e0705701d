"""What train_grpo.py starts from: prompts, a model to tune, and rewards."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from configurator import Config

import funcy
import numpy as np
import torch

from utils.data.folder import is_data_folder, open_data
from utils.data.lengths import Needs
from utils.errors import UserError
from utils.files import fingerprint
from utils.gpt.architecture import settle_architecture
from utils.gpt.ground_truth import with_recordings
from utils.gpt.loaded_model import frozen_copy
from utils.gpt.policy import Policy
from utils.gpt.prompter import Prompter
from utils.gpt.reward_gradient import require_gradient
from utils.gpt.rollouts import PromptSet, RolloutMaker
from utils.gpt.starting_model import adapter_to_train, open_preloaded, starting_model
from utils.gpt.storage import StoredModel
from utils.nn.lora import Adapter
from utils.nn.sampling import Sampling
from utils.nn.scoring import sum_dtype
from utils.prepare.prompt_splits import require_whole_prompts, split_prompts
from utils.rewards.judges import Rewards, hears_voices, sources_of
from utils.train.interfaces import Task, TaskData
from utils.train.ranks import Ranks
from utils.train.resuming import checks_rows
from utils.train.run import Run

_USUAL_TOKENS = 256
_USUAL_SECONDS = 30
# A resumed run compares what these lead to, or they don't change its updates.
_NOT_COMPARED = frozenset(
    (
        *("prompts", "data_dir", "val_prompts", "val_fraction", "sample_batch_size", "decoder"),
        *("preload_checkpoint", "local_cache_dir", "lora_r", "lora_alpha", "lora_targets"),
    )
)


@dataclass(frozen=True, kw_only=True)
class OnlineInputs:
    task: Task
    stored: StoredModel
    adapter: Adapter | None
    prompter: Prompter
    sets: dict[str, PromptSet]
    sampling: Sampling
    new_policy: Callable[..., Policy]


def open_online_inputs(config: Config, ranks: Ranks, has_reference: bool) -> OnlineInputs:
    preloaded, stored = open_preloaded(config, ranks, needed_by="Online tuning")
    assert preloaded and stored
    processor = stored.processor.flattened_as(config.speech_format)
    stored = replace(stored, processor=processor.with_decoder(config.decoder, len(stored.config.audio_streams)))
    architecture = replace(settle_architecture(config, config.given, None, Needs(), stored.config, True), dropout=0.0)
    if config.max_new_tokens == "auto":
        config["max_new_tokens"] = _usual_limit(stored, Path(config.prompts or config.data_dir))
    sampling = Sampling.of(config, {})  # the objective is of the model's own distribution
    sampling.check(architecture)
    if not architecture.audio_streams:
        config.refuse(["cut_prompts", "semantic_codebook_weight", "last_codebook_weight"], "this is a text model")
    prompter = Prompter(stored.path, architecture, stored.processor, ranks.device)
    if config.objective == "diffro":
        require_gradient(config, prompter)
    sets = _prompt_sets(config, ranks, prompter)
    adapter = adapter_to_train(config, stored)
    new_policy = partial(
        Policy,
        temperatures=sampling.temperatures(architecture),
        n_slots=config.sample_batch_size or config.batch_size,
        has_reference=has_reference,
    )
    model = starting_model(config, ranks, architecture, stored, adapter, stored.processor, True, new_policy)[0]
    train = sets["train"]
    task = Task(
        model=model,
        data=TaskData(
            train=train,
            val={"val": sets["val"]},
            seed=config.seed,
            examples_per_batch=config.batch_size // config.num_samples,
        ),
        preloaded=preloaded.noting(stage=architecture.stage),
        identity={
            "trainer": "train_grpo.py",
            "prompt_inputs": prompter.fingerprint(train.requests),
            "val_inputs": prompter.fingerprint(sets["val"].requests),  # best/ and the warnings compare validations
            "prompt_fields": fingerprint([str(prompt.fields) for prompt in train.prompts]),
            "reward_sources": fingerprint(sources_of(config.reward)),
            "weights": preloaded.record["weights"],
            "adapter": adapter and [adapter.r, adapter.alpha, *adapter.targets],
            **asdict(architecture),
        },
        covered_settings=_NOT_COMPARED,
        is_likelihood=False,
        is_online=True,
    )
    return OnlineInputs(
        task=task,
        stored=stored,
        adapter=adapter,
        prompter=prompter,
        sets=sets,
        sampling=sampling,
        new_policy=new_policy,
    )


def rollout_maker(config: Config, inputs: OnlineInputs, run: Run) -> RolloutMaker:
    """This loads the judges."""
    device, dtype = run.ranks.device, getattr(torch, run.plan.dtype)
    settings = (config.asr_choices, config.whisper_seconds, config.language, config.max_silence_seconds, dtype)
    weights = inputs.sets["train"].layout.stream_weights(config.semantic_codebook_weight, config.last_codebook_weight)
    is_drawn = np.array([*inputs.sampling.temperatures(inputs.prompter.config).values()]) > 0
    compares_samples = config.objective != "diffro"
    if compares_samples and not is_drawn.all():  # in a greedy stream, they can't differ by chance
        weights = list(weights * is_drawn / (weights * is_drawn).sum())
    return RolloutMaker(
        model=run.model,
        unless_stopped=run.unless_stopped,
        adapter=inputs.adapter,
        prompter=inputs.prompter,
        sets=inputs.sets,
        stream_weights=torch.tensor(weights, dtype=sum_dtype(device), device=device),
        sampling=inputs.sampling,
        n_slots=config.sample_batch_size or config.batch_size,
        dtype=dtype,
        compile=run.model.is_compiled,
        seed=config.seed,
        rewards=Rewards(config.reward, device, *settings),
        eval_rewards=Rewards(config.eval_reward, device, *settings) if config.eval_reward else None,
        cut_penalty=config.cut_penalty,
        repeat_penalty=config.repeat_penalty,
        compares_samples=compares_samples,
    )


def reference_policy(inputs: OnlineInputs, run: Run) -> Callable[..., Any]:
    """The starting model, whole on each rank: fresh samples leave nothing to cache."""
    device, dtype = run.ranks.device, getattr(torch, run.plan.dtype)
    with torch.device("meta"):
        policy = inputs.new_policy(inputs.prompter.config)
    frozen_copy(policy, inputs.stored.merged().tensor, device, dtype)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)(policy)


def _usual_limit(stored: StoredModel, source: Path) -> int | None:
    """An audio model's t_audio follows its data already. A text model's context may be far longer than any reply."""
    speech, codec = stored.processor.flattened, stored.processor.codec
    if stored.config.audio_streams:
        return None
    limit = round(_USUAL_SECONDS * codec.frame_rate) * len(speech.streams) if speech and codec else _USUAL_TOKENS
    splits = open_data(source, "").splits.values() if is_data_folder(source) else ()
    return max([limit, *(int(np.diff(split.spans).max(initial=0)) for split in splits)])


def _prompt_sets(config: Config, ranks: Ranks, prompter: Prompter) -> dict[str, PromptSet]:
    source = config.prompts or config.data_dir
    if not Path(source).exists():
        raise UserError(f"There are no prompts at {source}. Give a file of them, or a data folder, as --prompts.")
    for path in map(Path, filter(None, [source, config.val_prompts])):
        if is_data_folder(path):
            require_whole_prompts(path, prompter.processor, prompter.path, ranks.say)
    is_given, is_checked = "val_fraction" in config.given, checks_rows(config)
    splits = split_prompts(
        source, config.val_prompts, config.val_fraction, is_given, config.chat, is_checked, ranks.say
    )
    reads_prompts = not prompter.config.audio_streams or prompter.config.t_text > 1
    empty = (one for one in funcy.cat(splits.values()) if not (str(one.text).strip() or one.context))
    if is_checked and reads_prompts and (first := next(empty, None)):
        raise UserError(f"{first.origin}: the prompt is empty. Fill it in, or remove the row.")
    if not splits["val"]:
        config.refuse(["eval_reward"], "no prompts are held out")
    if config.debug_val_only:
        splits["train"] = splits["val"] or splits["train"]
    layout = replace(prompter.config, use_text_loss=False)
    sets = {}
    for split, prompts in splits.items():
        if hears_voices([*config.reward, *(config.eval_reward or [])]):
            prompts = with_recordings(prompts, Path(config.val_prompts or source if split == "val" else source))
        requests = prompter.requests(prompts, ranks.say, config.cut_prompts)
        sets[split] = PromptSet(split, prompts, requests, layout, config.num_samples, config.max_new_tokens)
    return sets
