"""Issue and verify bundles on the edition in a folder."""

from conformance.cases.suites import load_suite
from conformance.certify.assessment import assess
from conformance.certify.bundle import read_bundle, write_bundle
from conformance.certify.edition import build_edition, seal
from conformance.certify.issuing import bundle_files, run_edition
from conformance.certify.verifying import verify_bundle


class Issuer:
    def __init__(self, folder, pool):
        self.folder, self.pool, self.index = folder, pool, folder / "suites.yaml"
        self.cases = {case.id: case for case in load_suite(folder / "small.yaml")}
        self.edition = seal(build_edition(self.cases.values(), self.index), self.index)

    def spec(self, name):
        return f"{self.folder / 'backends.py'}:{name}"

    def issue(self, name, **options):
        (backend,) = self.pool.inspect([self.spec(name)])
        runs = run_edition(self.edition, self.cases, self.pool, backend, 60.0, **options)
        return bundle_files(assess(self.edition, runs))

    def packed(self, files, key=None):
        """A bundle whose digests fit `files`, whatever was done to them."""
        write_bundle(self.folder / "bundle.zip", files, key)
        return self.folder / "bundle.zip"

    def verify(self, files, index=None):
        return verify_bundle(read_bundle(self.packed(files)), index or self.index)
