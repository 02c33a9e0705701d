import av
import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def photo(path, colour, seed=0):
    noise = np.random.default_rng(seed).integers(-25, 25, (40, 60, 3))
    Image.fromarray((noise + COLOURS[colour]).astype(np.uint8)).save(path)
    return path.name


def video(path, colours, rate=4):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=48, height=32, gop_size=5, max_b_frames=2, bit_rate=10**6)
        for colour in colours:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (48, 32), colour))))
        container.mux(stream.encode())
    return path.name
