# Each tests/unit/*_test.c is a Check program of its own.

UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/unit/%,$(wildcard tests/unit/*_test.c))
UNIT_SUPPORT := $(call objects,$(filter-out %_test.c,$(wildcard tests/unit/*.c)))

$(BUILD)/unit/%: $(BUILD)/obj/tests/unit/%.o $(UNIT_SUPPORT) $(ARCHIVES)
	@mkdir -p $(@D) && $(LINK) -o $@ $^ $(LIBS) $(shell $(PKG_CONFIG) --libs check)

.PHONY: test-unit
test-unit: $(UNIT_TESTS) ## run the unit tests
	@status=0; for test in $^; do $$test || status=1; done; exit $$status
