"""Real tensors: from a local file, or from a repo on the Hub."""
