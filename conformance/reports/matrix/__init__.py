"""The capability matrix: op × format against backend × hardware, from measured results."""
