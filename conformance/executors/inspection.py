"""Read a backend class's declarations, and refuse misspelt ones with the nearest valid name."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from conformance.api import API_VERSION, INPUT, Backend, Declaration
from conformance.cases import LAYOUTS, BackendInfo, Method
from conformance.errors import InputError, nearest, suggest
from conformance.gating import requires, where
from conformance.op import Op
from conformance.ops import all_ops, get_op

_MOST_PADDING = 1 << 20


def declarations(backend: type[Backend]) -> Iterator[tuple[str, Declaration]]:
    """Each method's name and declarations. An override keeps those of its base unless it has its own."""
    found: dict[str, tuple[Declaration, ...]] = {}
    for base in reversed(backend.__mro__):
        for name, member in vars(base).items():
            if declared := _declared(member):
                found[name] = declared if isinstance(declared, tuple) else ()
    for name, declared in found.items():
        if callable(getattr(backend, name)):
            yield from ((name, each) for declaration in declared for each in _for_each_dtype(declaration))


def _for_each_dtype(declaration: Declaration) -> list[Declaration]:
    """One that computes in its input's type stands for as many as it claims types. Mistakes are left for later."""
    if INPUT not in declaration.numerics.declared().values() or declaration.op not in all_ops():
        return [declaration]
    op = get_op(declaration.op)
    if not (name := next((name for name in ("dtype", "out_dtype") if name in op.parameters), None)):
        return [replace(declaration, numerics=declaration.numerics.on("float32"))]
    try:
        dtypes = _claimed(op, name, declaration.claims.get(name, op.parameters[name].choices))
    except InputError:
        return [declaration]
    return [
        replace(declaration, claims={**declaration.claims, name: [dtype]}, numerics=declaration.numerics.on(dtype))
        for dtype in dtypes
    ]


def _declared(member: object) -> Any:
    declared = getattr(getattr(member, "__func__", member), "conformance_declarations", None)
    return declared or getattr(member, "conformance_declarations", None)


def _lost_methods(backend: type[Backend]) -> Iterator[str]:
    """Those that were marked, and would not be tested."""
    for base in backend.__mro__:
        for name, count in Counter(vars(base).get("conformance_marked", ())).items():
            member, who = vars(base).get(name), f"{base.__name__}.{name}"
            if count > 1 and _declared(member):
                yield f"{who} is defined {count} times, and the last hides the others; give each its own name"
            elif member is not None and not _declared(member):
                yield f"{who} has lost its @implements; put that above other decorators, or give them functools.wraps"


def inspect_backend(backend: type[Backend], spec: str) -> BackendInfo:
    """Raises `InputError` with all the mistakes."""
    methods, mistakes = [], [*_attribute_mistakes(backend), *_lost_methods(backend)]
    for key, (name, declaration) in enumerate(declarations(backend)):
        try:
            methods.append(_method(backend, key, name, declaration))
        except InputError as error:
            mistakes += [f"{backend.__name__}.{name}: {line}" for line in str(error).splitlines()]
    if not methods and not mistakes:
        mistakes.append(f"{backend.__name__} implements nothing; mark a method with @implements")
    if mistakes:
        raise InputError("\n".join(mistakes))
    return BackendInfo(
        spec,
        backend.name,
        tuple(methods),
        str(backend.device),
        backend.api,
        backend.max_workers,
        bool(backend.staged),
        backend.facts is not Backend.facts,
        {str(key): str(value) for key, value in backend.env.items()},
    )


def _attribute_mistakes(backend: type[Backend]) -> Iterator[str]:
    if not (isinstance(backend.name, str) and backend.name):
        yield f"{backend.__name__}.name must be a string, not {backend.name!r}"
    if backend.arrays not in ("torch", "numpy"):
        yield f"{backend.__name__}.arrays cannot be {backend.arrays!r}; {suggest(backend.arrays, ['torch', 'numpy'])}"
    if backend.api not in range(1, API_VERSION + 1):
        yield f"{backend.__name__}.api is {backend.api!r}, and this release knows api up to {API_VERSION}"
    if not (backend.max_workers is None or (isinstance(backend.max_workers, int) and backend.max_workers > 0)):
        yield f"{backend.__name__}.max_workers must be a whole number above 0, not {backend.max_workers!r}"


