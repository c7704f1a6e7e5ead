"""What a Python function does, read from its bytecode, which each version spells differently."""

import dis
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

# By the start of an instruction's name. None of these would show in a trace of tensor operations.
_UNSEEN = {
    ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"): "changes some state",
    ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "IN_PLACE"): "changes a value in place",
    ("COPY_FREE_VARS", "MAKE_FUNCTION", "IMPORT_NAME"): "is wrapped, or has inner functions",
    ("PUSH_EXC_INFO", "YIELD_VALUE"): "has a `with`, a `try` or a `yield`",
    ("IS_OP", "MATCH_"): "tests what kind of value it has",
}


class Instruction(NamedTuple):
    name: str
    argument: Any = None


def _instructions(code: CodeType) -> list[Instruction]:
    """Return the code's instructions, spelled alike in every version of Python."""
    found: list[Instruction] = []
    for x in dis.get_instructions(code):
        if "_FAST" in x.opname:  # From Python 3.13 one instruction may stand for two.
            verbs = [word for word in x.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
            variables = x.argval if isinstance(x.argval, tuple) else [x.argval]
            found += map(Instruction, [f"{verb}_FAST" for verb in verbs], variables)
        elif x.opname == "BINARY_OP" and x.argrepr.endswith("="):
            found.append(Instruction("IN_PLACE"))
        elif x.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG"):
            found.append(Instruction(x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), x.argval))
    return found


def hidden_from_tracing(function: FunctionType) -> str | None:
    """Describe something it does that stand-ins for its arguments would not notice, if any."""
    code = function.__code__
    instructions = _instructions(code)
    assigned = {x.argument for x in instructions if x.name == "STORE_FAST"}
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - assigned
    for index, x in enumerate(instructions):
        for names, what in _UNSEEN.items():
            if x.name.startswith(names):
                return what
        if x.name == "LOAD_ATTR" and x.argument.startswith("__"):  # A stand-in has its own.
            return f"reads `{x.argument}`"
        if x.name.endswith("_NONE"):  # A stand-in is never None, though a child's result may be.
            owner, tested = instructions[index - 2 : index]
            is_argument = tested.name == "LOAD_FAST" and tested.argument in arguments
            if not (is_argument or (owner == ("LOAD_FAST", "self") and tested.name == "LOAD_ATTR")):
                return "tests a result for None"
    return None


def globals_read(function: FunctionType) -> dict[str, Any]:
    """Return the globals it reads, by dotted names such as `torch.tanh`. A built-in is None."""
    found, instructions = {}, _instructions(function.__code__)
    for index, x in enumerate(instructions):
        if x.name == "LOAD_GLOBAL":
            name, value = x.argument, function.__globals__.get(x.argument)
            for following in instructions[index + 1 :]:
                if following.name != "LOAD_ATTR" or not isinstance(value, ModuleType):
                    break
                name = f"{name}.{following.argument}"
                value = getattr(value, following.argument, None)
            found[name] = value
    return found
