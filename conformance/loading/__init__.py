"""Finding a backend, and reading what it claims."""
