"""Finds the largest parts that compile, agree with PyTorch and are faster than it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from poros_py.errors import PorosError
from poros_py.optimizing import checking
from poros_py.optimizing.calls import Kind
from poros_py.optimizing.checking import Checker, is_lowered_by_auto, tolerance_for
from poros_py.optimizing.compiling import StaysInPyTorch, compile_part
from poros_py.optimizing.fingerprint import Fingerprint
from poros_py.optimizing.parts import Part, Router
from poros_py.optimizing.ranges import Given
from poros_py.optimizing.report import InPyTorch
from poros_py.optimizing.results import Values, differences, exact_in_choices, is_a_choice, summary
from poros_py.optimizing.running import Key, Runner, Watch
from poros_py.progress import say, timed

_WORTH_AN_ENGINE = (
    *(nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)

log = logging.getLogger("poros_py")


@dataclass(eq=False)
class _Candidate:
    key: Key
    kind: Kind
    part: Part
    fingerprint: Fingerprint


def _is_cheap(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own, with no matmul or convolution of its own."""
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_torchs and not isinstance(module, _WORTH_AN_ENGINE)


def _is_glue(module: nn.Module, kind: Kind) -> bool:
    """Such a module's sizes follow the data in ways that one run does not show."""
    args, kwargs = kind.example.call()
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list)]
    return not list(module.parameters()) and any(torch.is_tensor(x) for each in lists for x in each)


def _takes_loose_images(module: nn.Module, kind: Kind) -> bool:
    """As a detector does. Its engines would serve one size, where its children get a batch."""
    args, kwargs = kind.example.call()
    first = next(iter((*args, *kwargs.values())), None)
    images = first if isinstance(first, list | tuple) else []
    are_images = all(torch.is_tensor(x) and x.ndim == 3 and len(x) == 3 for x in images)
    return bool(images) and are_images and any(isinstance(x, nn.Conv2d) for x in module.modules())


def _takes_image_sizes(module: nn.Module, kind: Kind) -> bool:
    """A height and a width for each image, as a detector's heads do. They would be compiled in."""

    def is_size(value: Any) -> bool:
        return isinstance(value, tuple) and list(map(type, value)) == [int, int]

    args, kwargs = kind.example.call()
    lists = (each for each in (*args, *kwargs.values()) if isinstance(each, list) and each)
    return any(all(map(is_size, each)) for each in lists) and bool(list(module.children()))


