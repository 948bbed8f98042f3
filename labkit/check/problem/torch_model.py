"""A torch model with its example inputs, in whichever form the user has them."""

import copy
import inspect
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from labkit.base.comparing import to_numpy
from labkit.base.records.bundle import NEW_STATE, STATE
from labkit.base.records.stored import Row
from labkit.base.shapes import Profile, spell_shape
from labkit.check.problem.constants import Constants
from labkit.check.problem.inputs import resized
from labkit.check.problem.names import find_axes, input_names, output_names, tensor_names
from labkit.check.problem.sizes import Axes, Axis
from labkit.check.problem.steering import Steering
from labkit.check.problem.stream import is_blank
from labkit.check.problem.workdir import Feeds
from labkit.engine.export.carrying import Carried, IndicesChecked
from labkit.engine.export.from_torch import ByName, write_export
from labkit.engine.export.guards import Guards
from labkit.engine.export.state import Snapshot, Tensors, Watch
from labkit.engine.runtime.caches import PAST_THE_WINDOW, is_cache
from labkit.engine.runtime.frozen import freeze, is_same
from labkit.engine.runtime.structure import (
    as_stored,
    assemble,
    constant,
    describe,
    gather,
    parts_of,
    tensors_in,
)
from labkit.engine.tf32 import torch_tf32
from labkit.errors import ExportError, LabkitError, UsageError, listed, summary

HOW = "It should return the model and its example inputs: return model, {'x': x}"
# What Hugging Face's models take from their config, with the value for one that has none.
_SWITCHES = {
    "return_dict": True,
    "use_cache": False,
    "output_attentions": False,
    "output_hidden_states": False,
}