def named_arguments(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be passed by keyword, without `self`, and whether it has `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = {p.name: p for p in parameters if p.kind in by_keyword and p.name != "self"}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _method(backend: type[Backend], key: int, name: str, declaration: Declaration) -> Method:
    op = get_op(declaration.op)
    mistakes: list[str] = []

    def attempt(check: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return check(*arguments)
        except InputError as error:
            mistakes.append(str(error))

    accepts = attempt(_accepted, backend, op, name, declaration)
    claims = {claim: attempt(_claimed, op, claim, values) for claim, values in declaration.claims.items()}
    layouts = attempt(_layouts, declaration.layouts)
    padding = attempt(_padding, op, declaration.padding or {})
    if declaration.requires is not None:
        attempt(requires.parse, str(declaration.requires))
    if declaration.where is not None:
        attempt(where.check, str(declaration.where), op.dimensions(op.bind()))
    if mistakes:
        raise InputError("\n".join(mistakes))
    # What a later api brought is claimed only by name. One that is no argument at all needs a claim to hold it off.
    asked_for = {op.optional.get(each) for each in _named(backend, name, declaration)} | claims.keys()
    accepts -= {each for each in op.later_than(backend.api) if op.optional[each] not in asked_for}
    accepts |= {each for each in claims if each in op.optional and op.parameters[each].exclusive}
    for param in op.parameters.values():
        is_argument = isinstance(param.since, int) and param.name in op.optional.values()
        if param.name not in claims and not is_argument and (known := param.known_to(backend.api)) is not None:
            claims[param.name] = known
    return Method(
        key,
        name,
        op.name,
        claims,
        accepts,
        declaration.numerics,
        declaration.requires,
        declaration.where,
        layouts,
        padding,
        bool(declaration.returns_workspace),
    )


def _functions(backend: type[Backend], name: str, declaration: Declaration) -> list[Callable[..., Any]]:
    """The method, after its `prepare` step if it has one."""
    prepare = declaration.prepare
    if isinstance(prepare, str):
        if not callable(getattr(backend, prepare, None)):
            raise InputError(f"prepare names no method {prepare!r}; {suggest(prepare, vars(backend))}")
        prepare = getattr(backend, prepare)
    return [getattr(backend, name)] if prepare is None else [prepare, getattr(backend, name)]


def _named(backend: type[Backend], name: str, declaration: Declaration) -> set[str]:
    return {each for function in _functions(backend, name, declaration) for each in named_arguments(function)[0]}


def _accepted(backend: type[Backend], op: Op, name: str, declaration: Declaration) -> frozenset[str]:
    known, functions = (*op.arguments, *op.optional), _functions(backend, name, declaration)
    signatures = [named_arguments(function) for function in functions]
    # Only the first function is bound to the op's names: `prepare` may hand the method new ones.
    for argument, parameter in signatures[0][0].items():
        misspelt = parameter.default is parameter.empty or nearest(argument, known)
        stacked = (
            len(getattr(functions[0], "conformance_declarations", ())) > 1 and parameter.default is not parameter.empty
        )
        if argument not in known and misspelt and not stacked:
            raise InputError(f"{op.name} has no argument {argument!r}; {suggest(argument, known)}")
    return frozenset(argument for argument in known for named, rest in signatures if rest or argument in named)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _claimed(op: Op, name: str, values: Any) -> tuple[Any, ...]:
    claimable = {name: param for name, param in op.parameters.items() if param.claimable}
    if name not in claimable:
        hint = suggest(
            name, [*claimable, "numerics", "requires", "where", "layouts", "prepare", "padding", "returns_workspace"]
        )
        raise InputError(f"{op.name} has nothing to claim named {name!r}; {hint}")
    if not _listed(values):
        raise InputError(f"the claim {name} is an empty list")
    return tuple(claimable[name].parse(value) for value in _listed(values))


def _padding(op: Op, padding: Any) -> tuple[tuple[str, int], ...]:
    if not isinstance(padding, Mapping):
        raise InputError(f'padding gives bytes for each argument, as in {{"{op.arguments[0]}": 512}}, not {padding!r}')
    for name, size in padding.items():
        if name not in (known := (*op.arguments, *op.optional)):
            raise InputError(f"padding: {op.name} has no argument {name!r}; {suggest(name, known)}")
        if not (isinstance(size, int) and 0 <= size <= _MOST_PADDING):
            raise InputError(f"the padding of {name} must be from 0 to {_MOST_PADDING} bytes, not {size!r}")
    return tuple(sorted(padding.items()))


def _layouts(layouts: Any) -> tuple[str, ...]:
    for layout in _listed(LAYOUTS if layouts is None else layouts):
        if layout not in LAYOUTS:
            raise InputError(f"there is no layout {layout!r}; {suggest(layout, LAYOUTS)}")
    # A kernel that takes any stride or offset takes the plain ones too.
    return LAYOUTS if layouts is None else tuple(dict.fromkeys(["contiguous", *_listed(layouts)]))
