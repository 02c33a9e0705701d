"""Override a script's globals from config files, then from flags.

$ python script.py [config.py ...] [--key=value ...]

A setting is an annotated global above the call to `configure`, or in a file that the script takes with
`import *`. A config file is Python, so run only those that you trust.
"""

import ast
import difflib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_origin

from utils.errors import UserError, exit_on_user_error
from utils.settings import (
    BOOLEANS,
    Chance,
    Config,
    Count,
    NonNegative,
    Portion,
    Positive,
    Share,
    Template,
    Verbatim,
    Whole,
    converted,
    described,
    options_of,
)

__all__ = ["Chance", "Config", "Count", "NonNegative", "Portion", "Positive", "Share", "Template", "Verbatim", "Whole"]
__all__ += ["configure"]


class _Setting(NamedTuple):
    kind: Any
    comment: str = ""
    heading: str = ""


@exit_on_user_error()
def configure(
    namespace: dict[str, Any],
    also: Mapping[str, Any] | None = None,
    adjust: Callable[[Config], None] | None = None,
    restore: Callable[[Config], Mapping[str, Any]] | None = None,
) -> Config:
    """Apply the command line to `namespace`.

    `also` gives the types of further names that have no default, and `adjust` may then act on them. Last come the
    values that `restore` returns: those of an earlier attempt at the job.
    """
    declared = dict(_declared_settings(namespace))
    undeclared = {name: _Setting(kind) for name, kind in (also or {}).items() if name not in declared}
    settings = declared | undeclared
    config = Config({name: namespace[name] for name in declared})
    config.defaults = dict(config)
    config.script = Path(namespace["__file__"]).resolve()
    wants_help = bool({"--help", "-h"} & set(sys.argv[1:]))
    arguments = [one for one in sys.argv[1:] if not wants_help or (one.endswith(".py") and one[0] != "-")]

    def assign(name: str, value: Any, origin: str, from_flag: bool) -> None:
        if name not in settings:
            nearest = difflib.get_close_matches(name.lower(), settings, n=1, cutoff=0)[0]
            own = "" if from_flag else " Start a variable of your own with an underscore."
            raise UserError(f"{origin}: unknown setting '{name}'. Did you mean '{nearest}'?{own} See --help.")
        try:
            config.give(name, converted(value, settings[name].kind, from_flag))
        except ValueError:
            raise UserError(f"{origin}: {name} must be {described(settings[name].kind)}, not {value!r}.") from None
        if Verbatim not in options_of(settings[name].kind) and str(config[name]).startswith("~/"):
            config[name] = os.path.expanduser(config[name])  # which the shell doesn't do after `=`

    files, flags = _split_arguments(arguments, settings)
    last_words: dict[str, str | None] = {}
    for file in files:
        path = _find(file, config.script.parent)
        for name, value, origin in _run_config_file(path, config, settings):
            assign(name, value, origin, from_flag=False)
            last_words[name] = file
    if wants_help:  # with the config files' values
        print(_help(namespace["__doc__"] or "", declared, config, list(undeclared)))
        raise SystemExit(0)
    for name, text in flags:
        assign(name, text, f"--{name}", from_flag=True)
        last_words[name] = None
    config.files = {
        str(_find(file, config.script.parent).resolve()): tuple(name for name in last_words if last_words[name] == file)
        for file in files
    }
    if adjust:
        adjust(config)
    config.templates = {name: config[name] for name in declared if Template in options_of(declared[name].kind)}
    for name in (name for name, template in config.templates.items() if template is not None):
        config[name] = _expand(name, config)
    if restore:
        _take_over(config, restore(config), settings)
    namespace.update({name: config[name] for name in declared})
    return config


def _take_over(config: Config, stored: Mapping[str, Any], settings: Mapping[str, _Setting]) -> None:
    """A value that isn't today's default counts as given, ahead of the command's own."""
    values = {}
    for name in (name for name in stored if name in settings):
        with suppress(ValueError):  # a job may have noted what the setting led to, in its place
            values[name] = converted(stored[name], settings[name].kind, from_flag=False)
    config.update(values)
    config.restored = frozenset(values)
    chosen = [name for name, value in values.items() if name in config.given or value != config.defaults.get(name)]
    config.given = (*chosen, *(name for name in config.given if name not in values))


