"""Run a script by its name, from any folder.

$ nanopref train_dpo config/dpo_base.py --dpo_beta=5.0
$ torchrun --nproc_per_node=8 -m nanopref train_pretrain config/pretrain_music.py
"""

import ast
import runpy
import sys

from nanopref import _HOME

_SCRIPTS = [path.stem for path in sorted(_HOME.glob("[a-z]*.py")) if path.stem not in ("configurator", "model")]


def _usage() -> str:
    jobs = {name: ast.get_docstring(ast.parse((_HOME / f"{name}.py").read_bytes())) or "" for name in _SCRIPTS}
    lines = "\n".join(f"  {name:<16}{job.splitlines()[0]}" for name, job in jobs.items())
    return (
        f"usage: nanopref SCRIPT [config.py ...] [--key=value ...]\n\n{lines}\n\n"
        f"`nanopref SCRIPT --help` lists its settings. The shipped configs and job files are in {_HOME / 'config'}."
    )


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("--help", "-h"):
        print(_usage())
        return
    if name.removesuffix(".py") not in _SCRIPTS:
        print(f"error: there is no script '{name}'. Choose from {', '.join(_SCRIPTS)}.", file=sys.stderr)
        raise SystemExit(2)
    script = str(_HOME / f"{name.removesuffix('.py')}.py")
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(_HOME))  # as `python script.py` does, and ahead of a `utils` in the working folder
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
