"""The scheduler, driven as xdist drives it: a worker starts an item only once it has the next, or is told to end."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.plugin.messages import Plan
from conformance.plugin.scheduling import CaseScheduling


class Node:
    def __init__(self):
        self.gateway, self.shutting_down = SimpleNamespace(id="gw"), False
        self.queue, self.ran = [], []

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.queue += indices

    def shutdown(self):
        self.shutting_down = True


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.integers(1, 5), st.integers(1, 30), st.lists(st.sampled_from([None, 1, 2]), min_size=1, max_size=3), st.randoms()
)
def test_every_item_runs_once_within_the_limits(processes, cases, limits, random):
    items = [(case, backend) for case in range(cases) for backend in range(len(limits))]
    limited = {index: (str(backend), limits[backend]) for index, (_, backend) in enumerate(items) if limits[backend]}
    options = {"tx": ["popen"] * processes}
    config = SimpleNamespace(getoption=options.get, getvalue=options.get)
    plan = Plan(units=[case for case, _ in items], limited=limited)
    scheduler, nodes = CaseScheduling(config, None, [plan], lambda _: "local"), [Node() for _ in range(processes)]
    scheduler.log = lambda *_: None
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, list(map(str, items)))
    scheduler.schedule()
    while ready := [n for n in nodes if len(n.queue) > (0 if n.shutting_down or scheduler.tests_finished else 1)]:
        node = random.choice(ready)
        node.ran.append(items[node.queue[0]])
        scheduler.mark_test_complete(node, node.queue.pop(0))
    assert sorted(item for node in nodes for item in node.ran) == items
    for backend, limit in enumerate(limits):
        assert sum(any(ran == backend for _, ran in node.ran) for node in nodes) <= (limit or processes)
    if not limited:
        assert sum(len({case for case, _ in node.ran}) for node in nodes) == cases
