"""Orders the layers that the outputs need, and finds the insides of loops and conditionals."""

from collections import defaultdict
from collections.abc import Container, Iterable

from poros_py.errors import PorosError
from poros_py.network.records import Layer
from poros_py.simulator.steps import Block, Conditional, Evaluation, Loop, Step, tensors_read

_LOOP_ENTRIES = ("RECURRENCE", "ITERATOR")
_ENTRIES = (*_LOOP_ENTRIES, "CONDITIONAL_INPUT")
_EXITS = ("LOOP_OUTPUT", "CONDITIONAL_OUTPUT")


def schedule(layers: list[Layer], inputs: list[str], outputs: list[str]) -> Block:
    assertions = [Evaluation(layer) for layer in layers if layer.type == "ASSERTION"]
    block = _Scheduler(layers, inputs).block(outputs, set(layers), assertions)
    if strays := set(block.reads) - set(inputs):
        raise PorosError(f"tensor {min(strays)!r} is used outside its loop; add a loop output")
    return block


def _scope(layer: Layer) -> str | None:
    """The loop or conditional whose boundary this layer is part of."""
    return layer.parameters.get("loop", layer.parameters.get("conditional"))


class _Scheduler:
    def __init__(self, layers: list[Layer], inputs: list[str]) -> None:
        self._producers: dict[str, Layer] = {}
        self._consumers: dict[str, list[Layer]] = defaultdict(list)
        self._boundaries: dict[str | None, list[Layer]] = defaultdict(list)
        taken = set(inputs)
        for layer in layers:
            self._boundaries[_scope(layer)].append(layer)
            for name in tensors_read(layer):
                self._consumers[name].append(layer)
            for name in layer.outputs:
                if name in taken:
                    raise layer.error(f"another tensor is named {name!r} too; rename one")
                taken.add(name)
                self._producers[name] = layer

    def block(
        self, results: list[str], members: Container[Layer], checks: Iterable[Step] = ()
    ) -> Block:
        """The steps among `members` that `checks` and `results` need, depth first."""
        steps: list[Step] = []
        seen: set[str] = set()
        # A name asks for its producer; a step is popped once all that it reads is in place.
        pending: list[str | Step] = list(reversed(results))
        for check in checks:
            pending += [check, *check.reads]
        while pending:
            item = pending.pop()
            if not isinstance(item, str):
                steps.append(item)
                continue
            layer = self._producers.get(item)
            if item in seen or layer is None or layer not in members or layer.type in _LOOP_ENTRIES:
                continue
            step = self._step(layer)
            seen.update(step.writes)
            pending += [step, *reversed(step.reads)]
        return Block(steps, results)

    def _step(self, layer: Layer) -> Step:
        if layer.type not in _EXITS:
            return Evaluation(layer)
        parts: dict[str, list[Layer]] = defaultdict(list)
        for part in self._boundaries[_scope(layer)]:
            parts[part.type].append(part)
        inside, outputs = self._inside(_scope(layer)), parts[layer.type]
        if layer.type == "CONDITIONAL_OUTPUT":
            if len(parts["CONDITION"]) != 1:
                raise layer.error("its conditional needs one condition, and a name of its own")
            sides = [tensors_read(*outputs, slots=slice(side, side + 1)) for side in (0, 1)]
            branches = [self.block(results, inside) for results in sides]
            return Conditional(parts["CONDITION"][0], outputs, branches)
        limits = {limit["kind"]: limit for limit in parts["TRIP_LIMIT"]}
        if not limits or len(limits) != len(parts["TRIP_LIMIT"]):
            raise layer.error("its loop needs a trip limit, and a name of its own")
        scans = [output for output in outputs if output["kind"] != "LAST_VALUE"]
        tested = tensors_read(limits["WHILE"]) if "WHILE" in limits else []
        computed = tensors_read(*parts["RECURRENCE"], slots=slice(1, 2))
        computed += tensors_read(*scans, slots=slice(1))
        test, body = self.block(tested, inside), self.block(computed, inside)
        return Loop(limits, parts["RECURRENCE"], parts["ITERATOR"], outputs, test, body)

    def _inside(self, scope: str | None) -> set[Layer]:
        """The layers that depend on a scope's entries other than through its exits."""
        inside: set[Layer] = set()
        nested = {scope, None}
        pending = [layer for layer in self._boundaries[scope] if layer.type in _ENTRIES]
        while pending:
            layer = pending.pop()
            if layer in inside or (_scope(layer) == scope and layer.type in _EXITS):
                continue
            inside.add(layer)
            if _scope(layer) not in nested:  # An inner scope lies inside as a whole.
                nested.add(_scope(layer))
                pending += self._boundaries[_scope(layer)]
            pending += [user for name in layer.outputs for user in self._consumers[name]]
        return inside
