"""Write settings.md from the scripts' own comments: python docs/settings.py"""

import ast
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_SHARED = {  # the files that scripts take with `import *`
    "utils.train.settings": "Trainers",
    "utils.gpt.settings": "Pretraining and DPO",
    "utils.gpt.sampling_settings": "Sampling",
    "utils.rewards.settings": "Rewards",
}
_OPENING = """# Settings

Give a setting as `--name=value`, or as `name = value` in a config file. Files apply in order, and flags come last.
A list is written `a,b`, and `None` clears an optional setting. A config file is Python, and can read earlier settings.
Start a variable of its own with an underscore. This page is generated from the scripts by `docs/settings.py`.
"""


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(' ', '-').replace('.', '')})"


def _rows(source: str) -> Iterator[str]:
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.AnnAssign) and node.value and not ast.unparse(node.target).startswith("_"):
            if (above := lines[node.lineno - 2]).startswith("#"):
                yield f"| **{above.lstrip('# ')}** | | |"
            comment = lines[node.lineno - 1].partition("  # ")[2].replace("|", r"\|").replace("*", r"\*")
            kind = node.annotation
            if isinstance(kind, ast.Subscript) and ast.unparse(kind.value) == "Literal":
                comment += f" (one of {', '.join(ast.literal_eval(kind.slice))})"
            yield f"| `{ast.unparse(node.target)}` | `{ast.unparse(node.value)}` | {comment} |"


def _table(source: str) -> str:
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *_rows(source)]) + "\n"


def page() -> str:
    sections = {}
    for path in sorted(_ROOT.glob("*.py")):
        source = path.read_text(encoding="utf-8")
        if "\nconfig = configure(" in source:
            job = (ast.get_docstring(ast.parse(source)) or "").splitlines()[0]
            shared = [_link(title) for module, title in _SHARED.items() if f"from {module} import *" in source]
            also = f" It also takes the settings under {', '.join(shared)}." if shared else ""
            sections[path.name] = f"{job}{also}\n\n{_table(source)}"
    for module, title in _SHARED.items():
        sections[title] = _table((_ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))
    contents = ", ".join(map(_link, sections)) + "\n"
    return "\n".join([_OPENING, contents, *(f"## {title}\n\n{text}" for title, text in sections.items())])


if __name__ == "__main__":
    (_ROOT / "docs" / "settings.md").write_text(page(), encoding="utf-8")
