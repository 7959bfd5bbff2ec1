"""Whether a case may run here: hardware facts, `requires` and `where`."""
