"""Running cases on backends, with or without pytest."""
