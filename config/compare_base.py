# The demo: the tuned and the pretrained model play melodies that neither has seen, each at its best temperature.
runs = ["out/demo/tuned", "out/pretrain"]
prompts = "data/demo/pairs"
reward = "pitch"
num_samples = 4
temperatures = [1.0, 0.6, 0.3, 0.0]
batch_size = 200
out_dir = "out/demo/comparison"
