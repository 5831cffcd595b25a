"""From reports to verdicts: the scanner and triage."""
