from typing import Any

from conformance import api
from conformance.ops import all_ops


def implements(op: str, /, **options: Any) -> Any:
    return api.implements(op, **options) if op in all_ops() else lambda method: method
