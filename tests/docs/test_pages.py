"""The manual names only what exists."""

import re
import runpy
from functools import cache

import pytest

from tests.helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("utils/**/*.py"), *ROOT.glob("config/*.py"), *ROOT.glob("bench/*.py")]
OF_OTHER_PROGRAMS = {"nproc_per_node", "nodes", "array", "signal", "json", "help", "key", "name", "voices", "clips"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def settings_of(script):
    return set(re.findall(r"^  --(\w+)=", run(script, "--help"), re.M))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_every_file_of_ours_that_a_page_or_the_source_names_exists():
    for path in (path for path in PAGES + SOURCES if path.name != "against_nanogpt.py"):  # which names nanoGPT's
        for name in re.findall(r"(?<![\w/])(?:docs|config|utils|tests)/[\w/]+\.\w+", path.read_text()):
            assert (ROOT / name).exists(), (path, name)


@each_page
def test_every_flag_is_a_setting_and_in_a_command_one_of_its_script(page):
    text = page.read_text().replace("\\\n", " ")
    scripts = {path.name for path in ROOT.glob("*.py") if "= configure(" in path.read_text()}
    for script, rest in re.findall(r"\b(\w+\.py)( [^`\n]*)", text):
        if script in scripts:
            assert set(re.findall(r" --(\w+)", rest)) <= settings_of(script) | {"help"}, (script, rest)
    known = OF_OTHER_PROGRAMS.union(*map(settings_of, scripts))
    assert set(re.findall(r"--(\w+)(?![\w-])", re.sub(r".*-m bench.*", "", text))) <= known


@each_page
def test_every_name_in_code_font_is_in_the_source(page):
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in SOURCES)))
    assert set(re.findall(r"`([a-z]+(?:_[a-z0-9]+)+)(?:=\w+)?`", page.read_text())) <= words


def test_the_reference_is_up_to_date_and_has_every_setting():
    page = runpy.run_path(ROOT / "docs/settings.py")["page"]()
    assert (ROOT / "docs/settings.md").read_text() == page, "run: python docs/settings.py"
    for script in re.findall(r"^## (\w+\.py)", page, re.M):
        assert settings_of(script) <= set(re.findall(r"^\| `(\w+)`", page, re.M))
