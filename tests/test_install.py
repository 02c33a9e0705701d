"""Install as a stranger would, and do the main job from another folder. With their extras, do the recipes too."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests import test_make_music, test_make_voice
from tests.docs.test_commands import BOOK, write_the_readers_files
from tests.helpers import ROOT, TINY, arguments, free_port, summary

pytestmark = pytest.mark.install


def call(*command, status=0):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=clean)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def installed_files(python):
    listing = "import json, importlib.metadata as m; print(json.dumps([str(f) for f in m.files('nanopref')]))"
    files = json.loads(call(python, "-c", listing))
    return {name for name in files if not re.search(r"\.dist-info|/bin/|\.pyc$", name)}


def follow_the_last_line(output, bin_):
    program, *rest = shlex.split(re.search("^Try: (.*)", output, re.M)[1])
    call(bin_ / program, *rest)


def test_a_wheel_and_a_git_install_hold_one_package_that_does_the_main_job(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    clone, bin_ = tmp_path / "clone", tmp_path / "env" / "bin"
    for name in ("nanopref", "utils", "config"):
        shutil.copytree(ROOT / name, clone / name, ignore=ignored)
    for path in (*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "README.md", "LICENSE"))):
        shutil.copy(path, clone)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
        call("git", "-C", clone, *step)
    call(sys.executable, "-m", "venv", bin_.parent)
    call(bin_ / "pip", "install", "--no-compile", "torch==2.13.0")
    call(bin_ / "pip", "wheel", "--no-deps", clone)
    call(bin_ / "pip", "install", "--no-compile", wheel := next(tmp_path.glob("nanopref-*.whl")))
    of_the_wheel = installed_files(bin_ / "python")
    assert {name.split("/")[0] for name in of_the_wheel} == {"nanopref"}
    for name in ("utils", "model", "config", "transformers"):
        assert "ModuleNotFoundError" in call(bin_ / "python", "-c", f"import {name}", status=1)

    (tmp_path / "utils.py").write_text("OWN = True\n")  # the user's own, in the working folder
    call(bin_ / "python", "-m", "nanopref", "prepare_memmap")
    call(bin_ / "nanopref", "train_pretrain", "config/pretrain_base.py", *arguments([], TINY | {"max_iters": 2}))
    dpo = ["train_dpo", "config/dpo_base.py", "--dpo_beta=5.0", "--max_iters=2"]
    call(bin_ / "torchrun", "--nproc_per_node=2", f"--master_port={free_port()}", "-m", "nanopref", *dpo)
    assert summary(tmp_path / "out" / "dpo_sigmoid_beta5.0")["status"] == "complete"
    assert (tmp_path / "out" / "dpo_sigmoid_beta5.0" / "report.html").exists()
    call(bin_ / "nanopref", "sample", "--checkpoint=out/dpo_sigmoid_beta5.0", "--prompt=C E G", "--out_dir=heard")
    assert (tmp_path / "heard" / "00000_000.wav").exists()
    (tmp_path / "rows.csv").write_text("text,label\na,b\n")
    assert "pip install transformers" in call(bin_ / "nanopref", "train_decision", "--data_dir=rows.csv", status=2)
    call(bin_ / "python", "-c", "import utils; from nanopref import Decider; import utils as again; assert again.OWN")

    call(bin_ / "pip", "install", "--no-compile", f"{wheel}[music,voice]")
    call(bin_ / "pip", "install", "--no-deps", "tinysoundfont", "resemblyzer")
    write_the_readers_files()
    music = arguments([], test_make_music.QUICK | {"input": BOOK})
    follow_the_last_line(call(bin_ / "nanopref", "make_music", *music), bin_)
    voice = arguments([], test_make_voice.QUICK | {"input": "speech"})
    follow_the_last_line(call(bin_ / "nanopref", "make_voice", *voice), bin_)
    assert (tmp_path / "hello.wav").exists()

    call(bin_ / "pip", "uninstall", "-y", "nanopref")
    call(bin_ / "pip", "install", f"nanopref[music,voice] @ git+file://localhost{clone}")
    assert installed_files(bin_ / "python") == of_the_wheel
    assert "is complete" in call(bin_ / "nanopref", *dpo, "--gradient_accumulation_steps=2")