class TorchModel(torch.nn.Module):
    """The model behind a forward that takes every tensor by name and gives a list of tensors."""

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.guards, self.watch = Guards(), Watch(model, self._bind, self._invoke)
        self.traced, self.repeatable = False, True
        """The latter is false if it draws noise in a way that `answer` cannot replace."""
        self._twins: list[TorchModel] = []
        self._is_slow = False
        self._outputs: list[str] = []
        self._earlier_names: dict[str, str] = {}
        self._exporting = False
        self.example: dict[str, torch.Tensor] = {}
        self.carried: Carried | None = None
        self.written: dict[str, str] = {}
        """For each input that forward writes to or replaces, the output with its new value."""
        self._replaced: set[str] = set()
        self._uncarried = self.watch
        parameters = inspect.signature(model.forward).parameters.values()
        self.positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.by_name = isinstance(example, Mapping)
        if not self.by_name:
            values = list(example) if isinstance(example, tuple | list) else [example]
            self.positions += [f"input{i}" for i in range(len(self.positions), len(values))]
            example = dict(zip(self.positions, values, strict=False))
        self.arguments = {name: describe(value, lambda _: "") for name, value in example.items()}
        tensors = [torch.as_tensor(tensor).detach() for tensor in tensors_in(example)]
        self._name_inputs(input_names(self.arguments), tensors)
        for name, value in example.items():
            if is_cache(value):  # One that no bundle could take is refused now.
                gather(self.arguments[name], value, name, {})
        leaves = pytree.tree_leaves(dict(example))
        self.constants = Constants([leaf for leaf in leaves if isinstance(leaf, str) and leaf])
        if not self.example:
            raise UsageError(f"the example inputs hold no tensor. {HOW}")

    def forward(self, **tensors: torch.Tensor) -> Any:
        if self.carried:
            return self.carried.step(self._writing, tensors)
        result = self._result(self._bind(tensors))
        if self._exporting and not torch.compiler.is_dynamo_compiling():
            self.constants.store(result)
        return tensors_in(result)

    @property
    def state(self) -> dict[str, str]:
        """For each input that is state, the output with its new value."""
        return {name: name.replace(STATE, NEW_STATE, 1) for name in self.first_state}

    @property
    def first_state(self) -> Feeds:
        return {n: to_numpy(x) for n, x in self.carried.first.items()} if self.carried else {}

    def carry(self, calls: list[Feeds], unread: tuple[str, ...] = ()) -> None:
        """Make the state that has been found part of the inputs and outputs, or add why not."""
        self._calls, self._unread = calls, unread
        inputs = [self.tensors(feeds) for feeds in calls]
        try:
            self._find_writes({name: x.clone() for name, x in inputs[0].items()})
            self.carried = Carried(self.watch, self._writing, inputs, unread)
        except UsageError as reason:
            return self._freeze(str(reason))
        if not (self.carried.first or self.written):
            return self._freeze("")
        self.example |= self.carried.first
        self.watch = replace(self.watch, bind=self._whole, invoke=self._step, problem=None)
        self.watch.probed = False
        self.answer(calls[0] | self.first_state)

    def require_blank_state(self) -> None:
        if self.carried and not all(is_blank(to_numpy(x)) for x in self.carried.stored):
            raise UsageError(
                f"the model's state, {listed(self.carried.attributes)}, is not blank, so it may "
                "hold data from earlier calls, and a bundle stores it. Check a model that has not "
                "been called, or reset it first. If it should begin so, pass --keep-samples."
            )

    def _freeze(self, reason: str) -> None:
        """The state stays a finding."""
        self.example = {n: x for n, x in self.example.items() if n not in self.state}
        self.watch, self.carried, self.written = self._uncarried, None, {}
        self.watch.problem = f"{self.watch.problem} {reason}".strip()

    def _find_writes(self, tensors: Tensors) -> None:
        given = self._bind(tensors)
        own = {name: value for name, value in given.items() if name != self.watch.extended}
        with torch.no_grad(), self.watch.borrowed(), Snapshot(own, weights=True) as before:
            by_name = Snapshot(tensors, weights=True)
            self._result(given)
            if before.changed(lambda _, now: torch.is_tensor(now)):
                raise UsageError("Only tensors of a fixed number can be written back.")
            self._replaced = {n for n, x in self._held_by(own).items() if x is not tensors[n]}
            names = [name for name in tensors if name in by_name.written() | self._replaced]
        self.written = {name: f"labkit_new_{name}" for name in names}

    def _held_by(self, given: dict[str, Any]) -> dict[str, torch.Tensor]:
        own = [name for name in given if name != self.watch.extended]
        names = tensor_names(*(self.arguments[name] for name in own))
        return dict(zip(names, tensors_in([given[name] for name in own]), strict=True))

    def _writing(self, tensors: Tensors) -> list[torch.Tensor]:
        """The result's tensors, and then the inputs that it wrote to, of which it gets copies."""
        given = self._bind({n: x.clone() if n in self.written else x for n, x in tensors.items()})
        result = self._result(given)
        if not torch.compiler.is_dynamo_compiling():
            (self.constants.store if self._exporting else self.constants.see)(result)
        held = self._held_by(given)
        return [*tensors_in(result), *(held[name].clone() for name in self.written)]

    def _whole(self, tensors: Tensors) -> dict[str, Any]:
        return self._bind(tensors) | {"": tensors}

    def _step(self, given: dict[str, Any]) -> list[torch.Tensor]:
        return self(**given[""])

    def name_as(self, call: Row) -> None:
        """Take an earlier bundle's names, by which its recipe and its clients know the tensors."""
        own, earlier = input_names(call["arguments"]), tensor_names(*call["arguments"].values())
        if own == list(self.example):
            self._name_inputs(earlier, list(self.example.values()))
        pairs = output_names(call["returns"], self.example), tensor_names(call["returns"])
        self._earlier_names = dict(zip(*pairs, strict=True))

    @property
    def axes(self) -> Axes:
        caches = [each for each in self.arguments.values() if "cache" in each.get("kind", "")]
        return find_axes(self.model, self.example, tensor_names(*caches))

    def call(self, outputs: list[str]) -> Row:
        """How it is called and what it returns. `outputs` name the returned tensors in order."""
        if self._is_slow and self.twin:
            return self.twin.call(outputs)
        stored = {name: as_stored(described) for name, described in self.arguments.items()}
        call: Row = {"positions": self.positions, "arguments": stored}
        call["defaults"] = {n: freeze(x) for n, x in self._defaults.items() if n not in stored}
        call["in_effect"] = self._in_effect()
        unsaid = self._defaults | call["in_effect"]
        call["required"] = [
            name
            for name, described in stored.items()
            if "value" in described and not is_same(described, unsaid.get(name))
        ]
        given = self._bind({name: x.clone() for name, x in self.example.items()})
        with torch.no_grad(), self.watch.borrowed(), Snapshot(given, weights=False):
            result, names = self._result(given), iter(outputs)
            call["returns"] = as_stored(describe(result, lambda _: next(names)), constant)
            known = dict(zip(map(id, tensors_in(result)), outputs, strict=False))
            if name := self.watch.extended:
                call |= {"updates": name, "update": describe(given[name], lambda x: known[id(x)])}
        for part in (*parts_of(call["returns"]), *parts_of(call.get("update", {}))):
            if "seen" in part:
                part["tokens"], call["counts_tokens"] = self._token_axes(part.pop("seen")), True
        if self.carried:
            call |= {"state": self.state, "writes": self.written, "calls": self.carried.calls}
            call["replaces"] = sorted(self._replaced)
        return call

    def _in_effect(self) -> Row:
        """The switches whose value changes nothing, whether it is said or not."""
        parameters = inspect.signature(self.model.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        config = getattr(self.model, "config", None)
        names = [n for n, default in self._defaults.items() if default is None]
        names += [name for name in _SWITCHES if takes_any and name not in parameters]
        values = {name: getattr(config, name, _SWITCHES.get(name)) for name in names}
        values = {name: value for name, value in values.items() if isinstance(value, bool)}

        @lru_cache
        def result(name: str, value: bool | None) -> tuple[Row, list[torch.Tensor]]:
            given = self._bind({n: x.clone() for n, x in self.example.items()})
            leading = [] if self.by_name else [given.pop(n) for n in list(given)]
            given.pop(name, None)
            with torch.no_grad(), self.watch.borrowed(), torch.random.fork_rng([]):
                got = self.model(*leading, **given, **({} if value is None else {name: value}))
            return as_stored(describe(got, lambda _: ""), constant), tensors_in(got)

        found = {}
        for name, value in values.items():
            with suppress(Exception):  # It need not take them.
                said = result(name, value)
                unsaid = result(name if name in self.arguments else "", None)
                if said[0] == unsaid[0] and self.watch.same(said[1], unsaid[1]):
                    found[name] = value
        return found

    def require_alike(self, where: str, sample: Any) -> None:
        """A sample is one more call of the same export."""
        if isinstance(sample, tuple | list):
            sample = dict(zip(self.positions, sample, strict=False))
        for name, value in sample.items() if isinstance(sample, Mapping) else ():
            if "value" in (described := self.arguments.get(name, {})):
                gather(as_stored(described), value, f"in {where}, {name}", {})
            elif not described and self.by_name and name in self._defaults:
                gather(freeze(self._defaults[name]), value, f"in {where}, {name}", {})

    def advice(self, profile: Profile) -> list[str]:
        """Notes on an export that takes less than the user may think."""
        notes = []
        if self.traced:
            notes.append(
                "torch.export cannot take the model, so it was traced. A trace keeps the course of "
                "one run, and was therefore also compared with torch on other values."
            )
        for name, described in self.arguments.items():
            if described.get("kind") != "cache":
                continue
            if (first := self.example.get(f"{name}_0")) is None:
                notes.append(
                    f"{name} is empty, so only a first call was exported. To decode, "
                    "give the cache that one returns."
                )
            elif f"{name}_0" not in profile:
                batch, heads, length, width = first.shape
                three = (spell_shape((batch, heads, n, width)) for n in (0, length, 8 * length))
                notes.append(
                    f"{name} is fixed at {length} tokens. For prompts and decoding in one bundle, "
                    f"give the tokens a range in --shapes, and add {name}*:{'/'.join(three)}."
                )
        return notes

    def _bind(self, tensors: Tensors) -> dict[str, Any]:
        return {name: assemble(described, tensors) for name, described in self.arguments.items()}

    def _result(self, given: dict[str, Any]) -> Any:
        return self.model(**given) if self.by_name else self.model(*given.values())

    def _invoke(self, given: dict[str, Any]) -> list[torch.Tensor]:
        result = self._result(given)
        tensors = tensors_in(result)
        self.constants.see(result)
        if not self._outputs:
            if not tensors:
                raise ExportError("forward must return a tensor, or a tuple or dict of tensors")
            own = output_names(describe(result, lambda _: ""), self.example)
            same = own == list(self._earlier_names)
            self._outputs = list(self._earlier_names.values()) if same else own
            for name, past in given.items():  # Hugging Face's models extend theirs in place.
                if is_cache(past) and set(map(id, tensors)) >= set(map(id, tensors_in(past))):
                    self.watch.extended = name
        return tensors

    def _token_axes(self, seen: int) -> list[tuple[str, int]]:
        """The inputs' axes that add up to the tokens that a returned sliding window has `seen`."""
        cache = parts_of(self.arguments.get(self.watch.extended or "", {}))
        past = [(part["tensor"], 2) for part in cache if "tensor" in part][:1]
        new = seen - sum(self.example[name].shape[axis] for name, axis in past)
        fitting = [name for name, x in self.example.items() if x.shape[1:2] == (new,)]
        fitting.sort(key=lambda name: name not in ("decoder_input_ids", "input_ids"))
        if not fitting:
            raise UsageError(
                f"no input has the {new} tokens that the cache gains. {PAST_THE_WINDOW}"
            )
        return [*past, (fitting[0], 1)]

    def declared_inputs(self) -> list[ir.Value]:
        """The inputs' names, types and ranks. torch does not fix their sizes."""
        return [
            ir.val(name, ir.tensor(example.flatten()[:0].cpu()).dtype, [None] * example.dim())
            for name, example in self.example.items()
        ]

    def tensors(self, feeds: Feeds) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(feeds[name]).to(like) for name, like in self.example.items()}

    @property
    def twin(self) -> "TorchModel | None":
        """A copy on the GPU, once `copy_to_gpu` has made one that runs."""
        return self._twins[0] if self._twins else None

    def copy_to_gpu(self, feeds: Feeds) -> None:
        """The model has run on `feeds`. If that was slow, the copy now looks for its state."""
        self._is_slow, self.watch.patience = not self.watch.probed, None
        with suppress(Exception):  # It cannot be copied, does not fit, or is tied to the CPU.
            twin = _copy_of(self).cuda()
            twin.example = {name: tensor.cuda() for name, tensor in self.example.items()}
            self._twins = [twin]  # In a list, it is no part of this module.
            with Snapshot({"self": self.model}, weights=False) as before:
                if not self._twins_answer(feeds) or before.touched():  # By a hook of the copy's.
                    self._twins = []
        if self._is_slow and not self.twin:
            self.answer(feeds)

    def answer(self, feeds: Feeds, *, graph_ran: bool = False) -> list[np.ndarray]:
        """A bad index would spoil this process's CUDA, so the twin gets only what a graph took."""
        negative = any(a.dtype.kind == "i" and a.min(initial=0) < 0 for a in feeds.values())
        safe = self._is_slow and graph_ran and not negative
        return (self._twins_answer(feeds) if safe else None) or self.steered(feeds)

    def _twins_answer(self, feeds: Feeds) -> list[np.ndarray] | None:
        if twin := self.twin:
            with suppress(UsageError), torch_tf32(False):
                arrays = twin.answer(feeds)
                if self._is_slow:
                    self.watch.problem = self.watch.problem or twin.watch.problem
                    self.constants.problem = self.constants.problem or twin.constants.problem
                    self.repeatable &= twin.repeatable
                return arrays
        return None

    def steered(
        self, feeds: Feeds, evidence: Sequence[np.ndarray] = (), limit: float = 0
    ) -> list[np.ndarray]:
        """Its answer with the graph's noise, and with the graph's `evidence` for its choices."""
        steering = Steering(feeds, evidence, limit)
        needed = steering.noise or evidence
        try:
            tensors = self.tensors(feeds)
            may_fill_up = self.carried and any(x.is_cuda for x in tensors.values())
            checked = IndicesChecked() if may_fill_up else None
            result = self.watch.call(tensors, steering if needed else checked)
        except LabkitError:
            raise
        except Exception as error:
            raise UsageError(f"the model does not run on its inputs: {summary(error)}") from error
        self.repeatable &= not steering.noise
        return list(map(to_numpy, result))

    def in_half(self, feeds: Feeds) -> list[np.ndarray]:
        """What a copy of the model gives after `.half()`. It raises whatever the model does."""
        half = _copy_of(self).half().eval()
        tensors = {
            n: x.half() if x.is_floating_point() else x for n, x in self.tensors(feeds).items()
        }
        with torch.no_grad():
            return list(map(to_numpy, pytree.tree_leaves(half(**tensors))))

    def export(self, feeds: Feeds, profile: Profile, path: Path, named: Mapping[str, Axis]) -> None:
        """Axes that have a range are dynamic. The exporter finds which of them must be equal."""
        dynamic: dict[str, dict[int, str]] = {}
        example, axis_names = dict(feeds), self.axes
        for name, three in profile.items():
            axes = list(zip(*three, strict=True))
            if varying := {i: sizes for i, sizes in enumerate(axes) if sizes[0] != sizes[2]}:
                own = {i: str(axis_names[name][i]) for i in varying}
                dynamic[name] = {
                    i: own[i] if named.get(own[i]) == sizes else f"size_{len(dynamic)}_{i}"
                    for i, sizes in varying.items()
                }
                # The exporter takes an axis of size 1 for a fixed one.
                shape = [max(best, 2) if i in varying else best for i, best in enumerate(three[1])]
                example[name] = resized(feeds[name], shape)
        self._require_inside_windows(profile)
        path.parent.mkdir(exist_ok=True)
        by_name, self._exporting = ByName(self, list(self.example), {}), True
        given = self.example.keys() - self.state.keys()
        outputs = [*self._outputs, *self.written.values(), *self.state.values()]
        try:
            with Snapshot(self.arguments, weights=False):
                self.guards, self.traced = write_export(
                    by_name, self.watch, self.tensors(example), outputs, dynamic, path, spare=given
                )
        except ExportError as error:
            if self.carried:
                self._carry_less(error)
                return self.export(feeds, profile, path, named)
            error.args = (f"{error}\n  {self.watch.problem or ''}".strip(),)
            raise
        finally:
            self._exporting = False

    def _carry_less(self, error: ExportError) -> None:
        """What is only written is no state. Otherwise the model may export with none carried."""
        unread = error.lost if self.state.keys() >= set(error.lost) else ()
        self._freeze("" if unread else f"With that as an input, {error}")
        if unread:
            self.carry(self._calls, (*self._unread, *unread))
        if self._twins:
            self.copy_to_gpu({name: to_numpy(x) for name, x in self.example.items()})

    def _require_inside_windows(self, profile: Profile) -> None:
        for name, described in self.arguments.items():
            for cache in (part for part in parts_of(described) if "windows" in part):
                for layer, pair in zip(cache["keys"], cache["items"], strict=True):
                    window, three = cache["windows"][layer], profile.get(pair["items"][0]["tensor"])
                    if window and three and three[2][2] >= window:
                        raise UsageError(
                            f"{name} holds at most {window - 1} tokens, and its range goes up to "
                            f"{three[2][2]}. {PAST_THE_WINDOW}"
                        )

    def _name_inputs(self, names: list[str], tensors: list[torch.Tensor]) -> None:
        self.example = dict(zip(names, tensors, strict=True))
        parts = (p for each in self.arguments.values() for p in parts_of(each) if "tensor" in p)
        for part, name in zip(parts, names, strict=True):
            part["tensor"] = name


def _copy_of(model: TorchModel) -> TorchModel:
    """A pickle also copies closures, but takes no parametrised layer or context variable."""
    with suppress(Exception):
        return pickle.loads(cloudpickle.dumps(model))
    return copy.deepcopy(model)
