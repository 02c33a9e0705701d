"""Imports only go down the floors, and never in a circle."""

import ast
import graphlib

from tests.helpers import ROOT

WINGS = ("utils.vision", "utils.decision")
FILES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in [*ROOT.glob("*.py"), *ROOT.glob("utils/**/*.py")]
}


def imports_of(module):
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & FILES.keys()


def floor(module):
    if module == "model" or module.startswith(("utils.preference", "utils.gpt", "utils.report", *WINGS)):
        return 1
    return 0 if module == "configurator" or module.startswith("utils") else 2


def test_imports_go_down_and_nothing_imports_a_script():
    for module in FILES:
        for imported in imports_of(module):
            assert floor(imported) <= min(floor(module), 1), f"{module} imports {imported}"
            assert imported != "model" or floor(module) == 2, f"{module} imports the model"


def test_the_machinery_knows_no_model():
    for module in (name for name in FILES if name.startswith("utils.train")):
        assert not [name for name in imports_of(module) if name.startswith(("utils.nn", "utils.audio"))], module


def test_nothing_else_in_utils_imports_a_model_familys_wing():
    for wing in WINGS:
        for module in (name for name in FILES if name.startswith("utils") and not name.startswith(wing)):
            assert not [name for name in imports_of(module) if name.startswith(wing)], module


def test_there_are_no_cycles():
    assert len(list(graphlib.TopologicalSorter({m: imports_of(m) for m in FILES}).static_order())) == len(FILES)


def test_a_setting_that_several_trainers_have_has_one_type():
    types = {}
    for script in (name for name in FILES if name.startswith("train_")):
        for node in (node for node in ast.parse(FILES[script].read_text()).body if isinstance(node, ast.AnnAssign)):
            annotation = ast.unparse(node.annotation)
            assert types.setdefault(node.target.id, annotation) == annotation, (script, node.target.id)
