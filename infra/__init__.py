"""Kafka clients, topic administration, the local broker and process plumbing."""
