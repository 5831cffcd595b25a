"""What scanning a backlog costs: against three stream processors, at a million hosts, and with two scanners."""
