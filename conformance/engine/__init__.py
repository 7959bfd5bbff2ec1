"""The one runner and the one scheduler behind pytest and every command."""
