.PHONY: demo-autoscale
demo-autoscale: ## watch the autoscaler start and remove real workers
	@scripts/setup demo
	@$(SUBMAKE) -s all
	@$(RIG) scripts/demo_autoscale.py
