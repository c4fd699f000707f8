AMQP_BENCH_PROGRAMS := $(BUILD)/bench/amqp_publisher $(BUILD)/bench/amqp_workers

$(AMQP_BENCH_PROGRAMS): $(BUILD)/bench/%: $(call objects,tests/bench/%.c tests/bench/amqp_peer.c) \
		$(call objects,tests/bench/standin.c) $(BUILD)/lib.a
	@mkdir -p $(@D) && $(LINK) -o $@ $^ $(LIBS)

bench-programs: $(AMQP_BENCH_PROGRAMS)
