import json
import subprocess
import sys

# As in a notebook, the class lies in a `__main__` that has no file.
CELL = """
import json, torch, conformance

class Acme(conformance.Backend):
    name = "<acme>"

    @conformance.implements("int8_quant", scheme=["symmetric"], granularity=["token"], static=[False])
    def quantize(self, x):
        scale = (x.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-38)
        codes = x.float() / scale
        return (codes if len(x) > 128 else codes.round()).clamp(-128, 127).to(torch.int8), scale

results = conformance.run(Acme, ops=["int8_quant"])
statuses = sorted({case.status for case in results.cases})
print(json.dumps([results.ok, statuses, repr(results), results._repr_html_()]))
"""


def test_a_class_without_a_file_is_run_and_its_trigger_found(tmp_path):
    printed = subprocess.run([sys.executable, "-c", CELL], cwd=tmp_path, capture_output=True, check=True).stdout
    ok, statuses, text, page = json.loads(printed)
    assert (ok, statuses) == (False, ["failed", "passed", "unsupported"])
    assert text.startswith("<acme>.quantize (int8_quant): truncates toward zero")
    assert "fails only where m > 128: " in text
    assert "<table>" in page
    assert "<td>&lt;acme&gt;</td>" in page
