"""Read a tokenizer from the files that transformers keeps it in, as transformers reads them."""

from pathlib import Path
from typing import Any

import funcy
import tokenizers

from ..errors import UserError
from ..files import fingerprint, is_ours, read_json
from .phonemes import PhonemeTokenizer
from .tokenizer import END, LANGUAGE_KEY, Tokenizer

_USUAL_ENDS = (END, "</s>", "<|end_of_text|>", "<eos>", "[SEP]")
_OUR_RECORDS = ("manifest.json", "config.json")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(path: Path, base: Tokenizer | None = None, as_stored: bool = False) -> Tokenizer:
    """From a tokenizer file, or a folder that holds a tokenizer.json. An adapter's `base` gives what it lacks.

    A tokenizer that we stored has all the tokens that its data and models were made with, so none is added to it.
    """
    file = path / "tokenizer.json" if path.is_dir() else path
    settings = _read_settings(file.parent)
    generation = _read_beside(file.parent, "generation_config.json") or (base.generation if base else {})
    if base and not file.exists():
        backend = base.copy_of_backend()
        settings = base.settings | settings
    else:
        backend = _read_backend(file)
    if base and not settings.get("chat_template"):
        settings["chat_template"] = base.settings.get("chat_template")
    of_file = backend.get_vocab()
    if not as_stored and not any(is_ours(file.with_name(name)) for name in _OUR_RECORDS):
        _add_tokens(backend, settings, file.parent)
    if not settings.get("eos_token"):
        settings["eos_token"] = next((end for end in _USUAL_ENDS if backend.token_to_id(end) is not None), END)
    lacks_end = backend.token_to_id(settings["eos_token"]) is None
    if lacks_end:
        backend.add_special_tokens([settings["eos_token"]])
    tokenizer = (PhonemeTokenizer if LANGUAGE_KEY in settings else Tokenizer)(backend, settings, generation)
    tokenizer.has_added_end = lacks_end
    if backend.get_vocab_size() > len(of_file) + lacks_end:
        tokenizer.fingerprint_of_file = fingerprint({settings["eos_token"]: len(of_file)} | of_file)
    return tokenizer


def _read_backend(file: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers has no narrower class
        raise UserError(f"{file} can't be read as a tokenizer ({error}). Give a whole tokenizer.json.") from None


def _read_beside(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_beside(folder, "tokenizer_config.json")
    settings.pop("auto_map", None)  # names code, which we never run and don't pass on
    if "added_tokens_decoder" not in settings:  # an older layout
        settings = _read_beside(folder, "special_tokens_map.json") | settings
    for name, token in settings.items():
        if name.endswith("_token") and isinstance(token, dict):
            settings[name] = token["content"]
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    templates = {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.exists()}
    if "tool_use" in templates:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    elif templates:
        settings["chat_template"] = templates["default"]
    return settings


def _add_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    """Those that only the settings name. One that the model has no id for is left out, unless its template needs it."""
    n_ids = _read_beside(folder, "config.json").get("vocab_size") or float("inf")
    listed = settings.get("added_tokens_decoder") or {}
    tokens = [
        tokenizers.AddedToken(listed[i]["content"], **funcy.project(listed[i], _TOKEN_OPTIONS))
        for i in sorted(listed, key=int)
    ]
    named = [token for name, token in settings.items() if name.endswith("_token") and isinstance(token, str)]
    for more in filter(None, map(settings.get, ("additional_special_tokens", "extra_special_tokens"))):
        named += [
            x["content"] if isinstance(x, dict) else x for x in (more.values() if isinstance(more, dict) else more)
        ]
    tokens += [tokenizers.AddedToken(token, special=True, normalized=False) for token in named if token]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in tokens:
        if token.content in added:
            continue
        fits = backend.token_to_id(token.content) is not None or backend.get_vocab_size() < n_ids
        if fits or token.content in str(settings.get("chat_template")):
            backend.add_tokens([token])
            added.add(token.content)
