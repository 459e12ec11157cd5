PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

# pip reads the constraints for a build's own environment from one variable or the other, by its version.
PIP = PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(VENV)/bin/python -m pip

.PHONY: serve test lint docs install

serve: install
	$(VENV)/bin/aquaserve serve "$(MODEL)" $(ARGS)

# A file's tests stay in one worker, since they share its servers. ARGS="-n 0" runs without workers.
test: install
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n logical --maxprocesses 2 --dist loadfile $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: install
	$(VENV)/bin/python docs/write_flags.py

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard aquaserve/kernels/cpu/csrc/*)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) install --editable '.[dev]'
	touch $@
