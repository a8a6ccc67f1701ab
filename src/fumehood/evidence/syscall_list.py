"""What a recorded seccomp program allows. It is read from the program itself, never from today's rules."""

import errno
import struct
from hashlib import sha256
from typing import Any

from fumehood.kernel.syscalls import AUDIT_ARCH, numbers

# Classic BPF, spelled out again here so that the reading does not lean on the compiler that it describes.
LOAD, RETURN, EQUALS, AT_LEAST, HAS_ANY_BIT = 0x20, 0x06, 0x15, 0x35, 0x45
NUMBER, ARCH, ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
ALLOW, NOTIFY, ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
MAX_PROGRAM = 4096 * 8  # the kernel's own limit
NO_SUCH_CALL = 0x3FFFFFFF

Code = list[tuple[int, int, int, int]]


def describe(program: bytes, machine: str) -> dict[str, Any]:
    """Sorts every call of the machine by its fate. Raises ValueError for a program that it cannot follow."""
    if machine not in AUDIT_ARCH or len(program) % 8 or len(program) > MAX_PROGRAM:
        raise ValueError("not a seccomp program for a known machine")
    code: Code = list(struct.iter_unpack("<HBBI", program))
    allowed, conditional, refused, brokered = [], {}, {}, []
    for name, number in sorted(numbers(machine).items()):
        actions, arguments = _follow(code, {NUMBER: number, ARCH: AUDIT_ARCH[machine]})
        if actions == {ALLOW}:
            allowed.append(name)
        elif NOTIFY in actions:
            brokered.append(name)
        elif ALLOW in actions:
            conditional[name] = sorted(arguments)
        else:
            refused[name] = _in_words(actions)
    return {
        "program_sha256": sha256(program).hexdigest(),
        "default": _in_words(_follow(code, {NUMBER: NO_SUCH_CALL, ARCH: AUDIT_ARCH[machine]})[0]),
        "other_architectures": _in_words(_follow(code, {ARCH: 0})[0]),
        "allowed": allowed,
        "conditional": conditional,
        "refused": refused,
    } | ({"brokered": brokered} if brokered else {})


def _follow(code: Code, known: dict[int, int]) -> tuple[set[int], set[int]]:
    """The actions that a call can meet, and the arguments that choose. An unknown value goes both ways."""
    actions, arguments, seen = set(), set(), set()
    pending: list[tuple[int, int | None]] = [(0, 0)]
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        at, value = step
        if at >= len(code):
            raise ValueError("the program runs off its end")
        operation, if_true, if_false, operand = code[at]
        if operation == RETURN:
            actions.add(operand)
        elif operation == LOAD:
            if operand >= ARGUMENTS:
                arguments.add((operand - ARGUMENTS) // 8)
            pending.append((at + 1, known.get(operand)))
        elif operation not in (EQUALS, AT_LEAST, HAS_ANY_BIT):
            raise ValueError(f"unknown instruction {operation:#x}")
        elif value is None:
            pending += [(at + 1 + if_true, None), (at + 1 + if_false, None)]
        else:
            holds = {EQUALS: value == operand, AT_LEAST: value >= operand, HAS_ANY_BIT: value & operand}
            pending.append((at + 1 + (if_true if holds[operation] else if_false), value))
    return actions, arguments


def _in_words(actions: set[int]) -> str:
    names = {ALLOW: "allow", ERRNO: "no effect"} | {
        ERRNO | number: name for number, name in errno.errorcode.items()
    }
    if not actions <= names.keys():
        raise ValueError("unknown action")
    return " or ".join(sorted(names[action] for action in actions))
