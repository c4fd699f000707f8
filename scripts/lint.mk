# lint-tidy remembers, under $(BUILD)/tidy, the files that have passed.

sources = $(sort $(shell find $(wildcard lib proxy tests scripts config .ci) -type f $(1)))
scripts_for = $(shell grep -lE '^\#!.*$(1)' $(call sources,-perm -u+x) /dev/null)
C_FILES = $(call sources,-name '*.[ch]')
PYTHON_FILES = $(sort $(call sources,-name '*.py') $(call scripts_for,python))
LINTERS := lint-format lint-layers lint-python lint-shell lint-tidy

.PHONY: lint format $(LINTERS)
lint: ## check formatting, layering and the linters' findings
	@scripts/setup lint
	@$(SUBMAKE) -k $(LINTERS)

format: ## format the C code
	@clang-format -i $(C_FILES)

lint-format:
	@clang-format --dry-run -Werror $(C_FILES)

lint-layers: $(BUILD)/lib.a
	@scripts/check-layers $<

lint-python:
	@flake8 $(PYTHON_FILES)
	@mypy --no-error-summary --scripts-are-modules $(filter-out tests/%,$(PYTHON_FILES))

lint-shell:
	@shellcheck $(sort $(call scripts_for,sh$$) $(call sources,-name '*.sh' -o -name '*.bash'))

lint-tidy: $(patsubst %,$(BUILD)/tidy/%.ok,$(filter %.c,$(C_FILES)))

$(BUILD)/tidy/%.ok: % .clang-tidy | $(EMBEDDED)
	@echo "TIDY $<"
	@mkdir -p $(@D) && $(CC) $(INCLUDES) -MM -MP -MT $@ -MF $(@:.ok=.d) $<
	@clang-tidy --quiet $< -- $(INCLUDES) >$@ 2>&1 || { cat $@; exit 1; }

-include $(shell find $(BUILD)/tidy -name '*.d' 2>/dev/null)
