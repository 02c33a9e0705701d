"""The listening page: who is to compare which samples, what they said, and a blind A/B page on the loopback address.

Votes are appended to a file, from which a restart goes on.
"""

import json
import mimetypes
import random
import re
import secrets
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args
from urllib.parse import parse_qs, urlsplit

import funcy
from pydantic import BaseModel, Field

from ..data.samples import Sample, prompt_groups
from ..errors import UserError
from ..files import check_format, fingerprint
from ..resuming import append_lines, read_lines

_FORMAT = 2  # 1 had no listener, and no skip
ANONYMOUS = "anonymous"
Choice = Literal["a", "b", "tie", "skip", "undo"]
_Matchup = tuple[int, int]  # the places of the samples on sides A and B
_MAX_BODY = 1000


class _Vote(NamedTuple):
    listener: str
    choice: Choice
    sides: _Matchup | None  # None for an undo


class Ballot:
    """A prompt's samples are compared two by two, and the listeners share that work."""

    def __init__(self, samples: Sequence[Sample], path: Path, per_prompt: int | None, seed: int) -> None:
        self.samples = samples
        self._path = path
        self._keys = [_key(sample) for sample in samples]
        contents = [_content(sample) for sample in samples]
        twos = [two for group in prompt_groups(samples) for two in _unequal_twos(group, contents)[:per_prompt]]
        if not twos:
            raise UserError(
                "No prompt has two different samples to compare. Sample with --num_samples=2 or more, and a "
                "temperature above 0."
            )
        rng = random.Random(seed)
        self.matchups: list[_Matchup] = [tuple(rng.sample(two, 2)) for two in rng.sample(twos, len(twos))]  # type: ignore[misc]
        self._by_mark = {self._mark(sides): sides for sides in self.matchups}
        self._votes: list[_Vote] = []  # that stand
        self._turns: dict[str, list[_Vote]] = defaultdict(list)  # all that each listener has sent
        self._shown: dict[str, _Matchup] = {}  # to each listener
        places = {key: i for i, key in enumerate(self._keys)}
        for number, row in enumerate(read_lines(path), 1):
            self._apply(self._parse(row, f"{path}, line {number}", places))

    def state(self, listener: str = ANONYMOUS) -> dict[str, Any]:
        """What the page shows. Nothing in it tells which sample is which."""
        judged = self._tallies()
        own = [vote for vote in self._votes if vote.listener == listener]
        state = {
            "done": len(judged),
            "total": len(judged.keys() | {frozenset(sides) for sides in self.matchups}),
            "pairs": len(self.decided()),
            "turn": len(self._turns[listener]),
            "can_undo": bool(own),
            "matchup": None,
        }
        sides = self._next(listener)
        if sides is None:
            return state
        two = [self.samples[i] for i in sides]
        prompt = two[0]["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
        texts = [None if "file_name" in sample else sample["text"] for sample in two]
        return state | {
            "matchup": self.matchups.index(sides),
            "mark": self._mark(sides),
            "prompt": prompt,
            "texts": texts,
        }

    def cast(self, choice: Choice, turn: int, listener: str = ANONYMOUS, mark: str | None = None) -> bool:
        """Whether the vote is on disk. `turn` and `mark` are from the state in which it was cast.

        A vote that comes again, because its answer was lost, is stored once.
        """
        sides = None
        if choice != "undo":
            sides = self._by_mark.get(mark) if mark else self._next(listener)
        vote = _Vote(listener, choice, sides)
        turns = self._turns[listener]
        if turn != len(turns):
            return turns[turn : turn + 1] == [vote]
        own = [other for other in self._votes if other.listener == listener]
        if not (own if choice == "undo" else sides):
            return False
        names = {"a": self._keys[sides[0]], "b": self._keys[sides[1]]} if sides else {}
        append_lines(self._path, [{"format": _FORMAT, "listener": listener, "choice": choice, **names}])
        self._apply(vote)
        if choice == "undo" and own[-1].sides in self.matchups:
            self._shown[listener] = own[-1].sides
        return True

    def decided(self) -> list[tuple[int, int]]:
        """The places of (chosen, rejected), wherever more votes went to one side than to the other."""
        pairs = []
        for (one, other), wins in self._tallies().items():
            if wins[one] != wins[other]:
                pairs.append((one, other) if wins[one] > wins[other] else (other, one))
        return pairs

    def _tallies(self) -> dict[frozenset[int], Counter[int]]:
        """Each judged matchup's votes for either sample."""
        tallies: dict[frozenset[int], Counter[int]] = {}
        for _, choice, sides in self._votes:
            if sides and choice != "skip":
                wins = tallies.setdefault(frozenset(sides), Counter())
                if choice != "tie":
                    wins[sides["ab".index(choice)]] += 1
        return tallies

    def _next(self, listener: str) -> _Matchup | None:
        """One that is before no other listener, if there is one. They may have left, so theirs come last."""
        closed = {frozenset(v.sides) for v in self._votes if v.sides and (v.choice != "skip" or v.listener == listener)}
        answered = {vote.sides for vote in self._votes if vote.listener == listener}
        if listener in self._shown and self._shown[listener] not in answered:
            return self._shown[listener]
        left = [sides for sides in self.matchups if frozenset(sides) not in closed]
        if not left:
            return None
        taken = set(self._shown.values())
        self._shown[listener] = next((sides for sides in left if sides not in taken), left[0])
        return self._shown[listener]

    def _apply(self, vote: _Vote) -> None:
        self._turns[vote.listener].append(vote)
        if vote.choice != "undo":
            self._votes.append(vote)
        elif own := [i for i, other in enumerate(self._votes) if other.listener == vote.listener]:
            del self._votes[own[-1]]

    def _parse(self, row: Any, origin: str, places: dict[str, int]) -> _Vote:
        try:
            check_format(self._path, row.get("format"), _FORMAT)
            vote = _Vote(str(row.get("listener", ANONYMOUS)), row["choice"], None)
            keys = [] if vote.choice == "undo" else [str(row["a"]), str(row["b"])]
            if vote.choice not in get_args(Choice) or len(set(keys)) == 1:
                raise ValueError
        except (ValueError, KeyError, AttributeError):
            raise UserError(f"{origin} is no vote. Correct or remove that line.") from None
        if not places.keys() >= set(keys):
            raise UserError(f"{origin} is a vote on other samples. Use a new out_dir.")
        return vote._replace(sides=(places[keys[0]], places[keys[1]])) if keys else vote

    def _mark(self, sides: _Matchup) -> str:
        """Names a matchup and its sides, also across a restart with another seed."""
        return fingerprint([self._keys[i] for i in sides])


def _key(sample: Sample) -> str:
    """With its content, so that votes can't pass to new samples under the old ids."""
    return f"{sample['id']}:{fingerprint(funcy.project(sample, ['prompt', 'text', 'codes', 'file_name']))[:8]}"


def _content(sample: Sample) -> str:
    """What a listener gets of it."""
    if "file_name" in sample:
        return fingerprint(sample.get("codes", sample["file_name"]))
    return fingerprint(sample["text"].strip())


def _unequal_twos(group: list[int], contents: list[str]) -> list[list[int]]:
    """Neighbours. Those that are equal get another try among themselves."""
    unequal, equal = funcy.lsplit(lambda two: contents[two[0]] != contents[two[-1]], funcy.chunks(2, group))
    return unequal + funcy.lpartition(2, funcy.ldistinct(funcy.cat(equal), key=contents.__getitem__))


class _Posted(BaseModel):
    choice: Choice
    listener: Annotated[str, Field(min_length=1, max_length=60)] = ANONYMOUS
    turn: Annotated[int, Field(ge=0)]
    mark: str | None = None


def make_server(ballot: Ballot, folder: Path, port: int, on_vote: Callable[[], None]) -> ThreadingHTTPServer:
    token = secrets.token_urlsafe()
    lock = threading.Lock()
    page = Path(__file__).with_name("listening.html").read_text(encoding="utf-8").replace("NONCE", token)
    clips = _clips(ballot, folder)

    def take(vote: _Posted) -> bool:
        if not ballot.cast(vote.choice, vote.turn, vote.listener, vote.mark):
            return False
        try:
            on_vote()
        except OSError as error:  # the vote itself is safe, and the listener mustn't be told otherwise
            print(f"warning: the pairs will be written later, from the votes ({error})", file=sys.stderr, flush=True)
        return True

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            if not self._is_our_host():
                self._send(HTTPStatus.FORBIDDEN)
            elif url.path == "/":
                policy = f"default-src 'self'; script-src 'nonce-{token}'; style-src 'unsafe-inline'"
                headers = {"Content-Security-Policy": f"{policy}; frame-ancestors 'none'"}
                self._send(HTTPStatus.OK, page.encode(), "text/html; charset=utf-8", headers)
            elif url.path == "/state":
                self._send_state(HTTPStatus.OK, parse_qs(url.query).get("listener", [ANONYMOUS])[0])
            elif url.path in clips and clips[url.path].is_file():
                self._send_clip(clips[url.path])
            else:
                self._send(HTTPStatus.NOT_FOUND)

        def do_POST(self) -> None:
            # Another site can't read the token, and can't send this header without our consent.
            has_token = secrets.compare_digest(self.headers.get("X-Token", "").encode(), token.encode())
            if self.path != "/vote" or not has_token or not self._is_our_host():
                return self._send(HTTPStatus.FORBIDDEN)
            try:
                size = max(0, min(_MAX_BODY, int(self.headers["Content-Length"])))
                vote = _Posted.model_validate_json(self.rfile.read(size))
            except (ValueError, TypeError):
                return self._send(HTTPStatus.BAD_REQUEST)
            try:
                with lock:
                    is_saved = take(vote)
            except OSError as error:
                return self._send(HTTPStatus.INTERNAL_SERVER_ERROR, f"it can't write the vote: {error}".encode())
            return self._send_state(HTTPStatus.OK if is_saved else HTTPStatus.CONFLICT, vote.listener)

        def _is_our_host(self) -> bool:
            """A name that was rebound to this address doesn't pass. Any port does, for ssh tunnels."""
            return self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")

        def _send_state(self, status: HTTPStatus, listener: str) -> None:
            """With the token, so that an open page outlives a restart."""
            with lock:
                state = ballot.state(listener)
            self._send(status, json.dumps(state | {"token": token}).encode(), "application/json")

        def _send_clip(self, path: Path) -> None:
            content = path.read_bytes()
            kind = "audio/wav" if path.suffix.lower() == ".wav" else mimetypes.guess_type(path)[0] or ""
            kind = kind if kind.startswith("audio/") else "application/octet-stream"
            span = _byte_range(self.headers.get("Range", ""), len(content))
            headers = {"Accept-Ranges": "bytes"}
            if span is None:
                self._send(HTTPStatus.OK, content, kind, headers)
            elif span:
                headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{len(content)}"
                self._send(HTTPStatus.PARTIAL_CONTENT, content[span.start : span.stop], kind, headers)
            else:
                headers["Content-Range"] = f"bytes */{len(content)}"
                self._send(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, headers=headers)

        def _send(
            self, status: HTTPStatus, body: bytes = b"", kind: str = "text/plain", headers: dict[str, str] | None = None
        ) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            with suppress(ConnectionError):  # a browser drops a clip whenever the listener seeks or moves on
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *arguments: Any) -> None:
            """The page shows the progress."""

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise UserError(f"Can't listen on port {port}: {error}. Choose another, or 0 for any.") from None


def _clips(ballot: Ballot, folder: Path) -> dict[str, Path]:
    """By route."""
    clips = {}
    for i, sides in enumerate(ballot.matchups):
        for side, place in zip("ab", sides, strict=True):
            if name := ballot.samples[place].get("file_name"):
                clips[f"/clip/{i}/{side}"] = folder / name
    for path in clips.values():
        if not path.is_file() or path.suffix == ".npy" or not path.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path} is no recording in {folder}, so it can't be played. Sample with a codec.")
    return clips


def _byte_range(header: str, size: int) -> range | None:
    """None for all: a server may ignore what isn't a single range."""
    match = re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", header)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(size, int(last) + 1) if last else size)
