import json
import shutil

import numpy as np
import pytest
import webdataset
from PIL import Image

from tests.helpers import metrics, read_jsonl, refused, run, write_jsonl
from tests.vision.pictures import photo, video
from utils.errors import UserError
from utils.train.order import BatchSampler
from utils.vision.scenes import Framing, Media, SceneReader


def frames_of(path, **framing):
    return [np.asarray(frame).astype(int) for frame in Framing(**framing).frames([Media(str(path))], lambda x: x)]


def test_rotated_clear_grey_and_cmyk_photos_come_out_as_they_look(tmp_path):
    upright = Image.new("RGB", (32, 16), "white")
    upright.paste((100, 100, 100), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    upright.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=100)
    clear = Image.new("RGBA", (32, 16), (255, 0, 0, 0))
    clear.paste((100, 100, 100, 255), (0, 0, 16, 16))
    clear.save("clear.png")
    clear.convert("P").save("palette.png")
    upright.convert("L").save("grey.png")
    Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 257).save("deep.png")
    upright.convert("CMYK").save("print.jpg", quality=100)
    for name in ("turned.jpg", "clear.png", "palette.png", "grey.png", "deep.png", "print.jpg"):
        assert np.abs(frames_of(tmp_path / name)[0] - np.asarray(upright)).max() <= 3, name


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("framing", "expected"),
    [({}, [2, 6, 10, 14, 18, 22]), ({"max_frames": 2}, [6, 18]), ({"frame_rate": 0.01, "min_frames": 3}, [4, 12, 20])],
)
def test_a_videos_frames_are_the_middles_of_equal_stretches(tmp_path, suffix, framing, expected):
    video(tmp_path / f"ramp.{suffix}", [(10 * i,) * 3 for i in range(24)])
    assert [round(frame.mean() / 10) for frame in frames_of(tmp_path / f"ramp.{suffix}", **framing)] == expected


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_half_of_a_video_is_refused(tmp_path, suffix):
    path = tmp_path / video(tmp_path / f"ramp.{suffix}", [(i % 250,) * 3 for i in range(600)])
    assert len(frames_of(path, max_frames=2)) == 2
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=r"ends after|cut short"):
        frames_of(path)


def test_a_photo_of_floats_is_refused_and_not_read_as_black(tmp_path):
    Image.fromarray(np.full((4, 4), 0.5, np.float32)).save("floats.tif")
    with pytest.raises(UserError, match="white is unknown"):
        frames_of(tmp_path / "floats.tif")


def test_a_spreadsheet_may_leave_cells_empty_and_hold_a_list(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "images,caption,question,answer\n\"['a.png', 'b.png']\",red,,\na.png,,Size?,big\n,,Sum?,4\n"
    )
    scenes = [scene for _, scene in SceneReader("Hue?", None, {}).read(tmp_path / "rows.csv")]
    read = [(len(media), prompt[0]["content"], sides[0][0]["content"]) for media, prompt, sides, _ in scenes]
    assert read == [(2, "Hue?", "red"), (1, "Size?", "big"), (0, "Sum?", "4")]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"image": None, "img": "0.png"}, "--columns=file_name=img"),
        ({"image": None}, "No row of"),
        ({"answer": " "}, "or a reply"),
        ({"label": False}, "bad ones"),
        ({"responses": ["grey", "red"], "scores": [0, 1]}, "bad ones"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(vlm, tmp_path, fields, named):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"image": "0.png", "question": "Hue?", "answer": "red"} | fields])
    assert named in refused("train_vlm.py", **vlm | {"data_dir": path})


def test_a_table_in_a_linked_folder_finds_its_files_and_text_rows_need_no_such_column(vlm, scenes, tmp_path):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    table = write_jsonl(tmp_path / "link" / "rows.jsonl", [{"img": str(scenes / "0.png"), "caption": "red"}])
    text = write_jsonl(tmp_path / "text.jsonl", [{"question": "Sum?", "answer": "4"}])
    settings = {"data_dir": table, "text_data": text, "columns": "file_name=img", "val_fraction": 0, "max_iters": 1}
    assert "2 training rows" in run("train_vlm.py", **vlm | settings)


