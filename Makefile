PYTHON ?= python3
BIN := .venv/bin
# As typed: make would expand a $ in a folder's name.
override DATA := $(value DATA)
export DATA

.PHONY: setup demo music voice test test-docs test-firefox test-gpu test-slurm test-install

setup: .venv/.installed

demo: .venv/.installed
	$(BIN)/python prepare_memmap.py
	$(BIN)/torchrun train_pretrain.py config/pretrain_base.py
	$(BIN)/python sample.py --prompts=data/demo --num_samples=8 --batch_size=200 --out_dir=out/demo/samples
	$(BIN)/python rank.py --samples=out/demo/samples --reward=pitch --pairs_per_prompt=3
	$(BIN)/python prepare_memmap.py --input=out/demo/samples/pairs.jsonl --out_dir=out/demo/pairs
	$(BIN)/torchrun train_dpo.py config/dpo_base.py --data_dir=out/demo/pairs --out_dir=out/demo/tuned --reward=pitch
	$(BIN)/python compare.py config/compare_base.py
	@echo "The mean reward is the share of right notes, with each model at its best temperature."

# make music, and perhaps DATA=tunes/ ARGS="--out_dir=out/mine"
music: .venv/.installed-music
	$(BIN)/python make_music.py $(ARGS) $${DATA:+--input="$$DATA"}

# make voice DATA=recordings/, and perhaps ARGS="config/voice_gpu.py --out_dir=out/mine"
voice: .venv/.installed-voice
	$(BIN)/python make_voice.py $(ARGS) --input="$$DATA"

test: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -rs

test-docs: .venv/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m docs tests/docs

FIREFOX ?= /usr/bin/firefox-esr
test-firefox: .venv/.installed-test
	FIREFOX=$(FIREFOX) OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m firefox tests/pages

# With the Python on the path, whose torch must have CUDA. It installs nothing, and needs pytest.
DEVICE ?= cuda
test-gpu:
	NANOPREF_TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest -q tests/*/test_on_device.py
	$(PYTHON) -m bench.gpu $(DEVICE)

test-slurm: .venv/.installed-test
	bash tests/slurm/cluster.sh $(BIN)/pytest -q -m slurm tests/slurm

test-install: .venv/.installed-test
	$(BIN)/pytest -q -m install tests/test_install.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-voice: .venv/.installed
	$(BIN)/pip install -q -e '.[voice]'
	$(BIN)/pip install -q --no-deps resemblyzer
	touch $@

.venv/.installed-music: .venv/.installed
	$(BIN)/pip install -q -e '.[music]'
	$(BIN)/pip install -q --no-deps tinysoundfont
	touch $@

.venv/.installed-test: .venv/.installed-voice .venv/.installed-music
	$(BIN)/pip install -q -e '.[test]'
	touch $@
