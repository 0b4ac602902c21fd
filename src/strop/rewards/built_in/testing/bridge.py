"""Remote procedure calls from the tester to the candidate, which is the process that runs the policy's code.

Plain data crosses by value, as JSON. Any other object stays in the candidate, and the tests get a `Remote` proxy.
"""

import builtins
import collections
import datetime
import decimal
import fractions
import importlib.machinery
import json
import operator
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    **{kind: (kind.hex, kind.fromhex) for kind in (bytes, bytearray)},
    **{kind: (str, kind) for kind in (complex, decimal.Decimal, fractions.Fraction)},
    **{kind: (str, kind.fromisoformat) for kind in (datetime.date, datetime.time, datetime.datetime)},
}
"""The types that cross as text, each with a function that writes it and one that reads it."""
_PLAIN_BASES: tuple[Any, ...] = (int, float, list, tuple, dict, set, str)
# The special methods that a `Remote` forwards.
_PROTOCOLS = ("len", "bool", "str", "repr", "hash", "iter", "next", "getitem", "setitem", "delitem")
_COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "xor", "neg")


def pack(value: Any, refer: Callable[[Any], Any]) -> Any:
    """Return a value as JSON data: a scalar as itself, and anything else as its type's name and a body.

    Only exact types count as plain data, since a subclass can redefine equality. `refer` gives the body of the others.
    """
    kind = type(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        return pack(value.item(), refer)
    if numpy and kind is numpy.ndarray:
        return ["ndarray", pack((value.tolist(), str(value.dtype)), refer)]
    if kind is datetime.timedelta:
        return ["timedelta", [value.days, value.seconds, value.microseconds]]
    if value is None or kind in (bool, float, str):
        return value
    if kind in _AS_TEXT:
        write, _ = _AS_TEXT[kind]
        return [kind.__name__, write(value)]
    if kind in (slice, range):
        return [kind.__name__, pack((value.start, value.stop, value.step), refer)]
    if kind in _CONTAINERS.values() or kind in (type({}.keys()), type({}.values())):
        name = kind.__name__ if kind.__name__ in _CONTAINERS else "list"
        return [name, [pack(item, refer) for item in value]]
    if kind in _MAPPINGS.values() or kind is collections.defaultdict:
        name = kind.__name__ if kind.__name__ in _MAPPINGS else "dict"
        return [name, pack(list(value.items()), refer)]
    if issubclass(kind, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", pack((value._fields, tuple(value)), refer)]
    return ["object", refer(value)]


def unpack(data: Any, resolve: Callable[[Any], Any]) -> Any:
    """Undo `pack`. `resolve` turns a reference back into an object."""
    if not isinstance(data, list):
        return data
    name, body = data
    if name == "object":
        return resolve(body)
    if name in _CONTAINERS:
        return _CONTAINERS[name](unpack(item, resolve) for item in body)
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(unpack(body, resolve)))
    if name in ("slice", "range"):
        return getattr(builtins, name)(*unpack(body, resolve))
    if name == "ndarray":
        return importlib.import_module("numpy").array(*unpack(body, resolve))
    if name == "timedelta":
        return datetime.timedelta(*body)
    if name == "namedtuple":
        fields, values = unpack(body, resolve)
        return collections.namedtuple("Tuple", tuple(fields), rename=True)(*values)
    read = next(read for kind, (_, read) in _AS_TEXT.items() if kind.__name__ == name)
    return read(body)


def serve() -> None:
    """The candidate's main program: answer the tester's requests, one line of JSON each, until it hangs up."""
    # The pipes move to other descriptors, so that the policy's code can print and read without disturbing them.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    objects: dict[int, Any] = {}

    def refer(value: Any) -> list[Any]:
        """Return an object's id. For an exception's class, add its name and its base, so that it can be mirrored."""
        objects[id(value)] = value
        if not (isinstance(value, type) and issubclass(value, BaseException)):
            return [id(value)]
        base = None if value.__module__ == "builtins" else refer(value.__base__)
        return [id(value), value.__name__, base]

    operators = {name.strip("_"): function for name, function in vars(operator).items()}
    verbs: dict[str, Any] = vars(builtins) | operators
    verbs |= {"import": importlib.import_module, "call": _apply, "plain": _as_plain_base}
    for line in requests:
        verb, arguments, named = unpack(json.loads(line), objects.__getitem__)
        given = [*arguments, *named.values()]
        try:
            value = verbs[verb](*arguments, **named)
            # A function may return one of its arguments, and a test may check that with `is`.
            returned_at = []
            if isinstance(value, list | dict | set):
                returned_at = [index for index, argument in enumerate(given) if argument is value]
            reply = pack((None, value, given, returned_at), refer)
        except Exception as error:
            reply = pack((type(error), str(error), given, []), refer)
        print(json.dumps(reply), file=replies, flush=True)


def _apply(function: Any, /, *arguments: Any, **named: Any) -> Any:
    return function(*arguments, **named)


def _as_plain_base(value: Any) -> Any:
    """Convert an instance of a plain type's subclass, such as an IntEnum, to that type. Leave others as they are."""
    for kind in _PLAIN_BASES:
        if isinstance(value, kind):
            return kind(value)
    return value


class Candidate:
    """The tester's handle on the candidate process, which it starts."""

    def __init__(self, source: str, verdict: Callable[[str], NoReturn]) -> None:
        """`source` is this file's text. `verdict` ends the tests with a message."""
        command = [sys.executable, "-c", f"import sys; del sys.path[0]\n{source}\nserve()"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        self._verdict = verdict
        self._proxies: dict[int, Any] = {}
        self.was_used = False
        """Whether the tests have done more with the code than import it and look up its functions."""

    def ask(self, verb: str, /, *arguments: Any, **named: Any) -> Any:
        """Apply a built-in function or an operator in the candidate. Return its result, or raise its exception here."""
        request = json.dumps(pack((verb, arguments, named), self._refer))
        given = [*arguments, *named.values()]
        try:
            print(request, file=self._process.stdin, flush=True)
            reply = next(self._process.stdout or iter(()))
            error, value, given_after, returned_at = unpack(json.loads(reply), self._resolve)
            for argument, after in zip(given, given_after, strict=True):
                self._copy_changes(argument, after)
        except Exception:  # not raised, since a test may expect an exception
            self._verdict("the code ended its process, or broke its connection to the tests")
        is_lookup = verb in ("import", "dir") or (verb == "getattr" and isinstance(value, Remote))
        if not is_lookup:
            self.was_used = True
        if not error:
            return given[returned_at[0]] if returned_at else value
        if verb != "next" and issubclass(error, StopIteration):  # it would quietly end a test's loop
            raise RuntimeError("StopIteration")
        raise error(value)

    def _copy_changes(self, argument: Any, after: Any) -> None:
        """If the code has changed its copy of a mutable argument, change the test's own in the same way."""
        if not isinstance(argument, list | dict | set) or pack(argument, self._refer) == pack(after, self._refer):
            return
        argument.clear()
        if isinstance(argument, list):
            argument.extend(after)
        else:
            argument.update(after)

    def _refer(self, value: Any) -> int:
        for object_id, proxy in self._proxies.items():
            if proxy is value:
                return object_id
        self._verdict(f"a test passes a {type(value).__name__} to the code, and only plain data can cross")

    def _resolve(self, reference: list[Any]) -> Any:
        object_id, *exception = reference
        if object_id not in self._proxies:
            self._proxies[object_id] = self._mirror_exception(*exception) if exception else Remote(self)
        return self._proxies[object_id]

    def _mirror_exception(self, name: str, base: list[Any] | None) -> type:
        """Return a class that tests can catch. It is never one that would end the tests, or skip one."""
        kind: type
        if base:
            kind = type(name, (self._resolve(base),), {})
        elif name.startswith("Unicode"):  # these cannot be made from a message alone
            kind = ValueError
        else:
            kind = getattr(builtins, name)
        return kind if issubclass(kind, Exception) else Exception


class Remote:
    """A proxy for an object in the candidate.

    The object is never asked how it compares with plain data, and cannot give plain data by arithmetic. So it cannot
    pose as the result that a test expects.
    """

    def __init__(self, candidate: Candidate) -> None:
        self._ask_: Callable[..., Any]
        vars(self)["_ask_"] = candidate.ask

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._ask_("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask_("setattr", self, name, value)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._ask_("call", self, *arguments, **named)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and bool(self._ask_("isinstance", value, self))

    def __enter__(self) -> Any:
        return self._ask_("getattr", self, "__enter__")()

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._ask_("getattr", self, "__exit__")(None, None, None)  # it must not swallow a test's failure


def _forwarded(verb: str) -> Callable[..., Any]:
    """Return the special method of `Remote` for this verb."""

    def method(self: Remote, *others: Any) -> Any:
        if verb in _COMPARISONS and not isinstance(others[0], Remote):
            plain = self._ask_("plain", self)  # such as an IntEnum's number
            return NotImplemented if isinstance(plain, Remote) else getattr(operator, verb)(plain, others[0])
        result = self._ask_(verb, self, *others)
        return NotImplemented if verb in _ARITHMETIC and not isinstance(result, Remote) else result

    return method


for _verb in (*_PROTOCOLS, *_COMPARISONS, *_ARITHMETIC):
    setattr(Remote, f"__{_verb}__", _forwarded(_verb))
