"""Train a GPT on text, on recordings with text prompts, or (SFT) on the replies in prompted rows.

$ python train_pretrain.py config/pretrain_base.py
$ torchrun --nproc_per_node=8 train_pretrain.py config/pretrain_music.py --data_dir=data/music
"""

from typing import Literal

from configurator import Chance, Count, NonNegative, Portion, Positive, Share, Template, Whole, configure

from torch import Tensor

from utils.data.batch import Batch
from utils.data.selection import LongRows
from utils.errors import exit_on_user_error
from utils.gpt.evaluation import bits_per_character
from utils.gpt.legacy_settings import LEGACY_SETTINGS, apply_legacy_settings
from utils.gpt.report import trial_on_data, write_report
from utils.gpt.settings import *
from utils.gpt.task import open_inputs
from utils.pages.report import page_if_it_fails
from utils.train.folder import settings_of_the_run
from utils.train.ranks import join_ranks
from utils.train.settings import *
from utils.train.start import start_run
from utils.train.task import Mean

# data and output
data_dir: str = "data/demo"  # made by prepare_memmap.py; it decides the vocabularies and streams
out_dir: Template = "out/pretrain"  # the run folder; {name} stands for a setting's value
preload_checkpoint: str | None = None  # a run, model folder, .pt file or hub id; it brings its own architecture
batch_size: Count = 16  # rows for each rank and micro-step
gradient_accumulation_steps: Count = 1  # micro-steps in a step
shuffle_data: bool = True  # a new order each epoch
weights_multiplier: str | None = None  # draw data sets more or less often: "a:2;b:0.5"
filtered_indices_path: str | None = None  # train only on the rows in this file: {"train": [row, ...]}
seed: Whole = 1337  # of the weights, the data order and dropout
# row layout
block_size: Count | None = None  # positions in a row; None: what the data needs, or for a corpus 512
t_text: Whole | None = None  # of these, the most for a recording's prompt; None: the longest
t_audio: Count | None = None  # and the most for its audio, delay included; None: the longest, and a quarter
long_rows: LongRows = "auto"  # for a row that is too long; auto: cut if a length is given, or else leave_out
semantic_shift_factor: Whole | None = None  # frames from the semantic streams to the first coarse one; None: 40 ms
coarse_shift_factor: Whole | None = None  # frames from one coarse stream to the next; None: 40 ms
coarse_n_codebooks: Whole | None = None  # use only the first so many coarse streams; None: all
hears_itself: bool | None = None  # False: of its own frames it reads just the first stream; None: unless aligned
pack: bool = False  # a step takes as many whole rows as fit in block_size positions for each row of the global batch
sentence_windows: bool = False  # for a corpus of one sentence a line: windows hold whole lines
prefix_crop_probability: Chance = 0.0  # the share of a corpus's windows that lose a random start
prefix_crop_min_tokens: Count = 8  # that a cropped window keeps
# conditioning of recordings, each as the share of rows that get it
allow_artist: Chance | bool = False  # start with an excerpt of another row by the same artist; True: 0.5
allow_cover: Chance | bool = False  # a cover starts with its original; True: 1
infill_augment: Chance | bool = False  # learn a span from the audio around it; True: 0.25
dropout_semantic: Chance | bool = False  # hide the semantic input; True: 0.1
text_dropout: Share = 0.0  # hide the prompt, for guidance in sample.py
tag_dropout: Share = 0.0  # leave out each of a prompt's tags, so that any few of them can be asked for
suppress_text: bool = False  # hide every prompt, also in validation
# model
n_layer: Count = 4  # transformer blocks
n_head: Count = 4  # query heads
n_kv_head: Count | None = None  # key and value heads; None: n_head
d_head: Count = 32  # features in a head
n_embd: Count | None = None  # the model's width; None: n_head x d_head
d_mlp: Count | None = None  # the MLP's width; None: 8/3 of n_embd
activation_f: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"  # of the MLP's gate
bias: bool = False  # in the blocks' linear layers
dropout: Share = 0.0  # on embeddings and residual branches
use_qk_norm: bool = False  # normalise queries and keys, which steadies high learning rates
rope_theta: Positive = 10_000.0  # the base of the rotary position embedding
embed_scale_factor: Positive = 1.0  # multiplies the summed embeddings
tie_word_embeddings: bool = True  # the text head is the text embedding
start_from_codec: bool | None = None  # new weights start alike for codes that sound alike; None: if aligned
attention_sliding_window_size: Count | None = None  # positions that a layer sees; None: all
global_every_n_layers: Whole = 0  # every such layer sees all positions in spite of the window; 0: none
depth_n_layer: Count | None = None  # blocks of a depth decoder, which writes a frame's codebooks in order; None: none
depth_n_head: Count | None = None  # its query heads, of d_head each; None: half of n_head
# objective
depth_share: Portion = 1.0  # train the depth decoder on this share of the frames, to save time; CSM took 1/16
semantic_codebook_weight: Positive = 4.0  # of the semantic streams, against the coarse ones
last_codebook_weight: NonNegative = 0.5  # weights fall from 1 to this within each group
use_text_loss: bool = False  # also predict a recording's prompt
z_loss_scale: NonNegative = 0.0  # of the squared log-partition, which keeps logits small; 1e-4 is usual
# benchmarks
eval_tasks: list[str] | None = None  # evaluate.py's reranking files, to measure with each full validation
# what trains
lora_r: Whole | None = None  # an adapter's rank; None continues a preloaded adapter; 0 merges it and trains all
lora_alpha: Positive | None = None  # the adapter's output is scaled by lora_alpha / lora_r; None: twice lora_r
lora_dropout: Share = 0.0  # on the adapter's input
lora_targets: list[str] | None = None  # such as q_proj,v_proj; None: every projection in the blocks
freeze: list[str] | None = None  # patterns of parameter names, such as embeddings,layers.0,mlp.*_proj
# optimizer
max_iters: Whole | None = None  # steps in the run
epochs: Positive | None = None  # or passes over the data; with neither, one pass
learning_rate: NonNegative = 1e-3  # the peak; for an imported model 2e-5, or with an adapter 2e-4
min_lr: NonNegative | None = None  # where the decay ends; None: a tenth of the peak
warmup_iters: Whole | None = None  # steps of linear warm-up; None: a twentieth of the run
lr_decay_iters: Whole | None = None  # the step at which the decay ends; None: the last
beta1: Share = 0.9  # AdamW's decay of the mean gradient
beta2: Share = 0.95  # and of the mean squared gradient
weight_decay: NonNegative = 0.1  # not on norms and biases
grad_clip: NonNegative = 1.0  # the largest gradient norm; 0: no limit

