# The other compiler and the other hiredis that headroom must build with.

# It may name any prefix that holds hiredis 1.x.
HIREDIS_ENV ?= build/env/hiredis
HIREDIS_BUILD := $(BUILD)/hiredis-new
build/env/hiredis: CONDA_PACKAGES = 'libhiredis>=1'

.PHONY: build-clang build-hiredis-new test-hiredis-new
build-clang: ## build with clang, with warnings as errors
	@$(SUBMAKE) CC=clang CI=1 BUILD=$(BUILD)/clang all

# Only hiredis is taken from that prefix, whatever else is in it.
$(HIREDIS_BUILD)/prefix/hiredis.pc: | $(HIREDIS_ENV)
	@mkdir -p $(@D) && cp -RL $(HIREDIS_ENV)/include/hiredis $(HIREDIS_ENV)/lib/libhiredis.so* $(@D)
	@printf '%s\n' 'Name: hiredis' 'Description: hiredis' 'Version: 1' \
		'Cflags: -I$${pcfiledir} -I$${pcfiledir}/hiredis' \
		'Libs: -L$${pcfiledir} -Wl,-rpath,$${pcfiledir} -lhiredis' >$@

WITH_NEW_HIREDIS = PKG_CONFIG_PATH=$(abspath $(HIREDIS_BUILD))/prefix $(SUBMAKE) CI=1 BUILD=$(HIREDIS_BUILD)

build-hiredis-new: $(HIREDIS_BUILD)/prefix/hiredis.pc ## build against hiredis 1.x
	@$(WITH_NEW_HIREDIS) all
	@readelf -d $(HIREDIS_BUILD)/headroom | grep -o 'libhiredis\.so\.1[.0-9]*'

test-hiredis-new: build-hiredis-new ## run the end-to-end tests against hiredis 1.x
	@$(WITH_NEW_HIREDIS) test-e2e
