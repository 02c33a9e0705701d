import os
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, refused, run

SCRIPT = '''"""Usage."""
from typing import Literal
from configurator import Count, Template, configure
# group
dpo_beta: float = 1.0  # the "beta" # of it
seed: int = 0
size: Count | None = None
compile: bool = True
name: str | None = None
kind: Literal["a", "b"] = "a"
out_dir: Template = "out/{dpo_beta}"
configure(globals())
print(repr(globals()[SHOWN]))
'''


@pytest.fixture
def script(tmp_path):
    def showing(name):
        (tmp_path / "script.py").write_text(SCRIPT.replace("SHOWN", repr(name)))
        return tmp_path / "script.py"

    return showing


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--dpo_beta=5", "dpo_beta", 5.0),
        ("--dpo-beta -2", "dpo_beta", -2.0),
        ("--compile=false", "compile", False),
        ("--compile=0 --compile --seed=1", "compile", True),
        ("--name=a=b", "name", "a=b"),
        ("--name=007", "name", "007"),
        ("--name=~/a", "name", os.path.expanduser("~/a")),
        ("--seed 3", "seed", 3),
        ("--seed=9007199254740993", "seed", 9007199254740993),
        ("--size=1e4", "size", 10_000),
        ("--size=3 --size=None", "size", None),
        ("--dpo_beta=5", "out_dir", "out/5.0"),
    ],
)
def test_a_flag_takes_its_settings_type(script, flags, name, expected):
    assert run(script(name), *flags.split()).strip() == repr(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dpo_bta=5", "Did you mean 'dpo_beta'"),
        ("--seed=1.5", "seed must be a whole number"),
        ("--dpo_beta=nan", "must be a number"),
        ("--size=0", "above 0"),
        ("--compile=maybe", "True or False"),
        ("--kind=c", "one of a, b"),
        ("--seed", "--seed=VALUE"),
        ("seed=3", "Write --seed=3"),
        ("missing.py", "not a config file"),
        ("--out_dir={nope}", "nope"),
    ],
)
def test_a_bad_flag_names_the_fix(script, flags, message):
    assert message in refused(script("seed"), *flags.split())


def test_files_apply_in_order_and_flags_win(script, tmp_path):
    (tmp_path / "a.py").write_bytes(b"\xef\xbb\xbfimport math\r\n_half = 2\r\nseed = 2 * _half\r\ndpo_beta = 3\r\n")
    (tmp_path / "b.py").write_text("dpo_beta = dpo_beta + seed")
    assert run(script("dpo_beta"), "a.py", "b.py").strip() == "7.0"
    assert run(script("dpo_beta"), "--dpo_beta=9", "a.py").strip() == "9.0"
    (tmp_path / "c.py").write_text("exec(open('b.py').read())")
    assert run(script("dpo_beta"), "--seed=1", "a.py", "c.py").strip() == "7.0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sead = 1", "Did you mean 'seed'"),
        ("compile = 'no'", "True or False"),
        ("seed = 1 / 0", "Zero"),
        ("seed =", "syntax"),
    ],
)
def test_a_bad_config_file_names_the_line(script, tmp_path, line, message):
    (tmp_path / "a.py").write_text(f"seed = 1\n{line}\n")
    error = refused(script("seed"), "a.py")
    assert message in error and "a.py, line 2" in error


@pytest.mark.parametrize("name", [path.name for path in ROOT.glob("*.py") if "configure(globals" in path.read_text()])
def test_help_lists_every_setting_with_a_comment(name):
    lines = [line.split() for line in run(name, "--help").splitlines() if line.startswith("  --")]
    assert all(len(words) > 1 for words in lines)
    assert any(words[0].startswith(("--out_dir=", "--checkpoint=")) for words in lines)


def test_shipped_configs_are_found_from_any_folder_and_a_mistake_has_no_traceback(tmp_path):
    command = [sys.executable, ROOT / "train_dpo.py", "config/dpo_base.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "python train_pretrain.py" in result.stderr and len(result.stderr.splitlines()) == 1
    assert not os.listdir(tmp_path)


def test_help_shows_the_values_of_a_config_file():
    assert "--max_iters=900 " in run("train_pretrain.py", "config/pretrain_voice.py", "--unknown=1", "--help")


def test_ctrl_c_prints_no_traceback():
    program = "import configurator, os, signal, time; os.kill(os.getpid(), signal.SIGINT); time.sleep(9)"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")
