"""The decisions of the scanner. No I/O and no clock: time comes with the records."""
