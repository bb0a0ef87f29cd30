PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Libraries for GPUs stay out of the environment, where others would import them at every start.
GPU_LIBRARIES := .venv/emulated
EMULATED := PYTHONPATH=$(GPU_LIBRARIES) TRITON_INTERPRET=1 $(BIN)/pytest -n 2 tests/emulated
NULL_CUDA := .venv/null-cuda
NULL_DEVICE := $(NULL_CUDA)/lib/libcuda.so.1

.PHONY: demo test test-promises test-all test-emulated test-null test-gpu null-cuda null-cuda-setup lint bench bench-gpu gpu-kit

$(READY): setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/trainloop finetune --config examples/demo.yaml --overwrite
	$(BIN)/trainloop compare runs/orders --output runs/compare.html
	$(BIN)/trainloop generate runs/orders --prompt "Could I have two large mochas to go."
	$(BIN)/trainloop export runs/orders --to ollama --output-dir runs/orders-ollama --overwrite

$(GPU_LIBRARIES): $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps -c constraints.txt --target $@ torchao fla-core 'triton==3.7.1; sys_platform == "linux"'

test: $(GPU_LIBRARIES)
	$(EMULATED) -m "not slow"
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow and not cuda"

# The slow tests that stand behind the README: real launchers, kills, runtimes and its own commands.
test-promises: $(READY)
	command -v llama-server && command -v ollama  # or their tests would be skipped; see docs/architecture.md
	$(BIN)/pytest -n 2 --dist loadgroup @tests/promises.txt

test-all: null-cuda-setup test-emulated
	$(BIN)/pytest -n 2 tests/null_cuda
	$(BIN)/pytest -n 2 --dist loadgroup -m "not cuda"

test-emulated: $(GPU_LIBRARIES)
	$(EMULATED)

# torch's CUDA build, about 5 GB. With `==`, pip could choose 2.13.0+cpu.
$(NULL_CUDA)/site/.ready: | $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade -c constraints.txt --target $(@D) 'torch===2.13.0' >&2
	touch $@

$(NULL_DEVICE): $(NULL_CUDA)/site/.ready null_cuda/device.cpp null_cuda/build.sh
	null_cuda/build.sh $(NULL_CUDA) $(BIN)/python

null-cuda-setup: $(READY) $(NULL_DEVICE)

# NULL_GB=24 NULL_SM=89 make null-cuda ARGS="--model-name ... --lora". Only the JSON lines go to standard output.
null-cuda:
	@$(MAKE) --silent --no-print-directory null-cuda-setup >&2
	@null_cuda/run python -m null_cuda.finetune $(ARGS)

test-null: null-cuda-setup
	$(BIN)/pytest -n 2 tests/null_cuda -m "not slow"

test-gpu: $(READY)
	TRAINLOOP_TEST_CUDA=1 $(BIN)/pytest tests/test_cuda.py tests/emulated/test_softmax_kernel.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="--data rows.jsonl --chats chats.jsonl --workloads lora prefix"
bench: $(READY)
	$(BIN)/python -m benchmarks.against_trl $(ARGS)

# The CUDA tests, then the benchmarks on random models. Needs no network.
bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu_kit run

# The wheels that a GPU node without a network lacks. There: python3 -m benchmarks.gpu_kit run --wheels wheels
gpu-kit: $(READY)
	$(BIN)/python -m benchmarks.gpu_kit gather --wheels wheels
