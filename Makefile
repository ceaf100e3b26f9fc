PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(if $(shell python$(PYTHON_VERSION) --version 2>/dev/null),python$(PYTHON_VERSION),python3)
PROFILE ?= $(or $(HALLUCINATION_LENS_PROFILE),book)
WIDTH ?= 5.5
UPGRADE ?= --upgrade
BIN := .venv/bin
COMMA := ,
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
INSTALL_PINNED := $(INSTALL) --python .venv --constraint constraints.txt
TORCH := torch $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
BUILD := $(BIN)/jupyter-book build . --config book/_config.yml --toc book/_toc.yml --path-output book \
	-W --keep-going -n --all

.PHONY: book html lab test test-fast test-site test-install figures bench results ship verify reproduce constraints

book: .venv/everything  ## Execute every notebook, then build the HTML.
	$(BIN)/python book/execute.py --profile "$(PROFILE)" --save --parallel
	$(BUILD)

html: .venv/builder  ## Build the HTML from the committed outputs, with no torch and no model.
	$(BUILD)

lab: .venv/lab  ## Open the notebooks in JupyterLab. LAB_OPTIONS are passed to it.
	HALLUCINATION_LENS_PROFILE="$(or $(realpath $(filter %.toml,$(PROFILE))),$(PROFILE))" \
		PATH="$(CURDIR)/$(BIN):$$PATH" jupyter-lab $(LAB_OPTIONS)

test: .venv/everything  ## Lint, type-check, test, and run every notebook from an empty cache.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --numprocesses 2
	$(BIN)/python book/execute.py --profile starter --empty-cache --parallel

test-fast: .venv/everything  ## Lint, and run the tests that are not marked slow.
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 -m "not slow and not site and not install"

test-site: .venv/lab .venv/node_modules/mathjax html  ## Browse the built book and JupyterLab in Chromium.
	$(BIN)/pytest -m site

test-install: .venv/everything  ## Install the package outside the checkout, with no pins, and use it.
	$(BIN)/pytest -m install

figures: results  ## Write a profile's figures and tables for a paper.
	$(BIN)/python book/execute.py --profile "$(PROFILE)" --width $(WIDTH) \
		--figures "figures/$(basename $(notdir $(PROFILE)))"

bench: .venv/everything .venv-peers/installed  ## Time us beside the peers, and rewrite benchmarks/results.
	$(BIN)/python benchmarks $(ONLY)

results: .venv/everything  ## Compute the tables that a profile is missing.
	$(BIN)/hallucination-lens run --profile "$(PROFILE)"

ship: .venv/everything  ## Copy finished chunks and saved claims to data/results. PRUNE=1 deletes superseded ones.
	$(BIN)/hallucination-lens ship $(if $(PRUNE),--prune)

verify: .venv/everything  ## Check the shipped results, at all three levels or at LEVELS.
	$(BIN)/hallucination-lens verify $(addprefix --level ,$(LEVELS))

reproduce: export HALLUCINATION_LENS_CACHE = $(CURDIR)/.reproduced
reproduce: export HALLUCINATION_LENS_RESULTS = $(CURDIR)/.reproduced/results
reproduce: .venv/everything  ## Compute every table afresh in .reproduced, and build the book from those.
	$(MAKE) results
	$(MAKE) bench
	$(MAKE) book

constraints: | .venv/uv  ## Pin the latest release of every dependency, for Linux, macOS and Windows.
	$(UV) pip compile pyproject.toml --quiet --all-extras --universal --python-version $(PYTHON_VERSION) \
		$(UPGRADE) --no-annotate --custom-compile-command "make constraints" \
		--output-file constraints.txt

# An environment of another Python version is replaced.
.venv/uv: .python-version
	$(if $(shell $(PYTHON) -c 'import sys; print("ok" * (sys.version_info >= ($(subst .,$(COMMA),$(PYTHON_VERSION)))))' 2>/dev/null),,\
		$(error Python $(PYTHON_VERSION) or later is required. Install it, or pass PYTHON=/path/to/python$(PYTHON_VERSION)))
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	touch $@

.venv/builder: constraints.txt .venv/uv
	$(INSTALL_PINNED) jupyter-book sphinx-autoapi
	touch $@

.venv/everything: pyproject.toml constraints.txt .venv/uv
	$(INSTALL_PINNED) $(TORCH)
	$(INSTALL_PINNED) --editable ".[book,test]"
	touch $@

.venv/lab: .venv/everything
	$(INSTALL_PINNED) --editable ".[lab]"
	touch $@

# The site loads MathJax from a CDN. The browser test is offline, and is served this copy.
.venv/node_modules/mathjax: | .venv/uv
	npm install --silent --no-save --prefix .venv mathjax@3.2.2

.venv-peers/installed: benchmarks/peers.txt .venv/uv
	$(UV) venv --quiet --clear --python .venv .venv-peers
	$(INSTALL) --python .venv-peers --constraint benchmarks/peers.txt $(TORCH)
	$(INSTALL) --python .venv-peers --requirement benchmarks/peers.txt
	touch $@