def _declared_settings(namespace: dict[str, Any]) -> Iterator[tuple[str, _Setting]]:
    """Read the source, which alone has the comments and the order."""
    source = Path(namespace["__file__"]).read_bytes()
    lines, heading = source.splitlines(), ""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
            yield from _declared_settings(vars(sys.modules[node.module]))
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            name = node.target.id
            if name in namespace and not name.startswith("_"):
                above = lines[node.lineno - 2].decode()
                heading = above.lstrip("# ") if above.startswith("#") else heading
                comment = lines[(node.end_lineno or node.lineno) - 1][node.end_col_offset :].decode().lstrip("# ")
                yield name, _Setting(eval(ast.unparse(node.annotation), namespace), comment, heading)


def _split_arguments(arguments: list[str], settings: Mapping[str, _Setting]) -> tuple[list[str], list[tuple[str, str]]]:
    files, flags = [], []
    while arguments:
        argument, *arguments = arguments
        if not argument.startswith("-"):
            files.append(argument)
            continue
        name, equals, text = argument.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if not equals and name in settings:
            following = arguments[0] if arguments else "--"
            options = options_of(settings[name].kind)
            is_value = following.lower() in (*BOOLEANS, "auto") or (str in options and not following.startswith("--"))
            if bool in options and not is_value:
                text = "True"
            elif following.startswith("--"):
                raise UserError(f"{argument} has no value. Write --{name}=VALUE.")
            else:
                text, *arguments = arguments
        flags.append((name, text))
    return files, flags


def _find(file: str, script_folder: Path) -> Path:
    for path in (Path(file), script_folder / file):
        if path.is_file() and path.suffix.lower() == ".py":
            return path
    remedy = f"Write --{file}." if "=" in file else "Give the path of a .py file, or write --key=value."
    raise UserError(f"'{file}' is not a config file, here or in {script_folder.resolve()}. {remedy}")


def _run_config_file(path: Path, config: Config, known: Container[str]) -> Iterator[tuple[str, Any, str]]:
    """Yield what the file assigns. It can read the settings so far."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path}: not Python in UTF-8: {error}. Correct it.") from None
    scope = dict(config)
    try:
        exec(compile(tree, str(path), "exec"), scope)
    except (Exception, SystemExit) as error:
        line = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(f"{path}, line {line[-1] if line else 1}: {error!r}. Correct that line.") from None
    stores = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    lines = {node.id: f", line {node.lineno}" for node in stores}
    # Settings may also come from another file, by `exec` or `import *`; what else that brings is its own business.
    others = [name for name in scope if name in known and name not in lines and scope[name] is not config.get(name)]
    for name in (*others, *lines):
        value = scope.get(name)
        if name in scope and name[0] != "_" and not isinstance(value, ModuleType) and not inspect.isfunction(value):
            yield name, value, f"{path}{lines.get(name, '')}"


def _expand(name: str, config: Config) -> str:
    try:
        return config[name].format_map(config)
    except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise UserError(
            f"{name}={config[name]!r} can't be expanded ({error}). Put a setting's name in braces, or double them."
        ) from None


def _help(usage: str, settings: Mapping[str, _Setting], defaults: Config, others: list[str]) -> str:
    lines, heading = [usage.strip()], None
    for name, setting in settings.items():
        if setting.heading != heading:
            heading = setting.heading
            lines.append(f"\n{heading}")
        choices = f" ({described(setting.kind)})" if get_origin(setting.kind) is Literal else ""
        lines.append(f"  {f'--{name}={defaults[name]}':<38} {setting.comment}{choices}".rstrip())
    if others:
        lines.append("\nalso accepted, with no default\n  " + ", ".join(others))
    return "\n".join(lines)
