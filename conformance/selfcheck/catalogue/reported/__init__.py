"""Models of publicly reported kernel bugs, each under its reported trigger and right everywhere else.

The comment on each kernel gives the report and the trigger. Claims and `Numerics` are those of the reported kernel,
whose arithmetic may be coarser than its model's. A crash is modelled by raising, a stray read by wrong values.
"""
