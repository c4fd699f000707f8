SIM_RUNS ?= 100

$(BUILD)/sim: $(call objects,$(wildcard tests/sim/*.c)) $(BUILD)/lib.a
	@$(LINK) -o $@ $^ $(LIBS)

.PHONY: test-sim test-sim-long test-sim-faults
test-sim: $(BUILD)/sim ## run the seeded simulations of the core; SEED=n repeats them
	@$< $(SIM_RUNS)

test-sim-long: $(BUILD)/sim ## run the simulations 20,000 times
	@$< 20000

test-sim-faults: $(BUILD)/sim ## plant faults in a copy of the core, and see each one caught
	@COMPILE="$(subst ",\",$(COMPILE))" LINK="$(LINK)" LIBS="$(LIBS)" \
		/usr/bin/python3 tests/sim/plant_faults.py $(BUILD)