config = configure(globals(), also=LEGACY_SETTINGS, adjust=apply_legacy_settings, restore=settings_of_the_run)


def _objective(summed: Tensor, batch: Batch, weights: Tensor) -> tuple[Mean, dict[str, Mean]]:
    """Cross-entropy for each target, weighted by stream. `summed` is (rows, streams)."""
    totals, counts = summed.sum(dim=0), batch.counts.sum(dim=0)  # (streams,)
    loss = Mean((totals * weights).sum(), (counts * weights).sum())
    by_stream = {f"loss_{stream}": Mean(totals[i], counts[i]) for i, stream in enumerate(batch.targets)}
    return loss, {"loss": loss, **by_stream, "cut_share": Mean(batch.n_cut, batch.n_rows)}


@exit_on_user_error()
def main() -> None:
    with config.call(join_ranks) as ranks:
        inputs = open_inputs(config, ranks, paired=False)
        weights = inputs.stream_weights
        train_weights = weights.clone()
        if depth_share < 1:  # so that the streams keep their shares of the loss
            train_weights[1 - len(inputs.layout.shape.depth_streams) :] /= depth_share
        with start_run(config, ranks, inputs.task) as run, page_if_it_fails(run):

            def measure(batch: Batch) -> dict[str, Mean]:
                summed = run.model(batch)
                return _objective(summed, batch, weights)[1] | bits_per_character(summed, batch, inputs.layout)

            for step in run.steps(measure):
                for batch in step.micro_batches():
                    loss, metrics = _objective(run.model(batch, z_loss_scale), batch, train_weights)
                    step.backward(loss, metrics)
                step.update()
            if report and not eval_only:
                write_report(run, trial_on_data(inputs.data, inputs.layout, ranks.device, is_real=not dummy_data))


if __name__ == "__main__":
    main()
