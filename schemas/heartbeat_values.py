"""The values that a heartbeat has for each GPU."""

# Packed GPU by GPU, little-endian. Gauges are float32 with NaN for unobserved; counters are int64 with -1.
GAUGES = (
    "temperature_c", "memory_temperature_c", "power_w", "utilization_pct",
    "memory_used_mib", "sm_clock_mhz", "memory_clock_mhz", "pcie_width",
)  # fmt: skip
COUNTERS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows", "nvlink_errors", "pcie_replays")
