PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PHOTOS ?= demo/photos
SUITES ?= foolbox refine
# OpenMP would otherwise spin on the cores that the other worker needs.
PARALLEL_TESTS := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo quick test test-long lint models bench gpu figures

demo: demo/photos
	$(BIN)/deepfool attack demo/photos -o demo/out --overwrite -v
	$(BIN)/deepfool verify demo/out
	$(BIN)/deepfool report demo/out --html demo/report.html

quick: .venv/dev.installed
	$(PARALLEL_TESTS) -q -m "quick and not slow and not long" $(ARGS)

test: .venv/dev.installed
	$(PARALLEL_TESTS) -m "not long" $(ARGS)

# The manual's examples, a model of each family, and the tests on outside data.
test-long: .venv/dev.installed
	$(PARALLEL_TESTS) -m long $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

models: .venv/demo.installed
	$(BIN)/deepfool models fetch resnet18 --to models
	$(BIN)/deepfool models fetch resnet50:IMAGENET1K_V1 --to models

# adv-lib goes in without its dependencies: the only one missing is visdom, for plots that we never draw.
bench: .venv/dev.installed demo/photos
	$(BIN)/pip install --quiet --no-deps adv-lib==0.2.8 pyautoattack==0.2.0
	$(BIN)/python -m benchmarks $(SUITES) --photos "$(PHOTOS)" $(ARGS)

# On a machine with a GPU: checks the promise there, then prints the speed beside Foolbox.
gpu: .venv/dev.installed demo/photos
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA GPU')"
	$(BIN)/pytest tests/engine/test_devices.py tests/test_promise.py
	$(MAKE) bench SUITES=foolbox ARGS="--model resnet50:IMAGENET1K_V1 $(ARGS)"

figures: demo/photos
	$(BIN)/python docs/figures.py demo/photos/chelsea.png

# Public-domain and CC0 photos that ship inside scikit-image.
demo/photos: | .venv/demo.installed
	mkdir -p $@
	data=$$($(BIN)/python -c "import skimage.data; print(skimage.data.data_dir)") && \
	cp "$$data/chelsea.png" "$$data/coffee.png" "$$data/rocket.jpg" "$$data/astronaut.png" $@

.PRECIOUS: .venv/%.installed
.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
