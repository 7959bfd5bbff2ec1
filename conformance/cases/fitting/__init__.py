"""Cases that are fitted to a method's claims.

`space` has the values that it claims, `goals` the shapes worth trying, `shapes` the nearest ones that it claims, and
`cover` chooses the values for each goal by the pairs that they add.
"""

from .cover import Fit, Fitted, fitted
from .goals import KINDS
from .shapes import Aim, axes_of, nearest_case
from .space import Space, can_fit
