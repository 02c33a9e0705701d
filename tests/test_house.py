"""Imports only go down the floors, and never in a circle."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

from tests.helpers import ROOT, arguments

FAMILIES = ("utils.gpt", "utils.vision", "utils.decision")
MIDDLE = ("model", "utils.preference", "utils.rewards", "utils.pages", "utils.prepare", "utils.nn", "utils.layouts")
FILES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in [*ROOT.glob("*.py"), *ROOT.glob("utils/**/*.py")]
}


def imports_of(module):
    return imported_names(module) & FILES.keys()


def imported_names(module):
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            name = resolve_name("." * node.level + (node.module or ""), f"nanopref.{module}".rpartition(".")[0])
            name = name.removeprefix("nanopref.")
            names |= {name, f"{name}.__init__", *(f"{name}.{alias.name}" for alias in node.names)}
    return names


def room(module):
    """A loose file, such as utils/files.py, is a room of its own."""
    return ".".join(module.split(".")[:2])


def floor(module):
    if room(module) in FAMILIES:
        return 2
    if room(module) in MIDDLE:
        return 1
    return 0 if module == "configurator" or module.startswith("utils") else 3


def test_imports_go_down_and_nothing_imports_a_script():
    for module in FILES:
        for imported in imports_of(module):
            assert floor(imported) <= min(floor(module), 2), f"{module} imports {imported}"
            assert imported != "model" or floor(module) >= 2, f"{module} imports the model"


def test_the_machinery_knows_no_model():
    for module in (name for name in FILES if name.startswith("utils.train")):
        assert not [name for name in imports_of(module) if name.startswith(("utils.nn", "utils.audio"))], module


def test_the_networks_parts_know_nothing_of_training():
    for module in (name for name in FILES if room(name) in ("model", "utils.nn", "utils.layouts")):
        assert "utils.train" not in map(room, imports_of(module)), module


def test_the_rooms_import_each_other_by_relative_names():
    """So that they also load as nanopref.utils, beside a program's own utils."""
    for module in (name for name in FILES if name.startswith("utils")):
        assert not re.search(r"^ *(from|import) (utils|configurator)\b", FILES[module].read_text(), re.M), module


def test_only_the_table_of_layouts_knows_which_there_are():
    asking = r"isinstance\(.*\b(Text|Delay|Aligned|Csm|Flattened)\b|(shape|config)\.(is_aligned|turn_ids|hears_itself)"
    askers = {module for module, path in FILES.items() if re.search(asking, path.read_text())}
    assert set(map(room, askers - {"utils.gpt.csm"})) == {"utils.layouts"}  # that one converts CSM's config.json


def test_dpo_on_text_imports_nothing_of_vision_decisions_rewards_or_codecs(dpo):
    line = [sys.executable, "-X", "importtime", ROOT / "train_dpo.py", *arguments([], dpo)]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    rooms = set(re.findall(r"\| +utils\.(\w+)", done.stderr))
    assert "preference" in rooms and not rooms & {"vision", "decision", "rewards", "audio"}


def test_nothing_else_in_utils_imports_the_vision_or_the_decision_family():
    for family in ("utils.vision", "utils.decision"):
        for module in (name for name in FILES if name.startswith("utils") and room(name) != family):
            assert family not in map(room, imports_of(module)), module


def test_no_two_rooms_import_each_other():
    graph = {room(module): set() for module in FILES}
    for module in FILES:
        graph[room(module)] |= set(map(room, imports_of(module))) - {room(module)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_loop_stands_in_for_an_if():
    for module, path in FILES.items():
        loops = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.For)]
        assert not [loop.lineno for loop in loops if isinstance(loop.body[0], ast.Raise)], module


def test_there_are_no_cycles():
    assert len(list(graphlib.TopologicalSorter({m: imports_of(m) for m in FILES}).static_order())) == len(FILES)


def test_a_setting_that_several_trainers_have_has_one_type():
    types = {}
    for script in (name for name in FILES if name.startswith("train_")):
        for node in (node for node in ast.parse(FILES[script].read_text()).body if isinstance(node, ast.AnnAssign)):
            annotation = ast.unparse(node.annotation)
            assert types.setdefault(node.target.id, annotation) == annotation, (script, node.target.id)


def test_every_script_sets_up_openmp_before_it_imports_torch():
    """`configurator` imports utils/__init__.py, which does."""
    for script in (module for module in FILES if floor(module) == 3):
        imports = [node for node in ast.parse(FILES[script].read_text()).body if "Import" in type(node).__name__]
        names = [getattr(node, "module", None) or node.names[0].name for node in imports]
        assert next(name for name in names if name.split(".")[0] not in sys.stdlib_module_names) == "configurator"


def test_only_the_modules_that_join_settings_to_parts_get_all_of_them():
    takers = {module for module in FILES if floor(module) < 2 and "utils.settings.Config" in imported_names(module)}
    assert takers == {"configurator", "utils.train.folder", "utils.train.plan", "utils.train.start"}
