"""What a program can rely on in a name or a command, as data that two releases can compare."""

import dataclasses
import inspect


def describe(thing):
    """A function's parameters, a class's as well as its members, and for a constant its type."""
    if not inspect.isclass(thing):
        return {"takes": parameters(thing)} if callable(thing) else {"is": type(thing).__name__}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("labkit")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    members = {name: parameters(getattr(thing, name)) for name in sorted(names)}
    if dataclasses.is_dataclass(thing):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(thing))
    bases = [base.__name__ for base in thing.__mro__[1:-1]]
    return {"takes": parameters(thing), "members": members, "bases": bases}


def parameters(function):
    """As they are written, such as "*cache=True" for one that has to be given by name."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    stars = {"VAR_POSITIONAL": "*...", "KEYWORD_ONLY": "*", "VAR_KEYWORD": "**..."}
    return [
        stars.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
    ]


def breaks(old, new):
    """The old parameters that `new` lacks or has moved, and any new one that has to be given."""
    if old is None or new is None:
        return [] if old is None else ["it cannot be called"]
    by_place = [name for name in old if not name.startswith("*")]
    faults = [name for place, name in enumerate(by_place) if new[place : place + 1] != [name]]
    faults += [name for name in old if name not in new]
    return faults + [name for name in new if name not in old and not {"=", "."} & set(name)]


def flags(command):
    """Each argument and option of a click command, with its default and its choices."""
    return {
        "/".join(each.opts): {
            "count": each.nargs,
            "default": each.default if isinstance(each.default, str | float | int) else None,
            "choices": list(getattr(each.type, "choices", [])),
        }
        for each in command.params
    }
