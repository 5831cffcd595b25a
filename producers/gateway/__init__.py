"""The gateway: authenticates agents and appends their reports."""
