"""A build with exact rewrites: always of what would be wrong, on request of what is refused."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from labkit.engine.network import Network
from labkit.engine.options import BuildOptions
from labkit.errors import BuildError, ParseError, PrecisionError, RewriteError
from labkit.graph.analysis import flatten, node_names
from labkit.graph.model_file import as_file
from labkit.records.engine import EngineRecord
from labkit.rules.registry import explain
from labkit.rules.repairing import kept_after, repair_miscomputed, repair_until_built
from labkit.rules.rule import Failure

Built = tuple[bytes, EngineRecord]


def build_repaired(
    source: Path, model: ir.Model, options: BuildOptions, build: Callable[..., Built]
) -> Built:
    """`build` is `build_plan` with all but the file, the model and the options."""
    suspect = bool(model.functions) or any(
        explain("miscomputed", n) for n in model.graph.all_nodes()
    )
    if options.repair or (options.guard and suspect):
        flatten(model)  # TensorRT can only name a node that has a name.
    model.graph.meta["profiles"] = options.profiles  # A rewrite may hold for some sizes only.
    known, errors, built = node_names(model), list[BuildError](), list[Built]()

    def ask(file: Path | None = None) -> list[Failure]:
        own, kept = copy(options), set(options.keep_fp32)
        own.keep_fp32 = tuple(kept - known | kept_after(model, kept))
        try:
            built.append(build(file, model.clone(), options=own))
        except BuildError as error:
            errors.append(error)
            return _failures(error)
        except PrecisionError:  # A node with no 16-bit form may have a rewrite that has one.
            if not options.repair or not (refused := _parse(model, errors)):
                raise
            return refused
        return []

    try:
        repairs = repair_miscomputed(model) if options.guard and suspect else []
    except RewriteError as error:
        raise BuildError(f"refusing to build a wrong engine: {error}") from None
    refusals = ask(None if repairs or options.repair else source)
    try:
        if options.repair:
            repairs += repair_until_built(model, refusals, ask)
        elif refusals:
            flatten(model)
            parsed = _parse(model, [])  # If the parser takes it in fp32, only a build can tell.
            again = partial(_parse, model, []) if parsed else ask
            repair_until_built(model, parsed or refusals, again)
            raise _with(errors[0], "labkit has an exact repair for it: pass repair=True.")
    except RewriteError as error:
        raise _with(errors[-1 if options.repair else 0], f"There is no repair: {error}.") from None
    plan, record = built[0]
    asked = record.options | {"keep_fp32": list(options.keep_fp32)}
    return plan, replace(record, options=asked, repairs=repairs + record.repairs)


def _parse(model: ir.Model, errors: list[BuildError]) -> list[Failure]:
    """Enough to tell whether a repair exists, at a small part of a build's cost."""
    try:
        with as_file(model) as file:
            Network(file)
    except ParseError as error:
        errors.append(error)
        return _failures(error)
    return []


def _failures(error: BuildError) -> list[Failure]:
    each = error.refusals if isinstance(error, ParseError) else [error]
    return [Failure("builder", refusal.node, str(refusal)) for refusal in each]


def _with(error: BuildError, sentence: str) -> BuildError:
    error.args = (f"{error}\n{sentence}",)
    return error