def test_every_layout_of_a_question_gives_one_scene(tmp_path):
    turns = [{"role": "user", "content": "Hue?"}, {"role": "assistant", "content": "red"}]
    parts = [turns[0] | {"content": [{"type": "image"}, {"type": "text", "text": "Hue?"}]}, turns[1]]
    llava = [{"from": "human", "value": "<image>\nHue?"}, {"from": "gpt", "value": "red"}]
    rows = [{"caption": "red"}, {"label": "red"}, {"question": "Hue?", "answer": "red", "label": 3}]
    rows += [
        {"prompt": "Hue?", "completion": "red"},
        {"messages": turns},
        {"messages": parts},
        {"conversations": llava},
    ]
    rows += [{"chosen": "red", "rejected": "blue"}]
    path = write_jsonl(tmp_path / "metadata.jsonl", [row | {"image": "a.png"} for row in rows])
    for _, scene in SceneReader("Hue?", None, {}).read(path):
        assert (scene.media, scene.prompt, scene.sides[-1]) == ([Media(str(tmp_path / "a.png"))], turns[:1], turns[1:])


def test_webdataset_shards_train_as_their_folder_does(vlm, scenes, tmp_path):
    rows = read_jsonl(scenes / "metadata.jsonl")
    for name, some in (("a.tar", rows[:7]), ("b.tar", rows[7:])):
        with webdataset.TarWriter(str(tmp_path / name)) as shard:
            for key, row in enumerate(some):
                files = row.pop("images", None) or ([row.pop("file_name")] if "file_name" in row else [])
                media = {f"{i}.{file.split('.')[1]}": (scenes / file).read_bytes() for i, file in enumerate(files)}
                shard.write({"__key__": f"part/{key}", "json": json.dumps(row).encode(), **media})
    run("train_vlm.py", **vlm)
    sharded = vlm | {"data_dir": tmp_path / "*.tar", "out_dir": tmp_path / "sharded"}
    run("train_vlm.py", **sharded)
    assert metrics(tmp_path / "sharded") == metrics(vlm["out_dir"])
    for size in (2048, 3000):
        (tmp_path / "b.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:size])
        assert "b.tar" in refused("train_vlm.py", **sharded)


def test_a_broken_file_is_named_and_skipped_only_on_request(vlm, scenes, tmp_path):
    folder = shutil.copytree(scenes, tmp_path / "copy")
    vlm |= {"data_dir": folder, "max_iters": 1}
    run("train_vlm.py", **vlm)
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:900])
    (folder / "7.mp4").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n2.mp4\n#EXT-X-ENDLIST\n")
    (folder / "8.png").unlink()
    vlm["out_dir"] = tmp_path / "again"
    message = refused("train_vlm.py", **vlm)
    assert "metadata.jsonl, line 2" in message and "1.png can't be read" in message
    output = run("train_vlm.py", **vlm, skip_broken=True)
    assert "skipped 3 broken rows" in output and "7.mp4" in output and "8 training rows" in output
    photo(folder / "8.png", "blue")
    assert "the data in data_dir changed" in refused("train_vlm.py", **vlm, skip_broken=True)


def test_text_ratio_sets_the_share_of_text_rows(vlm):
    assert "9 training rows" in run("train_vlm.py", **vlm, text_ratio=0, dry_run=True)
    assert "12 training rows" in run("train_vlm.py", **vlm, text_ratio=0.25, dry_run=True)


@pytest.mark.parametrize("n_ranks", [1, 3])
def test_micro_batches_keep_to_a_budget_with_equally_many_on_each_rank_and_no_row_dropped(n_ranks):
    sizes = np.random.default_rng(0).integers(0, 9, 31)
    hands = [
        BatchSampler(rank, n_ranks, 4, lambda some: some.sum() <= 10).micro_batches(np.arange(31), sizes)
        for rank in range(n_ranks)
    ]
    batches = [batch for hand in hands for batch in hand]
    assert len({len(hand) for hand in hands}) == 1 and sorted(np.concatenate(batches)) == list(range(31))
    assert all(len(batch) <= 4 and sizes[batch].sum() <= 10 for batch in batches)
    assert all((np.diff(sizes[np.concatenate(hand)]) <= 0).all() for hand in hands)  # similar sizes lie together
