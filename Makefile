# Each target sets up what it needs, in virtual environments inside this folder. Python 3.11 or later is enough.
PYTHON ?= python3
# Packages are installed without bytecode, which is written only for the modules that get used.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
DEMO := build/demo

.PHONY: demo wheel test test-plain lint bench clean

demo: .venv/.package
	rm -rf $(DEMO)
	$(BIN)/python examples/write_raw_files.py $(DEMO)/raw
	$(BIN)/tokenmill train $(DEMO)/raw/code $(DEMO)/raw/prose --like mistral --vocab-size 4096 -o $(DEMO)/tokenizer
	$(BIN)/python examples/from_files_to_model.py $(DEMO)/raw $(DEMO)/tokenizer $(DEMO)/run
	$(BIN)/tokenmill show $(DEMO)/run/mix --block 0

wheel: .venv/.package .venv-v1/.ready
	$(BIN)/python tools/make_wheel.py --tables-of .venv-v1/bin/python

test: .venv/.dev .venv-v1/.ready
	$(BIN)/tokenmill compile
	$(BIN)/pytest -n 2 -rfEs
	NUMBA_BOUNDSCHECK=1 $(BIN)/tokenmill compile
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 -m kernels
	TOKENMILL_PLAIN_NUMBA=1 $(BIN)/pytest tests/jit/test_jit.py tests/text

# Each process compiles for itself, so `test` runs only a few of these.
test-plain: .venv/.dev .venv-v1/.ready
	TOKENMILL_PLAIN_NUMBA=1 $(BIN)/pytest -n 2 -m kernels

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# For example: make bench BENCH="--scale 0.02 tokenize"
bench: .venv/.dev .venv-peers/.ready .venv-trimbed/.ready .venv-decon/.ready
	$(BIN)/python -m benchmarks $(BENCH)

clean:
	rm -rf .venv .venv-v1 .venv-peers .venv-trimbed .venv-decon build dist

.venv/.package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# An older pip cannot read dependency groups, so the list is taken out for it. torch goes first, so that nothing else
# picks its build. Of mistral-common, the tests need only a data file.
.venv/.dev: .venv/.package
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["dev"], sep="\n")' > .venv/dev.txt
	$(INSTALL) torch==2.13.0
	$(INSTALL) --requirement .venv/dev.txt
	$(INSTALL) --no-deps mistral-common
	touch $@

# tokenizers 1.0 cannot be installed beside transformers.
.venv-v1/.ready:
	$(PYTHON) -m venv .venv-v1
	.venv-v1/bin/python -m pip install --quiet --no-deps tokenizers==1.0.1
	touch $@

.venv-peers/.ready: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement $<
	touch $@

# trimbed needs Python 3.12 or 3.13, and older versions of transformers and tokenizers. Without it, one row fails.
TRIMBED_PYTHON ?= python3.12
.venv-trimbed/.ready:
	-$(TRIMBED_PYTHON) -m venv .venv-trimbed && .venv-trimbed/bin/python -m pip install --quiet trimbed==0.0.4 && touch $@

# So does decontaminate, AI2's decon.
.venv-decon/.ready:
	-$(TRIMBED_PYTHON) -m venv .venv-decon && .venv-decon/bin/python -m pip install --quiet decontaminate==0.3.0.post4 && touch $@
