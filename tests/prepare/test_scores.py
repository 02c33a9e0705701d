"""Scores -> phrases -> recordings, against tunes that are worked out by hand."""

import numpy as np
import pytest
import symusic

from utils.audio.phrases import Band, Chord, Note, Phrase
from utils.errors import UserError, package_folder
from utils.prepare.rendering import prompt_takes, split_phrases, takes_of
from utils.prepare.scores import read_tunes, score_files

BARS = '"G"GABc d2B2|"Em"e2B2 G2E2|"C"c2e2 z2g2|"D7"f2d2 A4|'
ABC = f"X:1\nT:Air\nM:4/4\nL:1/8\nK:G\nD2|{BARS}\n"
IN_C = [60, 62, 64, 65, 67, 64, 69, 64, 60, 57, 65, 69, 72, 71, 67, 62]
EIGHTHS = [0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22, 24, 26, 28]


def tunes_in(path):
    return read_tunes(score_files(path), None)


def names(phrase):
    return " ".join(map(str, phrase.chords))


def save_midi(path, *tracks):
    score = symusic.Score(480)
    for notes in tracks:
        score.tracks.append(symusic.Track(notes=[symusic.Note(*note, 90) for note in notes]))
    score.dump_midi(path)


def test_an_abc_tune_starts_after_its_upbeat_and_keeps_its_chords_and_its_rest(tmp_path):
    (tmp_path / "book.ABC").write_bytes(f"\ufeff{ABC}\n{ABC}".replace("\n", "\r\n").encode())
    (first, second), left_out = tunes_in(tmp_path)
    (phrase,) = first.phrases
    assert first == second and first.has_harmony and not left_out and names(phrase) == "C Am F G"
    assert [(note.start * 8, note.pitch) for note in phrase.notes] == list(zip(EIGHTHS, IN_C, strict=True))
    assert phrase.notes[11].stop == 20 / 8 and phrase.notes[-1].stop == 4


def test_midi_takes_its_chords_from_the_other_tracks_or_else_from_its_key(tmp_path):
    melody = [(240 * start, 230, pitch) for start, pitch in zip(EIGHTHS, IN_C, strict=True)]
    chords = [(1920 * bar, 1920, pitch) for bar in range(4) for pitch in (52, 56, 59)]
    save_midi(tmp_path / "a.mid", chords, melody)
    save_midi(tmp_path / "b.mid", melody)
    save_midi(tmp_path / "c.mid", chords)
    (accompanied, alone), left_out = tunes_in(tmp_path)
    assert names(accompanied.phrases[0]) == "E E E E" and names(alone.phrases[0]) == "C Am F G"
    assert not alone.has_harmony and left_out == {"no track plays one note at a time": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.mid", b"MThd", "no MIDI"), ("a.abc", b"CDEF", "holds no tune"), ("a.abc", ABC.encode("utf-16"), "not UTF-8")],
)
def test_a_file_that_is_no_score_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        tunes_in(tmp_path)


def test_judged_chords_are_in_no_training_row_in_any_key_and_no_melody_is_in_two_splits():
    tunes, _ = tunes_in(package_folder("music21", "") / "corpus" / "airdsAirs" / "book1.abc")
    splits = split_phrases(tunes + tunes)

    def shape(take):
        chords = [Chord.named(name) for name in take.row["lyrics"].split()]
        return tuple(((chord.root - chords[0].root) % 12, chord.is_minor) for chord in chords)

    seen = {shape(take) for take, _ in zip(takes_of(splits["train"], 0), range(2000), strict=False)}
    val, test = ({shape(take) for take in prompt_takes(splits[split], 50, 0)} for split in ("val", "test"))
    assert val and test and not val & test and not (val | test) & seen
    melodies = [phrase.melody for phrases in splits.values() for phrase in phrases]
    assert len(set(melodies)) == len(melodies)
    with pytest.raises(UserError, match="too few"):
        split_phrases(tunes[:3])


def test_a_note_sounds_at_its_pitch_and_time_and_not_in_the_next_clip():
    band = Band(package_folder("pretty_midi", "") / "TimGM6mb.sf2")
    phrase = Phrase((Note(1, 4, 69),), ())
    wave = band.play(phrase.notes, "flute", 0.5)
    assert len(wave) == 32_000 and not wave[:8000].any() and np.array_equal(wave, band.play(phrase.notes, "flute", 0.5))
    peak = np.abs(np.fft.rfft(wave[8000:24_000])).argmax()
    assert peak / round(peak / 440) == pytest.approx(440, abs=6)
