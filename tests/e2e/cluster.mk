.PHONY: test-cluster
test-cluster: all ## kill each node of a real three-node RabbitMQ cluster in turn
	@$(SUBMAKE) -s $(CELERY_ENV)
	@HEADROOM=$(abspath $(BUILD))/headroom $(CELERY_ENV)/bin/python -m pytest \
		-q -c tests/e2e/pytest.ini tests/e2e/cluster_rabbitmq.py
