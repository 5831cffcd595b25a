"""The host agent, and `check`. It listens on no port and loads no Kafka client."""
