REDIS_BENCH_PROGRAMS := $(BUILD)/bench/redis_publisher $(BUILD)/bench/redis_workers

$(REDIS_BENCH_PROGRAMS): $(BUILD)/bench/%: \
		$(call objects,tests/bench/%.c tests/bench/redis_peer.c tests/bench/standin.c) $(BUILD)/lib.a
	@mkdir -p $(@D) && $(LINK) -o $@ $^ $(LIBS)

bench-programs: $(REDIS_BENCH_PROGRAMS)

.PHONY: soak
soak: ## pass a million tasks, and check that the daemon's memory and the ledger stay flat
	@$(SUBMAKE) bench ONLY=soak
