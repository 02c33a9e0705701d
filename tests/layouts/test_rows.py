import numpy as np
import pytest

from tests.rows import bare_layout, row_of, stored
from utils.data.batch import NOTHING, RowShape
from utils.data.order import shuffled
from utils.layouts.delay import delay, undo_delay

STREAMS = {
    "text_codebook_size": 99,
    "semantic_n_codebooks": 1,
    "semantic_codebook_size": 50,
    "coarse_codebook_size": 60,
}


def shape_of(n_coarse, **options):
    lengths = {"block_size": 104, "t_text": 4, "t_audio": 100, "semantic_shift_factor": 4, "coarse_shift_factor": 2}
    return RowShape(**STREAMS | lengths | options, coarse_n_codebooks=n_coarse)


@pytest.mark.parametrize("n_streams", [1, 4, 13])
@pytest.mark.parametrize("n_frames", [1, 3, 40])
def test_delay_equals_a_slow_loop_and_can_be_undone(n_streams, n_frames):
    frames = np.random.default_rng(0).integers(50, size=(n_frames, n_streams))
    shifts = [0] + [4 + 2 * i for i in range(n_streams - 1)]
    expected = [
        [frames[t - shift, s] if 0 <= t - shift < n_frames else 77 for s, shift in enumerate(shifts)]
        for t in range(n_frames + shifts[-1])
    ]
    delays = shape_of(n_streams - 1).delays
    assert delay(frames, delays, 77).tolist() == expected
    assert undo_delay(np.array(expected), delays).tolist() == frames.tolist()


def test_a_continuation_reads_its_context_frames_and_scores_only_the_rest():
    shape, frames = shape_of(2), np.arange(15).reshape(5, 3)
    row = row_of(shape, stored(frames, loss_start=3))
    assert undo_delay(row.tokens[1:, 1:], shape.delays).tolist() == frames.tolist()
    assert [[t for t in column if t != NOTHING] for column in row.targets.T[1:]] == [
        [9, 12, 50],
        [10, 13, 60],
        [11, 14, 60],
    ]


def test_a_cut_recording_fills_t_audio_and_scores_no_end_token():
    shape = shape_of(1, t_audio=10)
    whole, cut = (row_of(shape, stored(np.ones((n, 2), int), prompt=[1])) for n in (5, 30))
    assert (len(whole.tokens), whole.is_cut, 50 in whole.targets) == (11, False, True)
    assert (len(cut.tokens), cut.is_cut, 50 in cut.targets or 60 in cut.targets) == (11, True, False)


def test_stream_weights_match_a_worked_example():
    assert shape_of(3).stream_weights(4.0, 0.5) == pytest.approx(np.array([4, 1, 0.75, 0.5]) / 6.25)
    assert RowShape(text_codebook_size=9, block_size=4).stream_weights(4.0, 0.5) == [1.0]


@pytest.mark.parametrize(("n_prompt", "n_rejected"), [(16, 3), (500, 3), (3, 500), (500, 500), (0, 500)])
@pytest.mark.parametrize("block_size", [1, 16])
def test_both_sides_keep_the_same_prompt_and_something_to_score(n_prompt, n_rejected, block_size):
    prompt = list(range(100, 100 + n_prompt))
    sides = [stored(prompt + [7] * n_rejected, n_prompt), stored([*prompt, 8, 8], n_prompt)]
    rejected, chosen = bare_layout(RowShape(text_codebook_size=999, block_size=block_size)).rows(sides)
    prompts = [[t for t in row.tokens[:, 0] if t >= 100] for row in (rejected, chosen)]
    assert prompts[0] == prompts[1] == prompt[len(prompt) - len(prompts[0]) :]
    assert bool(prompts[0]) == bool(prompt)
    assert 7 in rejected.targets and 8 in chosen.targets
    assert max(len(rejected.tokens), len(chosen.tokens)) <= block_size


def test_recordings_with_a_long_prompt_and_a_long_rejected_side_keep_the_same_prompt_and_something_to_score():
    shape = shape_of(2)
    rejected, chosen = (row_of(shape, stored(np.ones((n, 3), int), prompt=range(99))) for n in (500, 2))
    assert len(rejected.tokens) == shape.block_size
    for row, n_scored in ((rejected, shape.max_frames), (chosen, 3)):
        assert [token for token in row.tokens[:, 0] if token != NOTHING] == [0, 1, 2, 3]
        assert (row.targets != NOTHING).sum(axis=0).tolist() == [0, *[n_scored] * 3]


def test_a_cut_prompt_keeps_its_bos():
    layout = bare_layout(RowShape(text_codebook_size=999, block_size=8), bos_id=1)
    (row,) = layout.rows([stored([1, *range(100, 130), 7], 31)])
    assert row.tokens[:, 0].tolist() == [1, *range(123, 130)]


@pytest.mark.parametrize("n", [1, 2, 17, 256, 257, 5000])
def test_the_shuffle_is_a_bijection(n):
    assert sorted(shuffled(np.arange(n), n, seed=1, epoch=0)) == list(range(n))


def test_the_shuffle_depends_on_seed_epoch_and_position_alone():
    order = shuffled(np.arange(1000), 1000, 1, 0)
    assert shuffled(np.arange(400, 410), 1000, 1, 0).tolist() == order[400:410].tolist()
    for other in (np.arange(1000), shuffled(np.arange(1000), 1000, 2, 0), shuffled(np.arange(1000), 1000, 1, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.1
    assert len(set(shuffled(np.arange(100), 10**15, 1, 0))) == 100  # no table of the rows
