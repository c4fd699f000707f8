SUITES := unit sim e2e chaos

.PHONY: test
test: ## install what is missing, and run every test under ASan and UBSan
	@scripts/setup test
	@$(SUBMAKE) SANITIZE=1 BUILD=$(BUILD)/asan all
	@tests/run-suites $(BUILD)/asan "$(SUBMAKE) SANITIZE=1 BUILD=$(BUILD)/asan" $(SUITES)
