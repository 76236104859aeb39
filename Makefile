PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install test test-notebooks test-code slow-test reproduce lab docs export wheel-test gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# nnU-Net brings torchvision, which we do not use. Beside the CPU build of PyTorch it breaks the import of diffusers.
	$(BIN)/pip uninstall --quiet --yes torchvision
	touch $@

# The notebooks take one core, and the other checks the second.
test: install
	$(MAKE) --jobs 2 test-notebooks test-code

test-notebooks: install
	OMP_NUM_THREADS=1 RSA_LESSON_PROFILE=smoke MPLBACKEND=agg TQDM_DISABLE=1 $(BIN)/nbdev-test --n-workers 0

test-code: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow"

slow-test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadfile --no-loadscope-reorder

reproduce: install
	$(BIN)/rsa reproduce --out data/results --overwrite

lab: install
	$(BIN)/jupyter lab nbs

# The notebooks as a site, in _docs. Without this guard nbdev would try to install Quarto with sudo.
docs: install
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on the PATH: see https://quarto.org" >&2; exit 1; }
	$(BIN)/jupyter execute --inplace nbs/api.ipynb
	$(BIN)/nbdev-clean --fname nbs/api.ipynb
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs

# The tests that need a CUDA card, and the figures for the GPU table in docs/speed.md.
gpu-check: install
	RSA_DEVICE=cuda $(BIN)/python -c "from rsa.core.device import device; device()"
	$(BIN)/pytest -m cuda
	for stage in "train segmenter" ddpm controlnet "(RSA)"; do $(BIN)/rsa benchmark --profile paper --only "$$stage" || exit; done
	$(BIN)/rsa benchmark --profile gpu
	$(BIN)/python tests/large_study.py data/large
	rm -rf data/large/run
	bash -c "time $(BIN)/rsa train data/large/source --out data/large/run/source --profile gpu"
	bash -c "time $(BIN)/rsa adapt data/large/run/source data/large/target --out data/large/run/adapted"

wheel-test:
	PYTHON=$(PYTHON) .ci/wheel

# After editing a notebook: tidy it and regenerate its module.
export: install
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
