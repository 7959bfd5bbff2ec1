"""Why a verdict is a failure: the cause, the place, or a declaration that fits."""
