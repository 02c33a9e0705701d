"""What the machine is, how well it is used, and what to say when its memory runs out."""

import ctypes
import importlib.metadata
import platform
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
PROGRAM_GB = 0.35  # Python and torch, before any model
# Dense 16-bit TFLOP/s, by the names that CUDA reports. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}


def tune(device: torch.device, dtype: str, is_sharded: bool = False) -> None:
    if device.type == "cuda" and dtype != "float32":  # float32 is asked for by those who want its precision
        torch.set_float32_matmul_precision("high")
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if is_sharded:  # FSDP's gathered weights would leave holes in the heap as large as all that it saves
            mallopt(_M_MMAP_THRESHOLD, 1 << 17)
        else:  # keep freed memory: malloc would hand every large tensor back, and fault it in again on each step
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)


def pick_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def has_fast_bfloat16() -> bool:
    """Of the CPU."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def fast_dtype(device: torch.device) -> torch.dtype:
    """For work that bfloat16 is exact enough for."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and has_fast_bfloat16() else torch.float32


def precision_advice(device: torch.device, dtype_setting: str) -> str | None:
    if device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    has_bfloat16 = has_fast_bfloat16()
    if has_bfloat16 and dtype_setting == "auto":
        return "this CPU has bfloat16 instructions, so --dtype=bfloat16 would make large matrix products much faster"
    if not has_bfloat16 and dtype_setting == "bfloat16":
        return "this CPU has no bfloat16 instructions, so --dtype=float32 would be several times faster"
    return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


def peak_flops(name: str, dtype: str) -> float | None:
    """None for a device or precision that isn't in the table: no MFU is better than a made-up one."""
    if dtype == "float32" or "MIG" in name or "Laptop" in name:
        return None
    words = f" {name.replace('-', ' ')} "
    return next((tflops * 1e12 for known, tflops in _PEAK_TFLOPS.items() if f" {known} " in words), None)


def memory_figures(device: torch.device) -> dict[str, float]:
    """Peak memory: the allocator's on a GPU, and otherwise the process's."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        return {
            "peak_memory_gb": stats["allocated_bytes.all.peak"] / 1e9,
            "reserved_memory_gb": stats["reserved_bytes.all.current"] / 1e9,
            "allocator_retries": stats["num_alloc_retries"],
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def environment(device: torch.device, n_ranks: int, n_nodes: int) -> dict[str, Any]:
    packages = ("torch", "numpy", "tokenizers", "safetensors")
    source = Path(__file__).parents[2]
    commit = None
    if (source / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(command, cwd=source, capture_output=True, text=True).stdout.strip() or None
    return {
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in packages},
        "cuda": torch.version.cuda,
        "platform": platform.platform(),
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "ranks": n_ranks,
        "nodes": n_nodes,
        "commit": commit,
        "command": sys.argv,
    }


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        phrases = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, RuntimeError) and not any(phrase in str(error) for phrase in phrases):
            raise
        raise UserError(
            f"Out of memory ({str(error).splitlines()[0] if str(error) else 'MemoryError'}). Lower batch_size and "
            "raise gradient_accumulation_steps by the same factor, which gives the same run; or lower block_size; "
            "or try --grad_checkpointing=True, --dtype=bfloat16 or --fsdp=True."
        ) from None
