"""An op or a format from outside, through each way of adding it."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_op"
RUN = ("run", "suite.yaml", "--extend", "op.py")


@pytest.fixture
def own(project):
    shutil.copytree(EXAMPLE, project.path, dirs_exist_ok=True)
    return project


def test_the_example_is_short_and_imports_one_module_of_ours():
    lines = (EXAMPLE / "op.py").read_text().splitlines()
    assert len(lines) <= 120
    assert [line for line in lines if line.startswith("from conformance")] == ["from conformance import extend as ext"]


@pytest.mark.parametrize("flags", [(), ("-n", "2")])
def test_the_example_passes(own, flags):
    finished = own.cli(*RUN, "--backend", "backend.py:Example", *flags)
    assert finished.returncode == 0, finished.output
    assert "32 passed" in finished.output


def test_its_twin_fails_with_the_cause_and_the_printed_command_writes_a_script(own, tmp_path_factory):
    finished = own.cli(*RUN, "--backend", "backend.py:Faulty")
    assert finished.returncode == 1
    assert "takes an id of -1 for the last row" in finished.output
    command = shlex.split(finished.output.partition("repeat with: ")[2].splitlines()[0])
    replayed = own.cli(*command[1:], "--shrink", "--script", "bug.py")
    assert replayed.returncode == 1
    assert "smallest case that fails: embedding_bag-to_bfloat16-m1-bag2-rows1-k32-one_row" in replayed.output
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    script = subprocess.run([sys.executable, own.path / "bug.py"], cwd=elsewhere, capture_output=True, text=True)
    assert (script.returncode, script.stderr) == (1, "")
    assert "elements are wrong" in script.stdout


def test_the_other_commands_know_it(own):
    assert "table: uint8[rows,3·k/8]" in own.cli("list", "--extend", "op.py", "--signatures").output
    assert '"embedding_bag"' in own.cli("schema", "suite", "--extend", "op.py").output
    own.write("one.yaml", "suite: one\ncases: [{op: embedding_bag, grid: {m: [4, 8]}}]")
    timed = own.cli("bench", "one.yaml", "--extend", "op.py", "--backend", "backend.py:Example")
    assert timed.returncode == 0, timed.output


def test_an_installed_package_adds_it_through_its_entry_point(own):
    own.write("site/bags-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bags\nVersion: 1\n")
    own.write("site/bags-1.dist-info/entry_points.txt", "[conformance.extensions]\nbags = bags\n")
    (own.path / "op.py").rename(own.path / "site" / "bags.py")
    path = os.pathsep.join(filter(None, [str(own.path / "site"), os.environ.get("PYTHONPATH")]))
    for flags in (("-n", "2"), ("--extend", "bags")):
        finished = own.cli("run", "suite.yaml", "--backend", "backend.py:Example", *flags, env={"PYTHONPATH": path})
        assert "32 passed" in finished.output


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (None, "there is no file"),
        ("", "it adds nothing"),
        ("1 / 0", "cannot be imported: ZeroDivisionError"),
        ("from op import *\nOPS = [EmbeddingBag]", "OPS holds instances of Op"),
        ("from op import *\nOPS[0].name = 'my-op'", "not 'my-op'"),
        ("from op import *\nOPS[0].name = 'fp8_quant'", "there is already an op named fp8_quant"),
        ("from op import *\nOPS[0].laid_out = ('idz',)", "did you mean 'ids'?"),
        ("from op import *\nFORMATS = [ext.BlockFormat('mxfp4', LEVELS)]", "there is already a format named mxfp4"),
        ("from op import *\nclass Odd(ext.Signature):\n  flops = ext.count()", "a parameter cannot be named flops"),
    ],
)
def test_a_bad_extension_is_refused_in_words(own, text, says):
    if text is not None:
        own.write("bad.py", text)
    finished = own.cli("list", "--extend", "bad.py", "--signatures")
    assert finished.returncode == 2
    assert "extension " in finished.output and says in finished.output
    assert "Traceback" not in finished.output


def test_a_format_joins_the_ops_that_take_it_and_is_claimed_only_by_name(project):
    project.write(
        "mxfp5.py",
        """
        from conformance.extend import FloatFormat, microscaling

        FORMATS = [microscaling("mxfp5", FloatFormat("e2m2", 2, 2, 1, "none"))]
        """,
    )
    project.write("mx.yaml", "suite: mx\ncases: [{op: mx_dequant, inputs: every_code, grid: {format: mxfp5}}]")
    project.add_backends(
        """
        class Five(Backend):
            @implements("mx_dequant", format=["mxfp5"])
            def decode(self, packed, scale, out_dtype):
                bits = (packed[..., None] >> torch.arange(8) & 1).reshape(len(packed), -1, 5)
                fraction, exponent = (bits[..., 0] + 2 * bits[..., 1]) / 4, bits[..., 2] + 2 * bits[..., 3]
                values = (1 - 2 * bits[..., 4]) * (fraction + (exponent > 0)) * 2.0 ** (exponent - 1).clamp(min=0)
                powers = torch.where(scale == 255, torch.nan, 2.0 ** (scale.double() - 127))
                return (values * powers.repeat_interleave(32, 1)).to(out_dtype)
        """
    )
    finished = project.run("--extend", "mxfp5.py", "--backend", "torch", backends=["Five"], suite="mx.yaml")
    assert (finished.statuses("Five"), finished.statuses("torch")) == (["passed"], ["unsupported"])
