"""Suite files, and the cases that they declare."""
