VERSION := $(shell cat .python-version)
BIN := .venv/bin
ENVIRONMENT := .venv/.python-$(VERSION)
RUNTIME := .venv/.runtime-installed
READY := .venv/.dev-installed
PYTEST = pytest --dist worksteal $(TESTS)

.PHONY: run test test-slow test-models lint install

run: $(RUNTIME)
	$(BIN)/sweep digits --trials 16

test: $(READY)
	$(BIN)/$(PYTEST) -n 3 -m "not slow"

# Clusters, namespaces, bad servers, a browser, and every command in the docs.
# Each starts many processes. With three at once on two cores, those with time limits can fail.
test-slow: $(READY)
	$(BIN)/$(PYTEST) -n 2 -m slow

# Two small pretrained models, without which a few of the slow tests skip.
test-models: $(READY)
	$(BIN)/python -c "from huggingface_hub import snapshot_download as get; \
		[get(name, allow_patterns=['*.json', 'vocab.txt', 'model.safetensors']) for name in \
		('timm/resnet18.a1_in1k', 'sentence-transformers/all-MiniLM-L6-v2')]"

# mypy must see cli.py, models/ and data_modules/ under the name that they install as.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/typing && ln -sfn "$(CURDIR)" .venv/typing/labsweep && ln -sfn "$(CURDIR)/sweeps" .venv/typing/sweeps
	cd .venv/typing && ../bin/mypy --config-file "$(CURDIR)/pyproject.toml" -p sweeps \
		-m labsweep.cli -p labsweep.models -p labsweep.data_modules

install: $(READY)

# Uses $(PYTHON) if given, else the first interpreter of the required version on PATH, else uv, which can fetch one.
$(ENVIRONMENT):
	@is_supported() { "$$1" --version 2>&1 | grep -q '^Python $(VERSION)\.'; }; \
	if [ -e .venv ]; then \
		is_supported $(BIN)/python && [ -x $(BIN)/pip ] && exit; \
		echo ".venv lacks Python $(VERSION) or pip. Delete it, then run make again." >&2; exit 1; \
	fi; \
	for python in $(or $(PYTHON),python$(VERSION) python3 python); do \
		is_supported "$$python" && exec "$$python" -m venv .venv; \
	done; \
	command -v uv >/dev/null && exec uv venv --seed --python $(VERSION) .venv; \
	echo "labsweep needs Python $(VERSION). Install python$(VERSION), or install uv, which fetches it." >&2; \
	echo "For an interpreter that is not on PATH, add PYTHON=/path/to/python$(VERSION)." >&2; exit 1
	@touch $@

$(RUNTIME): $(ENVIRONMENT) pyproject.toml constraints.txt
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

$(READY): $(ENVIRONMENT) pyproject.toml constraints.txt
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	@touch $(RUNTIME) $@
