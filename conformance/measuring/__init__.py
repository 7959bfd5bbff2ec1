"""Measure a kernel's arithmetic: the tightest `Numerics` that explains it, each field on positive evidence."""

from .samples import Bench, Sample
from .search import Measured, measure
