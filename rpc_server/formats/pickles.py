"""A reader of pickles that runs nothing. It follows the opcodes to learn what holds what, and imports or calls no name.

Numbers and text come out as themselves, tuples as tuples, and everything else as an inert record.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from rpc_server.formats.layout import brief

MAX_OPCODES = 4_000_000  # A tensor takes about forty. Each may cost 130 bytes of memory.

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {opcode.name for opcode in pickletools.opcodes if opcode.arg and opcode.stack_after} - {"PERSID"}


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function, as "module.name"."""

    text: str


@dataclass(eq=False, slots=True, repr=False)
class Object:
    """What a call would have made, with all that was then put in it. A plain dict or list has no maker."""

    maker: Any = None
    arguments: Any = ()
    keys: list[Any] | None = None  # Of a dict, beside `values`. Nothing is hashed, since a key may nest to any depth.
    values: list[Any] = field(default_factory=list)


class Persistent(NamedTuple):
    """A reference to data outside the pickle."""

    id: Any


def parse(data: bytes | BinaryIO, references: list[Persistent] | None = None) -> Any:
    """Return the value that a pickle describes. `references` gets each that it has, even in what is left out."""
    machine = _Machine([] if references is None else references)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count == MAX_OPCODES:
                break
            machine.step(opcode.name, argument)
        else:
            return machine.stack.pop()
    except (ValueError, LookupError, DeprecationWarning) as error:  # The last is for a bad escape in old text.
        raise ValueError(f"its pickle is damaged: {brief(error)}") from None
    raise ValueError(f"its pickle has over {MAX_OPCODES} opcodes; save the tensors without the other values")


class _Machine:
    def __init__(self, references: list[Persistent]) -> None:
        self._references = references
        self.stack: list[Any] = []  # Since the last mark.
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._marked.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                self._add(items[::2], items[1::2])
            case "APPEND" | "APPENDS":
                self._add(None, self._pop(1) if opcode == "APPEND" else self._pop_marked())
            case "BUILD" | "POP":  # An object's attributes are left out.
                self.stack.pop()
            case "ADDITEMS" | "POP_MARK":
                self._pop_marked()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._value(opcode, argument)  # It may change which list is the stack.
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_marked())
            case "REDUCE" | "NEWOBJ":
                return Object(*self._pop(2))
            case "NEWOBJ_EX":
                return Object(*self._pop(3)[:2])
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET" | "EXT1" | "EXT2" | "EXT4":
                return Object()
            case "FROZENSET" | "OBJ" | "INST":
                self._pop_marked()
                return Object()
            case "BINPERSID":
                self._references.append(Persistent(self.stack.pop()))
                return self._references[-1]
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                parts = self._pop(2)
                return Name(".".join(part[:200] if isinstance(part, str) else "" for part in parts))
        if opcode in _TUPLES:
            return tuple(self._pop(_TUPLES[opcode]))
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _LITERALS and opcode != "GET":
            return argument
        raise ValueError(f"torch.save writes no opcode {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items

    def _add(self, keys: list[Any] | None, values: list[Any]) -> None:
        target = self.stack[-1]
        if not isinstance(target, Object) or (keys is not None and len(keys) != len(values)):
            raise ValueError("it adds items to what cannot hold them")
        if not target.values:
            target.keys = None if keys is None else []
        if (keys is None) == (target.keys is None):
            target.values += values
            if target.keys is not None:
                target.keys += keys or []
