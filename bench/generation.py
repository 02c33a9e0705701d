"""Tokens a second with SmolLM2-135M, beside transformers.generate and llama.cpp, on the same threads.

$ python -m bench.generation [LLAMA_BATCHED_BENCH]

That is the path of llama.cpp's program of that name, with llama-quantize beside it. The `gguf` package writes the
weights. All are in float32, unless their line says otherwise. The last lines say what fewer bits cost in quality.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.common import QUESTIONS, spread
from utils.data.batch import pack
from utils.errors import require
from utils.gpt.loaded_model import LoadedModel
from utils.layouts.layout import Prompt
from utils.model_files import find_model
from utils.nn.attention import SegmentAttention
from utils.nn.generation import Sampling
from utils.train.hardware import tune

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU = torch.device("cpu")
_GGUF_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
_GGUF_NAMES |= {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "norm": "output_norm"}
_GGUF_NAMES |= {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "embed_tokens": "token_embd"}


def _ours(model: LoadedModel, texts: list[Any], n_each: int, temperature: float, limit: int) -> int:
    prompts, sampling = [Prompt("", text, {}) for text in texts], Sampling(temperature, max_new_tokens=limit)
    jobs = [(i, k) for i in range(len(texts)) for k in range(n_each)]
    return sum(len(one["ids"]) for one in model.sample(model.layout.requests(prompts, print), jobs, sampling, 0))


def _theirs(model: Any, inputs: Any, **options: Any) -> int:
    torch.manual_seed(0)
    is_end = model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :] == model.config.eos_token_id
    return int((is_end.cumsum(dim=1) - is_end.int() == 0).sum())


def _write_gguf(model: Any, path: Path) -> None:
    """For timing only: it has no tokenizer, and its queries and keys aren't in llama.cpp's order."""
    config, writer = model.config, require("gguf", "This benchmark").GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in model.named_parameters():
        parts = name.split(".")
        block = f"blk.{parts[2]}." if parts[1] == "layers" else ""
        writer.add_tensor(f"{block}{_GGUF_NAMES[parts[-2]]}.weight", weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama_cpp(program: str, weights: Path, n_rows: int) -> float:
    """Its own figure for steps alone, with no prompt, no draws and no row that ends."""
    flags = f"-t {torch.get_num_threads()} -c {n_rows * 256} -npp 8 -ntg 32 -npl {n_rows} --output-format jsonl"
    output = subprocess.run([program, "-m", weights, *flags.split()], capture_output=True, text=True, check=True)
    return json.loads(next(line for line in output.stdout.splitlines() if line.startswith("{")))["speed_tg"]


def _rate(work: Callable[[], float]) -> Callable[[], float]:
    def timed() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return timed


def _rate_of_steps(write: Callable[[int], int]) -> Callable[[], float]:
    """Without the prompt, as in llama.cpp's figure. `write` gets a limit, and returns how many tokens it wrote."""

    def timed() -> float:
        (_, start), (n_few, middle), (n_many, end) = [(write(limit), time.perf_counter()) for limit in (4, 1, 65)]
        return (n_many - n_few) / ((end - middle) - (middle - start))

    return timed


@torch.no_grad()
def _print_costs(models: dict[str, LoadedModel], chats: list[Any]) -> None:
    """On the float32 model's own replies, with each model's own head."""
    exact = models["float32"]
    requests = exact.layout.requests([Prompt("", chat, {}) for chat in chats], print)
    samples = exact.sample(requests, [(i, 0) for i in range(len(chats))], Sampling(max_new_tokens=64), 0)
    batch = pack([exact.layout.drawn_row(0, *both) for both in zip(requests, samples, strict=True)], exact.layout.shape)
    logps = {}
    for name, model in models.items():
        hidden = model.sampler.model.hidden(batch.tokens, batch.position_ids, SegmentAttention(batch.segments))
        logits = model.sampler.logits(hidden[batch.targets["text"][0]], 1, torch.tensor(False))
        logps[name] = logits[:, 0].log_softmax(dim=1)
    true = logps.pop("float32")
    for name, logp in logps.items():
        divergence = F.kl_div(logp, true, reduction="batchmean", log_target=True)
        same = (logp.argmax(dim=1) == true.argmax(dim=1)).float().mean()
        print(f"{name}: KL {divergence:.5f} nats a token, and the same likeliest token in {same:.1%} of {len(true)}")


def _race(title: str, rates: dict[str, Callable[[], float]], n_rounds: int) -> None:
    rounds = [[rate() for rate in rates.values()] for _ in range(n_rounds)]
    print(title)
    for name, values in zip(rates, zip(*rounds, strict=True), strict=True):
        print(f"  {name}: {spread(values)}", flush=True)


def main() -> None:
    tune(_CPU, "float32")
    path = find_model(_MODEL, "checkpoint")
    models = {dtype: LoadedModel.open(path, _CPU, dtype) for dtype in ("float32", "float16", "int8")}
    theirs = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(_MODEL, padding_side="left")
    story = ["The long history of the river towns began when"]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    as_large = torch.ones(sum(weight.numel() for weight in theirs.parameters()))
    opening = tokenizer(story, return_tensors="pt")
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "max_new_tokens": 64}
    alone = {
        f"nanopref, {dtype}": _rate_of_steps(partial(_ours, model, story, 1, 0)) for dtype, model in models.items()
    }
    alone |= {
        "transformers": _rate_of_steps(lambda limit: _theirs(theirs, opening, do_sample=False, max_new_tokens=limit)),
        "reading as many bytes as the weights have": _rate(lambda: len([as_large.sum() for _ in range(10)])),
    }
    groups = {
        "nanopref": _rate(lambda: _ours(models["float32"], chats, 8, 1, 64)),
        "transformers": _rate(lambda: _theirs(theirs, asked, **options)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:]:
            _write_gguf(theirs, weights := Path(scratch) / "model.gguf")
            alone["llama.cpp"] = lambda: _llama_cpp(sys.argv[1], weights, 1)
            for kind in ("F16", "Q8_0"):
                line = [Path(sys.argv[1]).with_name("llama-quantize"), weights, weights.with_stem(kind), kind]
                subprocess.run(list(map(str, line)), capture_output=True, check=True)
                alone[f"llama.cpp, {kind}"] = partial(_llama_cpp, sys.argv[1], weights.with_stem(kind), 1)
            groups["llama.cpp"] = lambda: _llama_cpp(sys.argv[1], weights, 128)
        _race("one greedy row", alone, n_rounds=3)
        _race("16 questions x 8 replies, each to its end or to 64 tokens", groups, n_rounds=1)
    _print_costs(models, chats)


if __name__ == "__main__":
    main()
