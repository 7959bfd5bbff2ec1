"""Input patterns and error models that several op families use."""
