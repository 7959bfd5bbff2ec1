"""The judge: every op in float64, on arrays of exact values. Results are not yet rounded to an output type."""
