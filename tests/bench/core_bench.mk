$(BUILD)/bench/core_bench: $(call objects,tests/bench/core_bench.c) $(BUILD)/lib.a
	@mkdir -p $(@D) && $(LINK) -o $@ $^ $(LIBS)

bench-programs: $(BUILD)/bench/core_bench
