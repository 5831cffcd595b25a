"""Kills and pauses brokers and roles under load, then audits what happened."""
