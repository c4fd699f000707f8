# What the demo, the tests and the benchmarks share.

# Debian's Celery is installed for this Python, which need not be the first on PATH.
PYTHON ?= /usr/bin/python3
RIG = HEADROOM=$(abspath $(BUILD))/headroom PYTHONPATH=$(CURDIR)/scripts $(PYTHON)

# For building after scripts/setup has run, on every core unless -j says otherwise.
JOBS ?= $(shell nproc)
SUBMAKE = $(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

.PHONY: libraries
$(call objects,$(LIB_SOURCES) $(PROXY_SOURCES) $(wildcard proxy/cli/*.c)): | libraries
libraries:
	@$(PKG_CONFIG) --exists $(PACKAGES) 2>/dev/null || { \
		echo "Building needs pkg-config and the development files of: $(PACKAGES)"; \
		echo "On Debian or Ubuntu, run: scripts/setup build"; exit 1; } >&2

BROKER ?= redis

.PHONY: demo
demo: ## run one workload without headroom and through it; BROKER=rabbitmq for RabbitMQ
	@scripts/setup demo $(filter rabbitmq,$(BROKER))
	@$(SUBMAKE) -s all
	@$(RIG) scripts/demo.py $(BROKER)
