# Needs Python 3.11 or newer and g++. Everything else, nvcc included, is installed into $(VENV).

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
PYTEST_FLAGS ?=

export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo install rules lint test test-slow test-gpu test-models bench bench-cpu bench-generation survey hardware replay conformance clean
.DELETE_ON_ERROR:

# Compiles a sample CNN for sm_90 and checks it against onnxruntime: on the GPU, or else on the emulator.
# Then it does the same for this machine's CPU, and times it.
demo: $(VENV)/installed-mlcc
	$(BIN)/python samples/make_cnn.py build/cnn.onnx
	$(BIN)/mlcc compile build/cnn.onnx -t sm_90 -o build/cnn
	$(BIN)/mlcc verify build/cnn.onnx build/cnn
	$(BIN)/mlcc compile build/cnn.onnx -t cpu -o build/cnn-cpu
	$(BIN)/mlcc verify build/cnn.onnx build/cnn-cpu
	$(BIN)/mlcc bench build/cnn-cpu

install: $(VENV)/installed-dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict mlcc
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m pytest -n $(WORKERS) $(PYTEST_FLAGS)

# What `test` leaves out for its time, such as installing from a wheel and from git.
test-slow: install
	$(BIN)/python -m pytest -n $(WORKERS) -m slow $(PYTEST_FLAGS)

# Installs nothing if $(PYTHON) already has the dependencies, so it also runs on a machine with no network.
HAS_DEPENDENCIES = $(shell $(PYTHON) -c "import click, onnx, onnxruntime, pytest, rich, xdist" 2>/dev/null && echo yes)
test-gpu:
	$(if $(HAS_DEPENDENCIES),,$(MAKE) install)
	$(if $(HAS_DEPENDENCIES),$(PYTHON),$(BIN)/python) -m pytest --gpu -n logical --maxprocesses 32 -m "numerical or gpu" $(PYTEST_FLAGS)

# Downloads and exports pretrained models into build/models, unless MODELS names a folder that has them.
test-models: install $(if $(MODELS),,build/models/exported)
	$(BIN)/python -m pytest tests/models -m models --models=$(or $(MODELS),build/models) -v -rs $(PYTEST_FLAGS)

# Times mlcc and torch.compile on a GPU. BENCH_FLAGS can name models: see benchmarks/scoreboard.py.
HAS_TORCH = $(shell $(PYTHON) -c "import click, onnxruntime, onnxscript, rich, transformers, torch" 2>/dev/null && echo yes)
bench:
	$(if $(HAS_TORCH),,$(MAKE) $(VENV)/installed-models)
	$(if $(HAS_TORCH),$(PYTHON),$(BIN)/python) -m benchmarks.scoreboard $(BENCH_FLAGS)

# Times mlcc, onnxruntime and OpenVINO on this machine's CPU. BENCH_FLAGS: see benchmarks/cpu.py.
bench-cpu: $(VENV)/installed-models $(VENV)/openvino
	$(BIN)/python -m benchmarks.cpu $(BENCH_FLAGS)

# Times text generation beside onnxruntime-genai and llama.cpp. BENCH_FLAGS: see benchmarks/generation.py.
bench-generation: $(VENV)/installed-models
	$(BIN)/python -m pip install --quiet --disable-pip-version-check gguf onnxruntime-genai
	$(BIN)/python -m benchmarks.generation $(BENCH_FLAGS)

# Ranks the kernels of many architectures by their time over the roofline. BENCH_FLAGS: see benchmarks/survey.py.
survey: $(VENV)/installed-models
	$(BIN)/python -m pip install --quiet --disable-pip-version-check diffusers timm
	$(BIN)/python -m benchmarks.survey $(BENCH_FLAGS)

# All that ten minutes on a GPU should run, into one file in benchmarks/data. HARDWARE_FLAGS=--emulate rehearses it.
# It only looks for its packages, since importing them would spend seconds outside its budget.
HARDWARE_PACKAGES = click onnx onnxruntime onnxscript pytest rich torch transformers xdist
HARDWARE_EXTRAS = dev $(if $(findstring --emulate,$(HARDWARE_FLAGS)),,models)
CAN_RUN_HARDWARE = $(shell $(PYTHON) -c "import importlib.util, sys; \
	sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))" $(HARDWARE_PACKAGES) && echo yes)
hardware:
	$(if $(CAN_RUN_HARDWARE),,$(MAKE) $(HARDWARE_EXTRAS:%=$(VENV)/installed-%))
	$(if $(CAN_RUN_HARDWARE),$(PYTHON),$(BIN)/python) -m benchmarks.hardware $(HARDWARE_FLAGS)

# Lists the kernels whose machine code differs from the released commit's. REPLAY_FLAGS: see benchmarks/replay.py.
replay: install $(VENV)/installed-models
	$(BIN)/python -m benchmarks.replay $(REPLAY_FLAGS)

# Runs ONNX's own node cases through mlcc.backend, and rewrites docs/conformance.md. CONFORMANCE_FLAGS=--cpu=cpu
# runs them natively instead.
conformance: install
	$(BIN)/python -m tests.conformance.suite $(CONFORMANCE_FLAGS)

build/models/exported: tests/models/export.py | $(VENV)/installed-models
	$(BIN)/python tests/models/export.py build/models
	$(BIN)/python -m benchmarks.zoo build/models unet recurrent video experts dit llama_tiny_decode
	$(BIN)/python samples/export_decoder.py build/models/smollm2_cache
	$(BIN)/python samples/export_whisper.py build/models/whisper_cache
	touch $@

# Generates and proves the substitution rules again. OPERATORS=4 enumerates larger graphs, which takes far longer.
OPERATORS ?= 3
rules: install
	$(BIN)/python -m mlcc.passes.substitution --operators $(OPERATORS) passes/substitution/rules.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Its one other dependency is telemetry.
$(VENV)/openvino: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps openvino
	touch $@

$(VENV)/installed-mlcc: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# One extra of pyproject.toml, on top of mlcc itself.
$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@ $(VENV)/installed-mlcc

clean:
	rm -rf build dist
