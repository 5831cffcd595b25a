"""Whatever produces host reports."""
