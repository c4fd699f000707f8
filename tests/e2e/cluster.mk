.PHONY: test-cluster
test-cluster: all ## lose nodes of a real three-node RabbitMQ cluster under load
	@$(RIG) -m pytest -q -c tests/e2e/pytest.ini tests/e2e/cluster_rabbitmq.py
