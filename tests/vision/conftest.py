import pytest
import torch

from tests.helpers import write_jsonl
from tests.vision.pictures import COLOURS, photo, video


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """11 + 4 rows of photos, several photos, videos and text, as captions and as pairs; and a tiny DINOv2."""
    import transformers

    folder, names = tmp_path_factory.mktemp("scenes"), list(COLOURS)
    rows = []
    for i in range(15):
        colour = names[i % 3]
        media = {"file_name": photo(folder / f"{i}.png", colour, seed=i)}
        if i % 5 == 2:
            media = {"file_name": video(folder / f"{i}.mp4", [COLOURS[colour]] * (4 + i))}
        elif i == 3:
            media = {"images": ["0.png", "3.png"]}
        elif i in (4, 9):
            media = {}
        rows.append(
            media | {"question": "Hue" + "?" * (1 + i % 2), "answer": colour, "split": "train" if i < 11 else "val"}
        )
    write_jsonl(folder / "metadata.jsonl", rows)
    pairs = [row | {"chosen": row["answer"], "rejected": "grey", "answer": None} for row in rows]
    write_jsonl(folder / "pairs.jsonl", pairs)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4, "image_size": 28}
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.2))
    for parameter in (p for p in dino.parameters() if p.dim() == 1):
        parameter.data += 0.2 * torch.randn_like(parameter)
    dino.save_pretrained(folder / "dino")
    return folder


@pytest.fixture
def vlm(scenes, text, tmp_path):
    return {
        "data_dir": scenes,
        "dino": scenes / "dino",
        "llm": text / "run",
        "image_size": 16,
        "query_dim": 12,
        "replicate_image_frames": 2,
        "out_dir": tmp_path / "vlm",
        "batch_size": 4,
        "max_iters": 4,
        "learning_rate": 1e-3,
        "log_interval": 1,
    }
