"""What each line of a function looks up, and which errors it catches, read from its bytecode.

The line `y = x * cfg.scale` has two Uses: the global `cfg`, and an attribute `scale`. Local variables are left out,
since what they hold is an argument or has come through another Use.
"""

import dis
import functools
from collections import defaultdict
from itertools import takewhile
from types import CodeType
from typing import Any, Literal, NamedTuple

NEWEST_PYTHON = (3, 15)  # a newer one may look things up with instructions that are not known here
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_KINDS: dict[str, Literal["global", "attribute"]] = {
    **dict.fromkeys(("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"), "global"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"), "attribute"),
    "IMPORT_FROM": "attribute",
}
#: These read what they do not name. A bare `raise`, for example, gets the error that the caller is handling.
_UNKNOWN = {"RAISE_VARARGS": "raise", "LOAD_BUILD_CLASS": "class"}
_UNKNOWN |= dict.fromkeys(("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "match")
_LOCAL_OR_CONSTANT = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_PUSHES = (*_LOCAL_OR_CONSTANT, "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_COMPUTES = ("LOAD_ATTR", "LOAD_METHOD", "PRECALL", "CALL", "CALL_KW", "KW_NAMES", "BINARY_OP", "BINARY_SUBSCR")
#: The first of these in a handler tells an `except` from a `with` and a `finally`.
_DECIDES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "WITH_EXCEPT_START", "RERAISE")
_USES_CELL = ("DEREF", "LOAD_CLOSURE")  # ends of opnames. Python 3.14's `dis.hasfree` leaves LOAD_DEREF out.
_CATCHERS = {"suppress", "raises"}  # of the context managers
_HAS_NAME = frozenset(dis.hasname)


class Use(NamedTuple):
    """One look-up. A "cell" is a variable of an enclosing function, and what is "unknown" is refused."""

    kind: Literal["global", "attribute", "cell", "import", "builtin", "unknown"]
    name: str
    operator: int = -1  # if the value goes straight into one, as in `x * name`: that instruction's offset
    attributes: tuple[str, ...] = ()  # the ("random", "rand") of `np.random.rand`


@functools.lru_cache(4096)
def uses_by_line(code: CodeType) -> dict[int | None, list[Use]]:
    found: dict[int | None, list[Use]] = defaultdict(list)
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for i, each in enumerate(instructions):
        uses = found[each.positions.lineno if each.positions else None]
        if each.opname == "LOAD_GLOBAL" and each.argval in _BY_NAME and (name := _constant_name(instructions[i + 1 :])):
            uses += Use("attribute", name), Use("builtin", each.argval)
        elif each.opname == "IMPORT_NAME" and instructions[i - 2].argval == 0:  # not a relative one
            uses.append(Use("import", each.argval))
            uses += [Use("attribute", part) for part in each.argval.split(".")[1:]]
        elif each.opname in _KINDS:
            following = instructions[i + 1 : i + 8] if each.opname == "LOAD_GLOBAL" else []
            chain = takewhile(lambda x: x.opname in ("LOAD_ATTR", "LOAD_METHOD") and not x.is_jump_target, following)
            attributes = tuple(x.argval for x in chain)
            uses.append(Use(_KINDS[each.opname], each.argval, _operator(instructions, i), attributes))
        elif each.opcode in _HAS_NAME:
            uses.append(Use("unknown", each.argval))
        elif each.opname.endswith(_USES_CELL) and each.argval in code.co_freevars:
            uses.append(Use("cell", each.argval, _operator(instructions, i)))
        elif each.opname in _UNKNOWN and not (each.opname == "RAISE_VARARGS" and each.arg):
            uses.append(Use("unknown", _UNKNOWN[each.opname]))
    return dict(found)


def codes_in(code: CodeType) -> list[CodeType]:
    """The code itself, and that of all the functions and classes that are defined in it."""
    return [code, *(inner for x in code.co_consts if type(x) is CodeType for inner in codes_in(x))]


@functools.lru_cache(4096)
def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code names, with those of its inner functions."""
    return [name for each in codes_in(code) for name in each.co_names]


def constants_of(code: CodeType) -> tuple[Any, ...]:
    """The floats, strings and containers that the code loads. Its docstring is not among them."""
    return tuple(x for i in _loaded(code) if type(x := code.co_consts[i]) in (float, str, tuple, frozenset))


@functools.lru_cache(4096)
def _loaded(code: CodeType) -> list[int]:
    """Positions in `co_consts`. The cache cannot hold the constants, since equal code has floats of its own."""
    return [each.arg or 0 for each in dis.get_instructions(code) if each.opcode in dis.hasconst]


@functools.lru_cache(4096)
def caught_at(code: CodeType, offset: int) -> list[str]:
    """The names of the errors that the `except` clauses around an instruction catch. "" means that it may be any."""
    bytecode: Any = dis.Bytecode(code)
    instructions, names = [each for each in bytecode if each.opname != "EXTENDED_ARG"], list[str]()

    def clauses(start: int) -> None:
        first, *_ = rest = [each for each in instructions if each.offset >= start]
        end = next(i for i, each in enumerate(rest) if each.opname.startswith(_DECIDES) or each is rest[-1])
        if rest[end].opname.startswith("CHECK_E"):
            loads = (each for each in rest[:end] if each.opname != "BUILD_TUPLE")
            names.extend(each.argval if each.opname == "LOAD_GLOBAL" else "" for each in loads)
            clauses(next(each.argval for each in rest[end:] if "JUMP" in each.opname))
        elif first.opname == "POP_TOP" or (first.opname == "WITH_EXCEPT_START" and _CATCHERS & {*code.co_names}):
            names.append("")

    while entry := next((x for x in bytecode.exception_entries if x.start <= offset < x.end), None):
        offset = entry.target  # the handler, which lies inside the next `try` further out
        if code.co_code[offset] == dis.opmap["PUSH_EXC_INFO"]:
            clauses(offset + 1)
    return names


def _operator(instructions: list[dis.Instruction], at: int) -> int:
    """The offset of the operator that takes what instruction `at` loads, as the `*` in `w * f(x)` takes `w`; or -1.

    `above` counts the values that lie on the stack above the loaded one, until an instruction takes that off.
    """
    load, above = instructions[at], 0
    if load.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") or _effect(load) != (load.opname != "LOAD_ATTR"):
        return -1  # it stores, or prepares a call
    for each in instructions[at + 1 : at + 64]:
        if each.opname == "BINARY_OP" and above <= 1:
            return each.offset
        takes_nothing = each.opname.startswith(_PUSHES)
        if each.is_jump_target or not (takes_nothing or (above and each.opname in _COMPUTES)):
            return -1
        if (above := above + _effect(each)) < 1:
            return -1
    return -1


def _effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg)


def _constant_name(following: list[dis.Instruction]) -> str:
    """The "w" of `getattr(self.config, "w", 1.0)`, given what follows `getattr`. Nothing for any harder case."""
    if not following[0].opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")):
        return ""
    at = next(i for i, each in enumerate(following) if i and each.opname != "LOAD_ATTR")
    name, rest = following[at], following[at + 1 : at + 3]
    if sum(map(_effect, following[:at])) != 1 or name.opname != "LOAD_CONST" or not isinstance(name.argval, str):
        return ""  # the first argument is more than a variable and its attributes, or the second is no string
    has_default = rest[0].opname.startswith(_LOCAL_OR_CONSTANT)
    call = rest[has_default]
    return name.argval if call.opname in ("PRECALL", "CALL") and call.arg == 2 + has_default else ""
