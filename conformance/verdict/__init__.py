"""From a problem and a way to call a backend, to a verdict and its diagnosis."""
