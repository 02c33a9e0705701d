"""A sample's WAV file carries the codes that made it, so that pairs of such files hold what the model wrote.

Encoding the sound again would give other codes. They follow the sound, in a RIFF chunk that players pass over.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from utils.audio.recordings import Clip
from utils.errors import UserError
from utils.files import check_format

_FORMAT = 1
_CHUNK = b"nprf"
_HEADER_BYTES = 44  # of a plain WAV file, whose last four give the size of the sound


class OwnCodes(NamedTuple):
    frames: np.ndarray
    is_cut: bool  # a limit ended it, and not the model


def attach_codes(path: Path, codes: list[list[int]], is_cut: bool, codec_fingerprint: str) -> None:
    content = path.read_bytes()
    note = {"format": _FORMAT, "codec": codec_fingerprint, "sound": _hash(content), "is_cut": is_cut, "codes": codes}
    text = json.dumps(note, separators=(",", ":")).encode()
    text += b" " * (len(text) % 2)  # a chunk's size is even
    body = content[8:] + _CHUNK + len(text).to_bytes(4, "little") + text
    path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body)


def own_codes(clip: Clip, codec_fingerprint: str) -> OwnCodes | None:
    """None unless the clip is all of such a file, unedited, and of this codec."""
    if clip.member or clip.start:
        return None
    with clip.path.open("rb") as file:
        n_bytes = int.from_bytes(file.read(_HEADER_BYTES)[-4:], "little")
        file.seek(_HEADER_BYTES + n_bytes)
        if file.read(4) != _CHUNK or 2 * (clip.stop or 0) != n_bytes:
            return None
        text = file.read(int.from_bytes(file.read(4), "little"))
        file.seek(0)
        content = file.read(_HEADER_BYTES + n_bytes)
    try:
        note = json.loads(text)
    except ValueError:
        raise UserError(f"{clip.path} is cut short or damaged, in the codes after its sound. Copy it again.") from None
    check_format(clip.path, note.get("format"), _FORMAT)
    if (note["codec"], note["sound"]) != (codec_fingerprint, _hash(content)):
        return None
    return OwnCodes(np.array(note["codes"]), note["is_cut"])


def _hash(content: bytes) -> str:
    return hashlib.sha256(content[8:]).hexdigest()[:16]  # without the file's size
