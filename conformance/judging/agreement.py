"""Checks that a case can ask for: agreement with a library, and a tolerance from an existing test."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from conformance.bounds import Estimate, Expected, Measure
from conformance.formats import Array


def centred_on(ours: Expected, theirs: Expected, library: Array) -> Expected:
    """Expect a library's output, give or take the distance between two legal results."""
    widths = [np.nan_to_num(high - low, nan=0.0) for low, high in (ours.interval, theirs.interval)]
    estimate = Estimate(library, np.maximum(*widths))
    return replace(ours, estimate=estimate, free=ours.free | theirs.free, statistical=False)


def check_tolerances(expected: Expected, got: Array, tolerances: Mapping[str, float]) -> list[Measure]:
    """`atol` and `rtol` as in `allclose`, and `nmse`, against the correctly rounded reference."""
    if not tolerances:
        return []
    bound = np.isfinite(expected.ideal) & ~expected.unbound
    reference = expected.ideal[bound]
    error = np.nan_to_num(np.abs(got[bound] - reference), nan=np.inf, posinf=np.inf)
    measures = []
    if error.any() and tolerances.keys() & {"atol", "rtol"}:
        atol, rtol = tolerances.get("atol", 0.0), tolerances.get("rtol", 0.0)
        shares = np.where(error > 0, error / (atol + rtol * np.abs(reference)), 0.0)
        worst = np.argmax(shares)
        seen = f"got {got[bound][worst]:.9g}, expected {reference[worst]:.9g}"
        message = f"{expected.name} is outside the suite's atol={atol:g}, rtol={rtol:g}: {seen}"
        measures.append(Measure("allclose", float(shares[worst]), message))
    if error.any() and "nmse" in tolerances:
        nmse = np.square(error).sum() / np.square(reference).sum()
        message = f"{expected.name} has a normalized mean squared error of {nmse:.3g}, over {tolerances['nmse']:g}"
        measures.append(Measure("nmse", float(nmse / tolerances["nmse"]), message))
    return measures
