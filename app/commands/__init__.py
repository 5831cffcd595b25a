"""The subcommands of `fleethealth`. Each imports what it needs only when it runs."""
