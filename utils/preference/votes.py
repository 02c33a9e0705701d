"""Who is to compare which samples, and what they said. Votes are appended to a file, from which a restart goes on."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import funcy

from ..data.samples import Sample, prompt_groups
from ..errors import UserError
from ..files import check_format, fingerprint
from ..resuming import append_lines, read_lines

_FORMAT = 2  # 1 had no listener, and no skip
_ANONYMOUS = "anonymous"
Choice = Literal["a", "b", "tie", "skip", "undo"]
Matchup = tuple[int, int]  # the places of the samples on sides A and B


class _Vote(NamedTuple):
    listener: str
    choice: Choice
    sides: Matchup | None  # None for an undo

    @property
    def winner(self) -> int | None:
        return self.sides["ab".index(self.choice)] if self.sides and self.choice in ("a", "b") else None


class Ballot:
    """A prompt's samples are compared two by two, and the listeners share that work."""

    def __init__(
        self, samples: Sequence[Sample], path: Path, per_prompt: int | None, seed: int, listeners_per_pair: int = 1
    ) -> None:
        self.samples = samples
        self._path = path
        self._listeners_per_pair = listeners_per_pair
        self._keys = [_key(sample) for sample in samples]
        self.fingerprint = fingerprint(self._keys)
        contents = [_content(sample) for sample in samples]
        twos = [two for group in prompt_groups(samples) for two in _unequal_twos(group, contents)[:per_prompt]]
        if not twos:
            raise UserError(
                "No prompt has two different samples to compare. Sample with --num_samples=2 or more, and a "
                "temperature above 0."
            )
        rng = random.Random(seed)
        self.matchups: list[Matchup] = [tuple(rng.sample(two, 2)) for two in rng.sample(twos, len(twos))]  # type: ignore[misc]
        self._by_mark = {self.mark(sides): sides for a, b in self.matchups for sides in ((a, b), (b, a))}
        self._votes: list[_Vote] = []  # that stand
        self._stored_ids: set[str] = set()
        self._shown: dict[str, Matchup] = {}  # in each tab
        places = {key: i for i, key in enumerate(self._keys)}
        for number, row in enumerate(read_lines(path), 1):
            self._apply(self._parse(row, f"{path}, line {number}", places))
            self._stored_ids.add(str(row.get("id")))

    def mark(self, sides: Matchup) -> str:
        """Names a matchup and its sides, also across a restart with another seed. It doesn't tell which is which."""
        return fingerprint([self._keys[i] for i in sides])

    def sides_of(self, mark: str | None) -> Matchup | None:
        return self._by_mark.get(mark or "")

    def next_for(self, listener: str, tab: str) -> Matchup | None:
        """One that no other tab shows, if there is one. Those tabs may be closed, so theirs come last."""
        if tab in self._shown:
            return self._shown[tab]
        heard = {frozenset(vote.sides or ()) for vote in self._votes if vote.listener == listener}
        wanted = self._votes_wanted()
        left = [sides for sides in self.matchups if wanted[frozenset(sides)] and frozenset(sides) not in heard]
        if not left:
            return None
        taken = Counter(map(frozenset, self._shown.values()))
        self._shown[tab] = next((one for one in left if taken[frozenset(one)] < wanted[frozenset(one)]), left[0])
        return self._shown[tab]

    def cast(self, vote_id: str, listener: str, choice: Choice, mark: str | None = None, tab: str = "") -> bool:
        """Whether the vote is on disk. One that comes again, because its answer was lost, is stored once."""
        if vote_id in self._stored_ids:
            return True
        sides = None if choice == "undo" else self.sides_of(mark)
        last = funcy.last(vote for vote in self._votes if vote.listener == listener)
        if not (last if choice == "undo" else sides):
            return False
        names = {"a": self._keys[sides[0]], "b": self._keys[sides[1]]} if sides else {}
        append_lines(self._path, [{"format": _FORMAT, "listener": listener, "choice": choice, **names, "id": vote_id}])
        self._stored_ids.add(vote_id)
        self._apply(_Vote(listener, choice, sides))
        self._shown.pop(tab, None)
        if choice == "undo" and self.sides_of(self.mark(last.sides)):
            self._shown[tab] = last.sides
        return True

    def decided(self) -> dict[Matchup, tuple[int, int]]:
        """The places of (chosen, rejected) -> the votes for each, wherever one side has more than the other."""
        pairs = {}
        for (one, other), votes in self._by_matchup().items():
            wins = Counter(vote.winner for vote in votes)
            if wins[one] != wins[other]:
                chosen, rejected = (one, other) if wins[one] > wins[other] else (other, one)
                pairs[chosen, rejected] = wins[chosen], wins[rejected]
        return pairs

    def progress(self, listener: str) -> dict[str, int]:
        """Counts of votes: all that stand, all that are wanted, and the listener's own."""
        own = [vote for vote in self._votes if vote.listener == listener]
        done = sum(map(len, self._by_matchup().values()))
        agreements = self._agreements(listener)
        return {
            "done": done,
            "total": done + self._votes_wanted().total(),
            "own": sum(vote.choice != "skip" for vote in own),
            "skipped": sum(vote.choice == "skip" for vote in own),
            "agreed": sum(agreements),
            "compared": len(agreements),
        }

    def summary(self) -> str:
        judged, decided = self._by_matchup(), self.decided()
        n_split = sum(len({vote.winner for vote in votes} - {None}) == 2 for votes in judged.values())
        n_outvoted = sum(n_against > 0 for _, n_against in decided.values())
        counts = {
            "pairs": len(decided),
            "of them by a majority": n_outvoted,
            "evenly split, and so no pair": n_split - n_outvoted,
            "ties": len(judged) - len(decided) - (n_split - n_outvoted),
        }
        return "; ".join(f"{name}: {n:,}" for name, n in counts.items() if n or name == "pairs").capitalize() + "."

    def _by_matchup(self) -> dict[frozenset[int], list[_Vote]]:
        votes = defaultdict(list)
        for vote in self._votes:
            if vote.sides and vote.choice != "skip":
                votes[frozenset(vote.sides)].append(vote)
        return dict(votes)

    def _votes_wanted(self) -> Counter[frozenset[int]]:
        had = {two: len({vote.listener for vote in votes}) for two, votes in self._by_matchup().items()}
        return Counter(dict.fromkeys(map(frozenset, self.matchups), self._listeners_per_pair)) - Counter(had)

    def _agreements(self, listener: str) -> list[bool]:
        """For each of their votes, and each of another listener's on the same samples."""
        return [
            own.winner == other.winner
            for votes in self._by_matchup().values()
            for own in votes
            for other in votes
            if own.listener == listener != other.listener
        ]

    def _apply(self, vote: _Vote) -> None:
        if vote.choice != "undo":
            self._votes.append(vote)
        elif own := [i for i, other in enumerate(self._votes) if other.listener == vote.listener]:
            del self._votes[own[-1]]

    def _parse(self, row: Any, origin: str, places: dict[str, int]) -> _Vote:
        try:
            check_format(self._path, row.get("format"), _FORMAT)
            vote = _Vote(str(row.get("listener", _ANONYMOUS)), row["choice"], None)
            keys = [] if vote.choice == "undo" else [str(row["a"]), str(row["b"])]
            if vote.choice not in get_args(Choice) or len(set(keys)) == 1:
                raise ValueError
        except (ValueError, KeyError, AttributeError):
            raise UserError(f"{origin} is no vote. Correct or remove that line.") from None
        if not places.keys() >= set(keys):
            raise UserError(f"{origin} is a vote on other samples. Use a new out_dir.")
        return vote._replace(sides=(places[keys[0]], places[keys[1]])) if keys else vote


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
