"""Number formats as frozen data, with one round, encode, decode and pack."""

from conformance.formats.numbers import Array, FloatFormat, IntFormat, NumberFormat

__all__ = ["Array", "FloatFormat", "IntFormat", "NumberFormat"]
