PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without --no-compile, pip spends a minute on byte code for modules that are never imported.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.asc')
ASCEND_VENV ?= .venv-ascend
WORKERS ?= 2
OLDER ?= 4.57.0 5.6.0
STACKS ?= $(patsubst tests/stacks/%.txt,%,$(wildcard tests/stacks/*.txt))
# Otherwise every process that a test starts would compile torch's Python sources anew.
unexport PYTHONDONTWRITEBYTECODE

# Every layer, in one process and on ranks, without the tests that compile or build.
QUICK_TESTS = $(addprefix tests/, ops/test_segments.py ops/test_zigzag.py ops/test_rank_table.py ops/test_cross_entropy.py \
	distributed/test_ragged.py context_parallel/test_sharding.py loss/test_causal_loss.py loss/test_training.py \
	balance/test_balance_samples.py layouts/test_layout_config.py compat/test_utils.py \
	integrations/transformers/test_patch_model.py integrations/transformers/test_trainer.py \
	test_training_step.py test_docs.py test_docstrings.py test_package.py)

.PHONY: demo docs test test-quick test-ascend test-cuda test-older test-megatron test-stacks test-pretrained test-sanitized test-installs test-aarch64 soak bench bench-trl lint format native

demo: native
	$(BIN)/python examples/train_vlm.py $(ARGS)

# Idle OpenMP threads would otherwise spin on the other worker's core.
test: $(VENV)/dev-installed native
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile $(ARGS)

test-quick: $(VENV)/dev-installed native
	$(BIN)/python -m pytest $(QUICK_TESTS) -k 'not compil' $(ARGS)

test-ascend: $(ASCEND_VENV)/installed
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(ASCEND_VENV)/bin/python -m tests.ascend.stand_in build/cann
	. build/cann/set_env.sh && $(ASCEND_VENV)/bin/python -m pytest tests/ascend $(ARGS)

test-cuda: $(VENV)/triton-installed native
	PYTHONPATH=$(abspath $(VENV))/triton-site $(BIN)/python -m pytest tests/cuda $(ARGS)

# The pytest plugin of the pinned huggingface_hub is missing from the older ones that hide it.
test-older: $(OLDER:%=$(VENV)/transformers-%-installed) native
	for release in $(OLDER); do PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/transformers-$$release-site \
		$(BIN)/python -m pytest tests/older $(ARGS) || exit; done

# `make test` runs these on the newer megatron-core.
test-megatron: $(VENV)/megatron-installed native
	PYTHONPATH=$(abspath $(VENV))/megatron-site $(BIN)/python -m pytest tests/integrations/test_megatron.py \
		tests/compat/test_hetero_parallel.py tests/compat/test_switched_models.py -k 'megatron or example or vlm_losses' $(ARGS)

# The stack trl-0.29 has its pins in tests/stacks/trl-0.29.txt, and its tests in test_trl.py beside them.
test-stacks: $(STACKS:%=$(VENV)/stack-%-installed) native
	for stack in $(STACKS); do PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/stack-$$stack-site \
		$(BIN)/python -m pytest tests/stacks/test_$${stack%-*}.py $(ARGS) || exit; done

test-pretrained: $(VENV)/dev-installed native
	$(BIN)/python -m pytest -m pretrained tests/integrations/transformers/test_pretrained.py $(ARGS)

test-sanitized: $(VENV)/dev-installed
	tests/scripts/sanitized.sh $(BIN)/python $(ARGS)

test-installs:
	tests/scripts/installs.sh $(PYTHON)

test-aarch64:
	tests/scripts/aarch64.sh $(PYTHON) $(ARGS)

soak: $(VENV)/dev-installed native
	$(BIN)/python -m tests.soak $(ARGS)

bench: native
	$(BIN)/python -m bench $(ARGS)

bench-trl: $(VENV)/stack-trl-1.20-installed native
	PYTHONPATH=$(abspath $(VENV))/stack-trl-1.20-site $(BIN)/python -m bench.trl_step $(or $(ARGS),sft)

docs: $(VENV)/docs-installed
	$(BIN)/mkdocs build --strict $(ARGS)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

native: $(VENV)/demo-installed
	$(BIN)/pymmperf build

$(VENV)/demo-installed: requirements-demo.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements-demo.txt
	$(INSTALL) --no-deps --editable .
	touch $@

$(VENV)/dev-installed: requirements-dev.txt $(VENV)/demo-installed
	$(INSTALL) -r requirements-dev.txt
	touch $@

$(VENV)/docs-installed: requirements-docs.txt $(VENV)/dev-installed
	$(INSTALL) -r requirements-docs.txt
	touch $@

$(ASCEND_VENV)/installed: BIN := $(ASCEND_VENV)/bin
$(ASCEND_VENV)/installed: requirements-ascend.txt pyproject.toml
	$(PYTHON) -m venv $(ASCEND_VENV)
	$(INSTALL) -r requirements-ascend.txt
	$(INSTALL) --no-deps --editable .
	touch $@

# In a folder of its own, because torch and transformers behave differently once they can import Triton.
$(VENV)/triton-installed: requirements-cuda.txt $(VENV)/dev-installed
	rm -rf $(VENV)/triton-site
	$(INSTALL) --no-deps --target $(VENV)/triton-site -r requirements-cuda.txt
	touch $@

$(VENV)/megatron-installed: tests/integrations/megatron-core-0.12.1.txt $(VENV)/dev-installed
	rm -rf $(VENV)/megatron-site
	$(INSTALL) --no-deps --target $(VENV)/megatron-site -r $<
	touch $@

$(VENV)/transformers-%-installed: tests/older/transformers-%.txt $(VENV)/dev-installed
	rm -rf $(VENV)/transformers-$*-site
	$(INSTALL) --no-deps --target $(VENV)/transformers-$*-site -r $<
	touch $@

# The published torchvision and torchaudio are built for a CUDA torch. The stacks need only their Python parts.
$(VENV)/stack-%-installed: SITE = $(VENV)/stack-$*-site
$(VENV)/stack-%-installed: tests/stacks/%.txt $(VENV)/dev-installed
	rm -rf $(SITE)
	$(INSTALL) --no-deps --target $(SITE) -r $<
	rm -f $(SITE)/torchvision/*.so $(SITE)/torchaudio/lib/*.so
	if [ -d $(SITE)/torchvision ]; then : > $(SITE)/torchvision/_meta_registrations.py; fi
	touch $@
