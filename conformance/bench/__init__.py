"""`conformance bench`: check backends on a shape, then time those that passed."""
