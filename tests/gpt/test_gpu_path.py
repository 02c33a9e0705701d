"""The CUDA path's counts, at the full-size shapes. Tensors on the meta device have shapes, and no values to compute."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.audio_steps import FULL_SIZE, random_rows
from model import GPT
from tests.helpers import ROOT, finish, launch, read_jsonl, run, spawn
from tests.rows import row_of
from utils.data.batch import pack
from utils.nn import attention
from utils.train.compiling import compiled

META = torch.device("meta")
CONFIG = replace(FULL_SIZE, attention_sliding_window_size=1024, global_every_n_layers=4)
COUNTING_COLLECTIVES = """
import json, runpy, sys
import torch.distributed as dist
from utils.train.step import Step

calls = []
for name in ("all_reduce", "all_gather_object", "barrier", "broadcast"):
    def counted(*args, name=name, real=getattr(dist, name), **options):
        calls.append(name + (" of the control group" if options.get("group") else ""))
        return real(*args, **options)
    setattr(dist, name, counted)

def micro_batches(step, real=Step.micro_batches):
    if dist.get_rank() == 0:
        print(json.dumps(calls), file=open("calls.jsonl", "a"))
    calls.clear()
    return real(step)

Step.micro_batches = micro_batches
runpy.run_module("train_dpo", run_name="__main__")
"""


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    with META:
        return GPT(CONFIG)


def pairs_batch(n_rows, seed=0):
    rows = random_rows(CONFIG, n_rows, True, np.random.default_rng(seed))
    return pack([row_of(CONFIG, row) for row in rows], CONFIG, group_size=2).to(META)


def test_one_graph_serves_every_layer_and_batch_and_an_idle_rank(model):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for block in model.layers:
        block.forward = compiled(block.forward, counter)
    for seed, n_rows in enumerate((8, 2, 0, 6)):
        model(pairs_batch(n_rows, seed)).sum().backward()
    assert counter.frame_count == 1
    assert sum("varlen" in str(node.target) for node in counter.graphs[0].graph.nodes) == 1


def test_a_pass_has_one_attention_call_a_layer_no_mask_no_repeated_keys_and_never_waits_for_the_device(model):
    """Reading a value back fails on the meta device."""
    calls, shapes, key_heads, batch = Counter(), set(), set(), pairs_batch(8)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            calls[function.name()] += 1
            shapes.update(tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            if function.name() == "torch_attn::_varlen_attn":
                key_heads.add(args[1].shape[1])
            return result

    with Watch():
        model(batch, z_loss_scale=1e-4).sum().backward()
    assert {name: n for name, n in calls.items() if "attn" in name or "attention" in name} == {
        "torch_attn::_varlen_attn": CONFIG.n_layer,
        "torch_attn::_varlen_attn_backward": CONFIG.n_layer,
    }
    assert key_heads == {CONFIG.n_kv_head}
    widths = {CONFIG.n_embd, CONFIG.d_mlp, *(len(embedding.weight) for embedding in model.embeddings.values())}
    assert not [shape for shape in shapes if sum(size > 256 and size not in widths for size in shape) > 1]
    index = attention.SegmentAttention(batch.segments).of_layer(0, 1024, 64, META)
    assert sum(x.nbytes for x in index if isinstance(x, torch.Tensor)) < 8 * 8 * CONFIG.block_size + 100


def test_a_step_adds_one_all_reduce_to_the_gradients_own_and_none_on_the_host(dpo, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_COLLECTIVES)
    dpo |= {"max_iters": 4, "log_interval": 10, "batch_size": 2, "gradient_accumulation_steps": 2, "report": False}
    launch(tmp_path / "counting.py", ranks=2, **dpo)
    assert read_jsonl(tmp_path / "calls.jsonl")[2:] == [["all_reduce"]] * 2


def test_the_gpu_configs_compile_by_themselves_and_say_where_they_do_not(pretrain):
    for name in ("pretrain_music", "dpo_music", "pretrain_songs"):
        assert 'compile = "auto"' in (ROOT / "config" / f"{name}.py").read_text()
    assert "runs uncompiled" in run("train_pretrain.py", **pretrain, compile="auto", device="cpu")


def test_a_missing_compiler_is_named(pretrain, tmp_path):
    env = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = finish(spawn("train_pretrain.py", env=env, fresh=True, **pretrain, compile=True, device="cpu"), status=2)
    assert "compiler doesn't work" in output and "Traceback" not in output
