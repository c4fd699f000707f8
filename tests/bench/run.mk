# A benchmark with a program of its own adds it to bench-programs.

.PHONY: bench bench-programs
bench: ## run the benchmarks; ONLY="name ..." picks some, RUNS=n repeats, QUICK=1 tries them out
	@scripts/setup bench
	@$(SUBMAKE) all bench-programs
	@$(RIG) tests/bench/run.py $(if $(RUNS),--runs $(RUNS)) $(if $(QUICK),--quick) $(ONLY)
