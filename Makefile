# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
VERSIONS ?= .venv-versions
EMULATED ?= .venv-emulated
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(SCRIPTS)
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: test test-versions test-oldest test-newest test-arm test-windows lint generate stress demo bench bench-gpu

test: lint
	$(BIN)/python -m pytest --numprocesses auto
	$(BIN)/python -m pytest --numprocesses auto tests_cuda

# The bindings, and every kind of kernel, on the floors in pyproject.toml and on the latest releases.
# The floors have wheels up to Python 3.12. VERSIONS is the folder for the two environments.
test-versions: test-oldest test-newest

newest := numpy llvmlite torch jax
oldest = $(subst >=,==,$(foreach name,$(newest),$(shell grep -Eom1 '$(name)>=[0-9.]+' pyproject.toml)))
VERSION_TESTS ?= tests/bindings tests/jit/test_jit.py tests/jit/test_targets.py \
	tests/ops/test_operators.py -k "not test_operators or (test_gradients and -0])"

test-oldest test-newest: test-%:
	test -d $(VERSIONS)/$* || $(PYTHON) -m venv $(VERSIONS)/$*
	$(VERSIONS)/$*/$(SCRIPTS)/python -m pip install --quiet "pip>=25.1"
	$(VERSIONS)/$*/$(SCRIPTS)/python -m pip install --quiet --upgrade --group versions --editable . $($*)
	$(VERSIONS)/$*/$(SCRIPTS)/python -m pytest --numprocesses auto $(VERSION_TESTS)

# Under QEMU and Wine, whose Pythons are kept in the folder EMULATED. EMULATED_TESTS passes other
# arguments to pytest, such as EMULATED_TESTS="tests/ops/test_dense.py -k top_k".
emulated = $(BIN)/python -m tools.emulate $(EMULATED) $(1) -m pytest \
	$(or $(EMULATED_TESTS),@tests/emulated/$(2).txt)

test-arm: $(VENV)/has-uv
	QEMU_CPU=neoverse-n1 $(call emulated,arm,arm)
	QEMU_CPU=cortex-a72 $(call emulated,arm,arm_without_dots)

test-windows: $(VENV)/has-uv
	$(call emulated,windows,windows)

lint: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Exports, stubs and reference pages, from the operators' definitions.
generate: $(VENV)/has-test
	$(BIN)/python -m tools.generate
	$(BIN)/python -m docs.list_operators

# STRESS passes options, such as STRESS="--only files --seconds 60".
stress: $(VENV)/has-test
	$(BIN)/python -m stress $(STRESS)

demo: $(VENV)/has-demitasse
	$(BIN)/python examples/classify_docstrings.py

# These two variables slow NumPy down. BENCH passes options, such as BENCH="all --only softmax".
bench: $(VENV)/has-bench $(VENV)/has-fbgemm
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(BENCH)

bench-gpu: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.gpu $(BENCH)

$(VENV)/has-demitasse: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-test $(VENV)/has-bench: $(VENV)/has-%: $(VENV)/has-demitasse
	$(INSTALL) --group $*
	touch $@

$(VENV)/has-uv: $(VENV)/has-demitasse
	$(INSTALL) uv
	touch $@

# The peer of the tables suite. Where it has no wheel, the other suites still run.
$(VENV)/has-fbgemm: $(VENV)/has-bench
	-$(INSTALL) --no-deps fbgemm-gpu-cpu==1.8
	touch $@
