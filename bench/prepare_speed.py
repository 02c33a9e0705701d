"""Time and memory to prepare 100 MB and 1 GB of text in one file, beside the tokenizer's own batch speed.

$ python -m bench.prepare_speed SAMPLE.txt

The files repeat SAMPLE. Memory is the sum over all processes, with shared pages counted once.
"""

import sys
import tempfile
import time
from pathlib import Path

import funcy
import tokenizers

from bench.common import command, run_script, watch

_BASELINE_MB = 50


def _own_speed(tokenizer_file: Path, sample: str) -> float:
    """MB/s of the library's fastest batch call on all cores, with text in memory: the best of three text lengths."""
    backend, text = (
        tokenizers.Tokenizer.from_file(str(tokenizer_file)),
        sample * (_BASELINE_MB * 10**6 // 3 // len(sample)),
    )
    speeds = []
    for length in (1 << 10, 1 << 13, 1 << 16):
        batches = list(funcy.chunks((1 << 22) // length, list(funcy.chunks(length, text))))
        start = time.perf_counter()
        for batch in batches:
            backend.encode_batch_fast(batch, add_special_tokens=False)
        speeds.append(len(text.encode()) / 1e6 / (time.perf_counter() - start))
    return max(speeds)


def main() -> None:
    sample = Path(sys.argv[1]).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        run_script("prepare_memmap.py", input=sys.argv[1], out_dir=work / "fitted", tokenizer="bpe")
        own = _own_speed(work / "fitted" / "tokenizer.json", sample)
        print(f"the tokenizer alone: {own:.2f} MB/s", flush=True)
        for megabytes in (100, 1000):
            with (work / "text.txt").open("w", encoding="utf-8") as file:
                while file.tell() < megabytes * 1e6:
                    file.write(sample)
            arguments = command(
                "prepare_memmap.py", input=work / "text.txt", out_dir=work / "data", like=work / "fitted"
            )
            seconds, memory = watch(arguments, "Pss")
            speed = (work / "text.txt").stat().st_size / 1e6 / seconds
            print(
                f"{megabytes} MB: {seconds:.1f} s, {speed:.2f} MB/s ({speed / own:.0%} of that), {memory:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
