"""The settings that both of the GPT's trainers add to the machinery's. They take them with `import *`."""

# preloading, staging and random rows
preload_strict: bool = True  # False loads the weights that fit, and lists the others
local_data_shard_dir: str | None = None  # copy each node's share of the data to this folder on its own disk
allow_data_shard_reuse: bool = False  # keep a staged copy of the same data
local_cache_dir: str | None = None  # copy the preloaded model to this folder, once on each node
dummy_data: bool = False  # train on random rows of full length, to time the loop without the disk

# the report's clips
decoder: str | None = None  # file.py:function, which plays the codes of a model that has no codec
