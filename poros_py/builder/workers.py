"""Runs builds in worker processes, side by side, and stops those that pass their limits."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from poros_py.builder.jobs import contents, job_in_file
from poros_py.builder.keys import Settings
from poros_py.builder.limits import MEMORY_VARIABLE, SECONDS_VARIABLE, WORKERS_VARIABLE, Limits
from poros_py.builder.worker import IDLE_SECONDS
from poros_py.errors import PorosError
from poros_py.network.binding import IS_RTX, log_warning, one_line, tensorrt_log, trt
from poros_py.network.records import NetworkRecord
from poros_py.runtime.heap import return_free_pages

_POLL_SECONDS = 0.2
_WALL_PER_CPU_SECOND = 20
"""Ends a build that hangs without computing."""


class Verdict(NamedTuple):
    """Why a network has no plan."""

    reason: str
    limits: Limits | None = None
    """Those that it ran past, if it did."""
    is_remembered: bool = False
    """Whether it is worth keeping in the cache: it is costly to reach, and sure to come again."""


class _Worker:
    """One process. `environment` is what it must have been started with to suit a build."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.last_used = environment, time.monotonic()
        self._is_ready = False
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever the process's default timeout is.
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        arguments = map(str, (theirs.fileno(), trt.__name__, os.getpid()))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-m", "poros_py.builder.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # Ctrl-C is for us to act on.
            )
        self.connection = Connection(ours.detach())

    def begin(self, network: NetworkRecord, settings: Settings, plan: Any) -> None:
        """Starts to build the network, or to compile the kernels of its plan if that is given."""
        self._limits = Limits.of(network, of_kernels=plan is not None)
        with tempfile.TemporaryFile() as weights:
            if plan is None:
                job = job_in_file(network, settings, weights)
            else:
                job = None
                weights.write(plan)
                weights.flush()
            return_free_pages()
            self._await_start()
            self._plan = tempfile.TemporaryFile()  # noqa: SIM115
            self._began = time.monotonic(), self._usage().seconds
            with contextlib.suppress(ConnectionError):  # `result` finds that it has ended.
                self.connection.send(job)
                for file in (weights, self._plan):
                    send_handle(self.connection, file.fileno(), self.process.pid)

    def result(self) -> Any:
        """The plan or a `Verdict`; None while it is still building."""
        if not self.connection.poll():
            return self._stall()
        with self._plan:
            try:
                is_built, messages = self.connection.recv()
            except (EOFError, ConnectionError):
                return self._crash()
            self.last_used = time.monotonic()
            self._take_output()
            for severity, message in messages:
                if severity == "WARNING":
                    log_warning(message)
            errors = one_line([message for severity, message in messages if severity != "WARNING"])
            return contents(self._plan) if is_built else refusal(errors)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self._output.close()

    def _await_start(self) -> None:
        try:
            self._is_ready = self._is_ready or self.connection.recv() == "ready"
        except (EOFError, ConnectionError):
            cause = self._take_output() or f"exit status {self.process.wait()}"
            raise PorosError(
                f"TensorRT cannot start in the builder's process ({cause}); run `poros doctor`, "
                f"or set {WORKERS_VARIABLE}=0 to build in this one"
            ) from None

    def _stall(self) -> Verdict | None:
        used, limits = self._usage(), self._limits
        waited = (time.monotonic() - self._began[0]) / _WALL_PER_CPU_SECOND
        if used.megabytes > limits.megabytes:
            excess, is_sure = f"{limits.megabytes:.0f} MB ({MEMORY_VARIABLE})", True
        elif (is_sure := used.seconds - self._began[1] > limits.seconds) or waited > limits.seconds:
            excess = f"{limits.seconds:.0f} s ({SECONDS_VARIABLE})"
        else:
            return None
        self.process.kill()
        self.process.wait()
        self._plan.close()
        return Verdict(f"TensorRT's builder ran past its limit of {excess}", limits, is_sure)

    def _crash(self) -> Verdict:
        status, last_words = self.process.wait(), self._take_output()
        if status == -signal.SIGKILL:
            return Verdict("TensorRT's builder was killed, likely for lack of memory", self._limits)
        if status >= 0:  # Python's own failure, such as a full disk, is no fault of the network's.
            raise PorosError(
                f"the builder's process failed ({last_words}); check that there is room in "
                f"{tempfile.gettempdir()} (TMPDIR), or set {WORKERS_VARIABLE}=0"
            )
        cause = signal.Signals(-status).name + (last_words and f": {last_words}")
        is_its_own = -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
        return Verdict(f"TensorRT's builder crashed ({cause})", None, is_its_own)

    def _usage(self) -> Limits:
        """CPU time, and resident memory that no file backs."""
        folder = Path(f"/proc/{self.process.pid}")
        user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        resident, shared = (folder / "statm").read_text().split()[1:3]
        return Limits(
            (int(user) + int(system)) / os.sysconf("SC_CLK_TCK"),
            (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE") / 1e6,
        )

    def _take_output(self) -> str:
        """Logs what TensorRT wrote to stdout and stderr, and gives its last line."""
        self._output.seek(0)
        text = self._output.read().decode(errors="replace").strip()
        self._output.truncate(0)
        if text:
            tensorrt_log.debug("%s", text)
        return text.rpartition("\n")[2][:300]


_idle: list[_Worker] = []
"""Threads share it without a lock, through `append` and `pop` alone."""


def refusal(errors: str) -> Verdict:
    return Verdict(f"TensorRT fails to build it: {errors}")


def start_worker(device: torch.device) -> None:
    """Has one ready for the first build, without waiting for it."""
    with _explained():
        _idle.append(_take(device))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PorosError(
            f"the builder cannot run ({error}); check that there is room in "
            f"{tempfile.gettempdir()} (TMPDIR), or set {WORKERS_VARIABLE}=0"
        ) from error


def build_in_workers(
    networks: Sequence[NetworkRecord],
    settings: Settings,
    device: torch.device,
    count: int,
    plans: Sequence[Any] = (),
    meanwhile: Iterable[object] = (),
) -> Generator[tuple[int, Any], None, None]:
    """Yields each network's index, with its plan or a `Verdict`, as soon as that is known.

    Given their `plans`, it yields their kernels for the device instead. In place of waiting, it
    takes steps of `meanwhile`.
    """
    waiting, busy = list(range(len(networks))), dict[int, _Worker]()
    allowed = 1  # Another is started only if a build outlasts the time that starting takes.
    steps = (True for _ in meanwhile)
    try:
        while waiting or busy:
            while waiting and len(busy) < allowed:
                index = waiting.pop(0)
                with _explained():
                    busy[index] = _take(device, needs_gpu=bool(plans))
                    busy[index].begin(networks[index], settings, plans[index] if plans else None)
            # Long work waits until all that can be built side by side has begun.
            has_worked = (not waiting or allowed == count) and next(steps, False)
            seconds = 0 if has_worked else _POLL_SECONDS
            if not wait([each.connection for each in busy.values()], seconds):
                allowed = count
            for index, worker in list(busy.items()):
                if (result := worker.result()) is not None:
                    _idle.append(busy.pop(index))
                    yield index, result
    finally:
        for worker in busy.values():
            worker.end()
        end_idle_workers(keep=0 if plans else 1)  # None is left holding GPU memory.


def _take(device: torch.device, needs_gpu: bool = False) -> _Worker:
    # An RTX plan serves every GPU, so its builder is spared the memory of a CUDA context.
    gpu = ""
    if device.type == "cuda" and (needs_gpu or not IS_RTX):
        gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    # Classic TensorRT needs a GPU to build, even for the simulator.
    environment = {"CUDA_VISIBLE_DEVICES": gpu} if gpu or IS_RTX else {}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("NVIDIA_")}
    with contextlib.suppress(IndexError):
        while worker := _idle.pop():
            is_fresh = time.monotonic() - worker.last_used < IDLE_SECONDS - 30
            if is_fresh and worker.environment == environment and worker.process.poll() is None:
                return worker
            worker.end()
    return _Worker(environment)


@atexit.register
def end_idle_workers(keep: int = 0) -> None:
    with contextlib.suppress(IndexError):
        while len(_idle) > keep:
            _idle.pop(0).end()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_idle.clear)  # They are the parent's.
