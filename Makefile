PYTHON ?= python3
BIN := .venv/bin
# In the order of their names, the slow files come early, and neither process is left to finish alone.
PYTEST := $(BIN)/pytest --quiet -n 2 --dist loadfile --no-loadscope-reorder
SELDOM_IMPORTED := /(tests|testing|pip|databricks|transformers/models|litellm/proxy|torch/_inductor|ray/(data|rllib|serve))/
# Many tests start a process, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install lint check test pytest check-install docs demo

install: .venv/installed

# pip would spend minutes compiling bytecode on one core. A few files are for other Pythons, and fail harmlessly.
# Python compiles the rest when it needs them.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib || true
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The fast tier: no download, no language model, and nothing that is marked as slow.
check: install
	$(MAKE) --no-print-directory -j 2 lint pytest SELECTED='-m "not model and not slow"'

# Many tests wait for a server, so the linters run beside them.
test: install
	$(MAKE) --no-print-directory -j 2 lint pytest

pytest: install
	$(PYTEST) $(SELECTED)

check-install:
	PYTHON="$(PYTHON)" .ci/check-install

# The pages show timings, so run this on an idle machine. Read its diff: prose is not rewritten.
docs: install
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.examples
	$(BIN)/python -m scripts.pictures

demo: install
	$(BIN)/nlt compile datasets/shop --out shop.json
	@for message in \
		"My kettle came with a cracked lid, can I swap it?" \
		"Has order 5521 shipped yet? And is there a student deal?" \
		"Don't cancel anything, I just want to talk to someone." \
		"Thanks, that's everything."; \
	do echo; echo "> $$message"; $(BIN)/nlt select shop.json "$$message" || exit 1; done
