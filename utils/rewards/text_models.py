"""A sequence classifier as a judge of replies."""

from collections.abc import Sequence
from typing import Any

import funcy
import torch

from ..data.samples import Sample
from ..errors import UserError
from ..hub import load_from_transformers
from .judge import Judge, Setup, need

_BATCH_TOKENS = 4096


def reward_model(name: str, setup: Setup) -> Judge:
    """Its one output, or the log-probability of its last class."""
    model = load_from_transformers("AutoModelForSequenceClassification", name, "reward", dtype=torch.float32)
    if not any("SequenceClassification" in kind for kind in model.config.architectures or ()):
        raise UserError(f"reward=model:{name} is no sequence classifier, so its scores would be random. Choose one.")
    model.to(setup.device).eval()
    tokenizer = load_from_transformers("AutoTokenizer", name, "reward")
    # A decoder finds a row's end by the padding id in its config.
    can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id

    @torch.inference_mode()
    def judge(samples: Sequence[Sample]) -> list[float]:
        rows = [_encode(tokenizer, sample) for sample in samples]
        lengths = [len(row["input_ids"]) for row in rows]
        shortest_first = sorted(range(len(rows)), key=lengths.__getitem__)
        scores = torch.zeros(len(rows))
        for batch in funcy.chunks(max(1, _BATCH_TOKENS // max(lengths)) if can_pad else 1, shortest_first):
            inputs = tokenizer.pad([rows[i] for i in batch], padding=can_pad, return_tensors="pt")
            logits = model(**inputs.to(setup.device)).logits.cpu()  # (rows, classes)
            scores[batch] = (logits if logits.shape[1] == 1 else logits.log_softmax(dim=1))[:, -1]
        return scores.tolist()

    tokenizer.padding_side = "right"  # so that positions stay as they are in a row alone
    return judge


def _encode(tokenizer: Any, sample: Sample) -> Any:
    prompt = sample["prompt"]
    reply = need(sample, "text")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not tokenizer.chat_template:
        return tokenizer("\n".join(turn["content"] for turn in turns), reply, truncation=True)
    is_marked = isinstance(prompt, str) and any(mark in prompt for mark in tokenizer.all_special_tokens)
    if is_marked and "prompt_ids" not in sample:
        raise UserError(
            f"The prompt of {sample['id']} is in a chat template already. Filter the pairs before preparing them."
        )
    return tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}])
