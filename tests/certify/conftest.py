"""A small edition with rules of its own, and a backend to certify on it."""

import pytest
import yaml
from certify.issued import Issuer

from conformance.certify.edition import index_file

SUITE = """\
suite: small
cases:
  - op: fp8_quant
    grid: {format: [e4m3fn, e5m2], granularity: [tensor, token], m: 3, k: 32}
  - op: fp8_quant
    profile: standard
    grid: {format: [e4m3fn, e5m2], m: 5, k: 64}
  - op: fp8_quant
    grid: {granularity: group, group_size: 32, m: 3, k: 32}
  - {op: fp8_quant, grid: {m: 6, k: 32}, requires: no-such-package>=1.0}
  - {op: fp8_quant, grid: {m: 7, k: 32}, requires: 'hub("no/such")'}
  - {op: fp8_quant, source: {hub: no/such, file: model.safetensors}}
  - {op: fp8_quant, profile: full, grid: {m: 9, k: 32}}
"""
BACKENDS = """
class Vendor(Good):
    name = "vendor"

    def facts(self):
        return {"vendor.gen": 2}

    @implements("fp8_quant", format=["e5m2"], granularity=["token"], requires="vendor.gen>=3")
    def future(self, x):
        raise NotImplementedError


class Impostor(Vendor, Doubled):
    name = "vendor"


class Missing(Good):
    def setup(self):
        raise Unavailable("no driver")


class Elusive(Good):
    @implements("fp8_quant", where="k == 12345")
    def quantize(self, x):
        raise NotImplementedError


class Unclassed(Good):
    @implements("fp8_quant", granularity=["tensor", "token"], numerics=Numerics(accumulator_bits=13))
    def quantize(self, x, format, granularity):
        return quantize(x, format, granularity)


class Untidy(Good):
    def teardown(self):
        import os
        os.abort()


class Memorizing(Good):
    answers = {}

    def quantize(self, x, format, granularity):
        return self.answers.setdefault((x.shape, format, granularity), quantize(x, format, granularity))
"""


@pytest.fixture(scope="module")
def issuer(module_project, pool):
    shipped = yaml.safe_load(index_file().read_text(encoding="utf-8"))["certification"]
    selector = {"op": "fp8_quant", "having": {"granularity": ["tensor", "token"]}, "where": "k % 32 == 0"}
    tiers = {"small": {"title": "Small FP8", "precision": "B", "cases": [selector]}}
    rules = yaml.safe_dump({"certification": shipped | {"tiers": tiers, "fresh_cases": 2}})
    module_project.write("suites.yaml", f"edition: 1\n{rules}")
    module_project.write("small.yaml", SUITE)
    module_project.add_backends(BACKENDS)
    return Issuer(module_project.path, pool)


@pytest.fixture(scope="module")
def vendor_files(issuer):
    return issuer.issue("Vendor")


@pytest.fixture
def files(vendor_files):
    """Those of a bundle that verifies, to be changed."""
    return dict(vendor_files)
