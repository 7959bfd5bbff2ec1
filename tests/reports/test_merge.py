import pytest
from reports.samples import case, cli, run, saved

from conformance.files.results.files import read_results


def shard(index, *cases, count=2, **options):
    defaults = {"selection": {"total": 2, "digest": "d"}, "asked_backends": ["one"], "require": []}
    return run(*cases, shard={"index": index, "count": count}, **defaults | options)


def merged(tmp_path, *runs):
    paths = [saved(tmp_path / f"{index}.json", one) for index, one in enumerate(runs)]
    return *cli("merge", *paths, "--out", tmp_path / "all.json"), read_results(tmp_path / "all.json")


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([], "missing shard: 2/2"),
        ([shard(1, case()), shard(2, case("b"))], "shard 1/2 is given more than once"),
        ([shard(2, case("b"), count=3)], "split the run into 2 and into 3"),
        ([shard(2, case("b"), seed=1)], "seed is 0 and 1"),
        ([shard(2, case("b"), selection={"total": 2, "digest": "e"})], "select different cases"),
        ([shard(2, case("b"), versions={"torch": "0.1"})], "and 0.1"),
        ([shard(2, case("b"), complete=False)], "1.json is incomplete"),
        ([shard(2)], "the run has 2 cases, and the shards hold 1"),
        ([shard(2, case("a", "failed"), case("b"))], "passed and failed"),
        ([run(case("b"))], "1.json is no shard"),
    ],
)
def test_missing_and_clashing_shards_are_reported(tmp_path, others, message):
    status, output, results = merged(tmp_path, shard(1, case()), *others)
    assert status == 1 and message in output and not results.complete


def test_shards_of_different_builds_clash(tmp_path):
    shards = [shard(1, case()), shard(2, case("b"))]
    for index, one in enumerate(shards):
        one.backends["one"]["description"] = {"library": index}
    assert "backend one differs in its description" in merged(tmp_path, *shards)[1]


@pytest.mark.parametrize(
    ("statuses", "options", "message"),
    [
        (["passed", "crashed"], {}, "1 failing case"),
        (["gated", "gated"], {}, "backend one passed no case"),
        (["passed", "gated"], {"require": ["e4m3fn"]}, "--require asks for 1 skipped case"),
        (["passed", "passed"], {"require": ["mxfp4"]}, "--require mxfp4 matches no case"),
    ],
)
def test_the_whole_run_is_judged(tmp_path, statuses, options, message):
    shards = [shard(index, case(index, status), **options) for index, status in enumerate(statuses, 1)]
    status, output, results = merged(tmp_path, *shards)
    assert status == 1 and message in output and results.complete


def test_a_shard_that_passed_nothing_does_not_fail_the_run_and_all_hardware_is_named(tmp_path):
    status, _, results = merged(tmp_path, shard(1, case()), shard(2, case("b", "unsupported"), hardware="Another"))
    assert status == 0 and results.backends["one"]["hardware"] == "Another + Box"


@pytest.mark.parametrize("odd", [None, 5, "text", [[1]], {"a": [1]}])
def test_the_open_fields_of_a_file_may_have_any_shape(tmp_path, odd):
    results = run(case(), machines=odd, filters=odd, gpus=odd, selection=odd, asked_backends=odd)
    results.backends["one"] |= {"methods": odd, "description": odd}
    path = saved(tmp_path / "r.json", results)
    assert cli("matrix", path, "--out", tmp_path / "m.html")[0] == cli("diff", path, path)[0] == 0
    assert "wrote" in cli("merge", path, "--out", tmp_path / "all.json")[1]
