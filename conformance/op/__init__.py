"""What an op is: its signature, its problems, and the calls through which it reaches a backend."""
