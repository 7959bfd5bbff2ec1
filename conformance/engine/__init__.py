"""The one runner and the one scheduler behind pytest and every command."""

from .aftermath import late_results
from .environment import describe_backend, describe_environment
from .outcome import Outcome
from .processes import spread
from .runner import CASE_TIMEOUT, Runner
from .scheduler import Scheduler, in_batches
