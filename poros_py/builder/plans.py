"""Finds or builds the plan of each network."""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from poros_py import replay
from poros_py.builder import workers
from poros_py.builder.cache import DiskCache
from poros_py.builder.jobs import job_of, release_pages
from poros_py.builder.keys import Keys, Settings, keys_of, machine_key
from poros_py.builder.limits import Limits, weight_bytes, worker_count
from poros_py.builder.timing_cache import timing_cache
from poros_py.builder.workers import Verdict
from poros_py.network.binding import IS_RTX, LOGGER, trt
from poros_py.network.definition import builder
from poros_py.network.records import NetworkRecord
from poros_py.options import Options
from poros_py.program import EngineSpec, Failure, Plan, Program, Stall
from poros_py.progress import say


def start_builder(options: Options) -> None:
    """Starts a worker ahead of the first build. Raises if TensorRT cannot start."""
    builder()
    if worker_count(0):
        workers.start_worker(options.device)


class Builder:
    """Makes plans. `known` holds plans and kernels by their keys, as a saved file does."""

    def __init__(self, options: Options, known: Mapping[str, Any]) -> None:
        self.meanwhile: Iterator[object] = iter(())
        """Other work for this thread, which is done a step at a time while workers build."""
        self._device = options.device
        self._cache = DiskCache.configured() if options.cache else None
        timings = None
        if self._cache and not IS_RTX:  # RTX times nothing as it builds.
            timings = str(self._cache.folder / f"{machine_key(self._device)}.timings")
        self.settings = Settings(
            options.workspace_bytes, options.describes_layers, timing_cache=timings
        )
        self._known = dict(known)
        self._new: set[str] = set()
        self._stale: set[str] = set()
        self._verdicts: dict[str, Verdict] = {}

    def build(self, programs: Sequence[Program]) -> list[list[Plan | Failure]]:
        """What came of each program's engines. Those not yet known are built side by side."""
        networks = [network for program in programs for network in program.networks]
        keys = {network: keys_of(network, self.settings, self._device) for network in networks}
        missing = {keys[each].plan: each for each in networks if self._is_missing(each, keys[each])}
        todo = list(missing.values())
        if todo:
            say(f"Building {len(todo)} engines" if todo[1:] else "Building an engine")
        with closing(self._built(todo)) as results:
            for done, (index, result) in enumerate(results, start=1):
                self._keep(keys[todo[index]], result)
                if done < len(todo):
                    say(f"Built {done} of {len(todo)} engines")
        specs = [spec for program in programs for spec in program.engines]
        self._try_kernels(
            {x: keys[x] for x, spec in zip(networks, specs, strict=True) if spec.chain_cuts}
        )
        return [
            [
                self._outcome(spec, network, keys[network])
                for spec, network in zip(program.engines, program.networks, strict=True)
            ]
            for program in programs
        ]

    def _try_kernels(self, doubtful: dict[NetworkRecord, Keys]) -> None:
        """Has workers compile kernels that may stall, since nothing could stop that here."""
        if not IS_RTX or self._device.type != "cuda" or not (count := worker_count(0)):
            return
        todo = [
            (network, plan)
            for network, keys in doubtful.items()
            if (plan := self.plan(keys)) and not plan.kernels
            if not self._has_verdict(keys, Limits.of(network, of_kernels=True))
        ]
        if not todo:
            return
        say("Compiling kernels")
        networks, plans = [network for network, _ in todo], [plan.data for _, plan in todo]
        results = workers.build_in_workers(networks, self.settings, self._device, count, plans)
        with closing(results):
            for index, result in results:
                keys = doubtful[networks[index]]
                if not isinstance(result, Verdict):
                    self._put(keys.kernels, result)
                elif result.limits or result.is_remembered:  # Loading will meet any other failure.
                    self._keep(keys, result)

    def plan(self, keys: Keys) -> Plan | None:
        """The plan that is known under these keys."""
        if (data := self._get(keys.plan)) is None:
            return None
        kernels = self._get(keys.kernels) if self._device.type == "cuda" else None
        return Plan(data, keys.plan, kernels, keys.kernels, keys.plan in self._new)

    def loaded(self, plan: Plan, new_kernels: bytes) -> None:
        """Keeps the kernels that loading the plan compiled, if it compiled any."""
        release_pages(plan.data)
        if new_kernels:
            self._put(plan.kernels_key, new_kernels)

    def _put(self, key: str, data: Any) -> None:
        self._known[key] = data
        self._stale.discard(key)
        if self._cache:
            self._cache.put(key, data)
            release_pages(data)

    def forget(self, plan: Plan) -> None:
        """Has a plan that TensorRT cannot load built again."""
        self._stale.add(plan.key)

    def _get(self, key: str) -> Any:
        if key not in self._known and self._cache and (data := self._cache.get(key)):
            self._known[key] = data
        return None if key in self._stale else self._known.get(key)

    def _is_missing(self, network: NetworkRecord, keys: Keys) -> bool:
        return self._get(keys.plan) is None and not self._has_verdict(keys, Limits.of(network))

    def _has_verdict(self, keys: Keys, allowed: Limits) -> bool:
        """Whether it is known to fail, in this compile or in one with limits as high as these."""
        if keys.plan not in self._verdicts and (data := self._get(keys.verdict)):
            reason, passed = json.loads(data)
            limits = passed and Limits(*passed)
            if not limits or all(a <= b for a, b in zip(allowed, limits, strict=True)):
                self._verdicts[keys.plan] = Verdict(reason, limits)
        return keys.plan in self._verdicts

    def _keep(self, keys: Keys, result: Any) -> None:
        if isinstance(result, Verdict):
            self._verdicts[keys.plan] = result
            if result.is_remembered:
                self._put(keys.verdict, json.dumps([result.reason, result.limits]).encode())
        else:
            self._new.add(keys.plan)
            self._put(keys.plan, result)

    def _outcome(self, spec: EngineSpec, network: NetworkRecord, keys: Keys) -> Plan | Failure:
        if (verdict := self._verdicts.get(keys.plan)) is None:
            plan = self.plan(keys)
            assert plan is not None
            return plan
        if verdict.limits is None:
            return Failure(spec.keys, verdict.reason, network)
        stall = Stall(spec.keys, verdict.reason, network)
        stall.cuts = spec.chain_cuts
        return stall

    def _built(self, networks: Sequence[NetworkRecord]) -> Generator[tuple[int, Any], None, None]:
        count = worker_count(max(map(weight_bytes, networks), default=0))
        away = [i for i, network in enumerate(networks) if count and network.native is None]
        results = workers.build_in_workers(
            [networks[i] for i in away], self.settings, self._device, count, (), self.meanwhile
        )
        with closing(results):
            yield from ((away[position], result) for position, result in results)
        for index in sorted(set(range(len(networks))) - set(away)):
            # Classic TensorRT builds for the current GPU. -1 leaves that as it is.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                result = build_here(networks[index], self.settings)
            yield index, result


def build_here(network: NetworkRecord, settings: Settings) -> bytes | Verdict:
    """Builds in this process, with no limits."""
    maker, job = trt.Builder(LOGGER), job_of(network, settings, lambda weight: weight.data_ptr())
    LOGGER.take_errors()
    try:
        raw = network.native.raw if network.native else None
        raw = raw or replay.network_of(trt, maker, job, lambda held: int(held[2]))
    except replay.NotReplayed as error:
        return workers.refusal(str(error))
    maker = builder() if network.native else maker  # A network is built by its own builder.
    config = replay.config_of(trt, maker, job)
    with timing_cache(config, settings.timing_cache):
        plan = maker.build_serialized_network(raw, config)
    return workers.refusal(LOGGER.take_errors()) if plan is None else bytes(plan)
