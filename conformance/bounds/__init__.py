"""The algebra of rounding errors, and the limits that it gives. It knows no op."""