class Search:
    """Works from the outermost modules inwards. Each level takes one more run."""

    def __init__(
        self,
        model: Any,
        modules: Mapping[str, nn.Module],
        run: Callable[[Any], Any],
        ranges: Given,
        options: Mapping[str, Any],
    ) -> None:
        self._modules, self._ranges, self._options = modules, ranges, options
        self._run = Runner(model, modules, run)
        self._candidates: dict[Key, _Candidate] = {}
        self._passed: set[Key | str] = set()
        """What stays in PyTorch, so that its children are tried."""
        self._closed: set[Key] = set()
        """What stays in PyTorch with all of its children."""
        self._in_own_precision: set[Key] = set()
        self._with_growing_cache: set[Key] = set()
        self._expected: Values | None = None
        self._unrepeatable: set[str] = set()
        self.in_pytorch: list[InPyTorch] = []
        self.verdict = "not compared with the original's"
        self.seconds: dict[str, float] = {}

    def routers(self) -> dict[str, Router]:
        """Runs the search, and gives a router for each module that has parts."""
        is_settled = False
        while not is_settled:
            while self._compile_new_calls():
                pass
            with timed(self.seconds, "verify"):
                is_settled = not self._candidates or self._check_parts()
                if is_settled:
                    self._time_parts()
                    is_settled = self._check_the_run()
        return self._routers(list(self._candidates.values()), Router)

    def _routers(self, candidates: list[_Candidate], make: Callable[..., Any]) -> dict[str, Any]:
        routers: dict[str, Router] = {}
        for each in sorted(candidates, key=lambda x: (not x.part.decoder, -x.kind.seen.total())):
            path, each.part.calls = each.key[0], 0
            if path not in routers:
                routers[path] = make(self._modules[path], each.fingerprint, [])
            routers[path].parts.append(each.part)
            ignored = routers[path].fingerprint.ignored
            ignored += [x for x in each.fingerprint.ignored if x not in ignored]
        return routers

    def _leave(self, key: Key | str, reason: str, with_children: bool = False) -> None:
        path = key if isinstance(key, str) else key[0]
        left = InPyTorch(path, type(self._modules[path]).__name__, reason)
        self.in_pytorch += [] if left in self.in_pytorch else [left]
        if isinstance(key, str):
            self._passed.add(key)
            self._candidates = {k: v for k, v in self._candidates.items() if k[0] != key}
        else:
            (self._closed if with_children else self._passed).add(key)
            self._candidates.pop(key, None)

    def _compile_new_calls(self) -> bool:
        """Watches a run and compiles what is new in it. True if that leaves children to try."""
        say("Watching the run")
        watch, passed = Watch(self._modules, self._passed), set(self._passed)
        with timed(self.seconds, "watch"):
            result = self._run(watch.watchers)
        if self._expected is None:
            self._expected = result
            if not watch.kinds and not watch.unreadable:
                raise PorosError(
                    "run called no module of the model that it was given; "
                    "have it use its argument, as in lambda m: m(x), and if the model makes or "
                    "copies its modules when it is first used, use it once before poros.optimize"
                )
        for path, reason in watch.unreadable.items():
            self._leave(path, reason)
        for path, kinds in watch.kinds.items():
            for key, kind in (((path, key), kind) for key, kind in kinds.items()):
                if not (path in self._passed or key in self._candidates or key in self._closed):
                    with timed(self.seconds, "compile"):
                        self._compile(key, kind)
        left = (key if isinstance(key, str) else key[0] for key in self._passed - passed)
        return any(map(self._holds_modules, left))

    def _holds_modules(self, path: str) -> bool:
        prefix = f"{path}." if path else ""
        holds_others = any(each != path and each.startswith(prefix) for each in self._modules)
        return holds_others or bool(list(self._modules[path].children()))

    def _compile(self, key: Key, kind: Kind) -> None:
        path, module = key[0], self._modules[key[0]]
        if path and all(map(_is_cheap, module.modules())):
            self._leave(key, "it is too small to gain from an engine of its own", True)
            return
        if path and _is_glue(module, kind):
            self._leave(key, "it has no weights and takes a list, as pre- and postprocessing do")
            return
        if _takes_loose_images(module, kind) or _takes_image_sizes(module, kind):
            self._leave(key, "it takes a list of images, whose number and sizes are free to vary")
            return
        options = dict(self._options)
        kind.is_step &= key not in self._with_growing_cache
        if key in self._in_own_precision:
            options["precision"] = None
        try:
            part, fingerprint = compile_part(path, module, kind, self._ranges, options)
        except StaysInPyTorch as reason:
            self._leave(key, str(reason))
        else:
            self._candidates[key] = _Candidate(key, kind, part, fingerprint)

    def _reject(self, key: Key, reason: str, with_children: bool = False) -> None:
        """Leaves a part that differs in PyTorch, unless another way is yet to be tried."""
        if is_lowered_by_auto(self._candidates[key].part):
            self._in_own_precision.add(key)
            del self._candidates[key]
        elif self._candidates[key].part.decoder and not with_children:
            self._with_growing_cache.add(key)
            del self._candidates[key]
        else:
            self._leave(key, reason, with_children)

    def _checked_run(
        self, candidates: list[_Candidate], follows_engines: bool
    ) -> tuple[Values, bool]:
        """The run's result, and whether each part agreed with PyTorch on every call."""
        checkers = self._routers(candidates, partial(Checker, follows_engines=follows_engines))
        for each in candidates:
            each.part.findings.verified_calls = 0
        result, agrees = self._run(checkers.values()), True
        for each in candidates:
            checker = checkers[each.key[0]]
            if fault := checker.faults.get(each.part):
                self._reject(each.key, fault)
            elif not each.part.calls and not follows_engines:
                if sum(part.calls for part in checker.parts) and not checker.misses:
                    self._closed.add(each.key)  # Another part serves its calls too.
                    del self._candidates[each.key]
                    continue
                self._leave(each.key, next(iter(checker.misses), "a second run did not call it"))
            agrees &= each.key in self._candidates
        return result, agrees

    def _check_parts(self) -> bool:
        if not self._options.get("verify", True):
            return True
        say("Comparing each part with PyTorch, on the calls of the run")
        candidates = list(self._candidates.values())
        tolerance = exact_in_choices(tolerance_for([each.part for each in candidates]))
        result, agrees = self._checked_run(candidates, follows_engines=False)
        self._unrepeatable |= differences(result, self._expected or {}, tolerance).keys()
        return agrees

    def _time_parts(self) -> None:
        for each in list(self._candidates.values()):
            findings = each.part.findings
            if findings.milliseconds is None:
                say(f"Timing {each.key[0] or 'the model'}")
                router = Router(self._modules[each.key[0]], each.fingerprint, [each.part])
                checking.time_part(router, each.part, each.kind)
            ours, theirs = findings.milliseconds, findings.pytorch_milliseconds
            if ours is not None and theirs is not None and ours >= theirs:
                reason = f"engines take {ours:.3g} ms and PyTorch {theirs:.3g} ms"
                self._leave(each.key, reason, with_children=True)

    def _differences(self, candidates: list[_Candidate]) -> tuple[Values, dict[str, str]]:
        """The result of a run with these parts, and how it differs from the original's."""
        tolerance = exact_in_choices(tolerance_for([each.part for each in candidates]))
        try:
            result = self._run(self._routers(candidates, Router).values())
        except Exception as error:
            return {}, {"the run": f"raises {type(error).__name__}: {error}"}
        found = differences(result, self._expected or {}, tolerance)
        return result, {path: how for path, how in found.items() if path not in self._unrepeatable}

    def _check_the_run(self) -> bool:
        candidates, expected = list(self._candidates.values()), self._expected or {}
        if not candidates or not self._options.get("verify", True):
            self.verdict = "not compared with the original's" if candidates else "all in PyTorch"
            return True
        say("Comparing the whole run with the original")
        result, found = self._differences(candidates)
        if not found:
            self.verdict = self._agreement(expected)
            return True
        tolerance = exact_in_choices(tolerance_for([each.part for each in candidates]))
        is_rounding = False
        if result:
            # With PyTorch's side effects and the engines' values, only rounding can differ.
            again, agrees = self._checked_run(candidates, follows_engines=True)
            if not agrees:
                return False
            is_rounding = differences(again, result, tolerance).keys() <= self._unrepeatable
        lowered = [each for each in candidates if is_lowered_by_auto(each.part)]
        is_tie = any(is_a_choice(result.get(x), expected.get(x), tolerance) for x in found)
        if is_rounding and is_tie and not lowered:
            self.verdict = (
                "every call agrees with PyTorch, but a near tie falls the other way: "
                + summary(found)
            )
            log.warning("poros_py: %s", self.verdict)
            return True
        suspects = (lowered if is_rounding else []) or candidates
        alone = [x for x in suspects if len(suspects) == 1 or self._differences([x])[1]]
        for each in alone or [max(suspects, key=lambda x: x.part.findings.max_error)]:
            self._reject(each.key, f"with it the run differs: {summary(found)}", is_rounding)
        return False

    def _agreement(self, expected: Values) -> str:
        if self._unrepeatable:
            first = min(self._unrepeatable)
            log.warning("poros_py: the run is not verified in %s, which differs each time", first)
            return f"agrees with the original's, but for {first}, which differs each time"
        if not any(value is not None for value in expected.values()):
            return "not compared with the original's, since it returns nothing"
        return "agrees with the original's"
