"""The generic checks and their diagnosis. They know no op, and reach a backend through a callback."""
