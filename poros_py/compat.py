"""The interface of Baidu's Poros: `from poros_py import compat as poros`."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poros_py import compiled, progress
from poros_py.compiled import CompiledModel
from poros_py.compiler import Compilation
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import pytree
from poros_py.options import Options
from poros_py.runtime.heap import collect_before_serving, trim_heap
from poros_py.verification.tolerances import TOLERANCES

__all__ = ["PorosOptions", "compile", "load", "save"]


@dataclass(slots=True)
class PorosOptions:
    """Poros's options. docs/deploying.md says what each becomes."""

    device: str = "GPU"
    debug: bool = False
    use_fp16: bool = False
    max_workspace_size: int = 1 << 30
    is_dynamic: bool = False
    long_to_int: bool = True
    device_id: int = -1
    unconst_ops_thres: int = -1
    use_nvidia_tf32: bool = True
    preprocess_mode: int = 0
    unsupport_op_list: list[str] = field(default_factory=list)


def compile(
    module: torch.nn.Module,
    prewarm_inputs: Any,
    options: PorosOptions | Mapping[str, Any] | None = None,
) -> CompiledModel:
    """Compiles a module as Poros does.

    `prewarm_inputs` lists tuples of arguments: with `is_dynamic`, max, min and opt.
    """
    given = _checked(options)
    sets: Any = (
        [prewarm_inputs] if isinstance(prewarm_inputs, torch.Tensor | tuple) else prewarm_inputs
    )
    if not isinstance(sets, list) or not sets:
        raise PorosError("prewarm_inputs is no list of inputs; give a list of tuples of tensors")
    sets = [tuple(each) if isinstance(each, list | tuple) else (each,) for each in sets]
    inputs = _dynamic(sets) if given.is_dynamic else _fixed(sets)
    with _talking(given.debug), progress.shown():
        request = CompileInputs.of(_scripted(module, sets[0], given.preprocess_mode), inputs, None)
        executor, gpu = _executor(given)
        settings = Options.of(
            request.nearest_gpu,
            precision="fp16" if given.use_fp16 else "tf32" if given.use_nvidia_tf32 else None,
            torch_ops=given.unsupport_op_list,
            executor=executor,
            device=gpu,
            cache=True,
            pins=True,
            workspace_bytes=given.max_workspace_size,
            min_ops=None if given.unconst_ops_thres == -1 else given.unconst_ops_thres + 1,
        )
        model = CompiledModel(
            Compilation.of(request, settings, will_verify=True).finish(TOLERANCES)
        )
        trim_heap()
    if given.debug:
        print(model.report, file=sys.stderr)
    return model


def save(module: CompiledModel, path: str | os.PathLike[str]) -> None:
    if not isinstance(module, CompiledModel):
        raise PorosError(f"cannot save a {type(module).__name__}; give what `compile` returned")
    module.save(path)


def load(
    path: str | os.PathLike[str], options: PorosOptions | Mapping[str, Any] | None = None
) -> CompiledModel:
    """Reads a model that `save` wrote.

    Of the options, `device`, `device_id` and `debug` count; the file holds the rest.
    """
    given = _checked(options)
    executor, gpu = _executor(given)
    with _talking(given.debug):
        model = compiled.load(path, executor=executor, device=gpu)
    collect_before_serving()
    return model


def _checked(options: Any) -> PorosOptions:
    defaults = dataclasses.asdict(PorosOptions())
    if isinstance(options, Mapping | None):
        if unknown := (options or {}).keys() - defaults.keys():
            raise PorosError(
                f"there is no option {min(unknown)!r}; there are {', '.join(defaults)}"
            )
        options = PorosOptions(**(options or {}))
    if not isinstance(options, PorosOptions):
        raise PorosError(f"the options are a {type(options).__name__}; give PorosOptions or a dict")
    for name, default in defaults.items():
        if not isinstance(value := getattr(options, name), type(default)):
            raise PorosError(f"{name} is {value!r}; give a {type(default).__name__}")
    for name, least in {"device_id": -1, "unconst_ops_thres": -1, "max_workspace_size": 0}.items():
        if getattr(options, name) < least:
            raise PorosError(f"{name} is {getattr(options, name)}; give {least} or more")
    if options.preprocess_mode not in (0, 1):
        raise PorosError(f"preprocess_mode is {options.preprocess_mode}; 0 scripts and 1 traces")
    return options


def _executor(options: PorosOptions) -> tuple[str, int | None]:
    if options.device.upper() != "GPU":
        raise PorosError(
            f"device is {options.device!r}, but only NVIDIA GPUs are supported; set it to 'GPU'"
        )
    return "auto", None if options.device_id == -1 else options.device_id


def _scripted(module: Any, example: tuple[Any, ...], mode: int) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        return module
    try:
        return torch.jit.trace(module, example) if mode else torch.jit.script(module)
    except Exception as error:
        verb, other = ("traced", 0) if mode else ("scripted", 1)
        raise PorosError(
            f"the module cannot be {verb} ({first_line(error)}); try preprocess_mode = {other}"
        ) from error


def _fixed(sets: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    shapes = [pytree.tree_map_only(torch.Tensor, lambda x: str(x.shape), each) for each in sets]
    if any(each != shapes[0] for each in shapes):
        raise PorosError("the sets of prewarm_inputs differ in shape; set is_dynamic")
    return sets[0]


def _dynamic(sets: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    if len(sets) != 3 or len({str(pytree.tree_structure(each)) for each in sets}) > 1:
        raise PorosError("is_dynamic needs three like sets of prewarm_inputs: max, min and opt")

    def spanning(high: Any, low: Any, opt: Any) -> Any:
        if not isinstance(opt, torch.Tensor):
            if not high == low == opt:
                raise PorosError(f"an input varies from {low!r} to {high!r}; pass it as a tensor")
            return opt
        sizes = list(zip(low.shape, opt.shape, high.shape, strict=False))
        if any(not a <= b <= c for a, b, c in sizes):
            raise PorosError(f"prewarm_inputs has sizes {sizes}; order its sets max, min, opt")
        return Input(min=low.shape, max=high.shape, example=opt)

    return tuple(pytree.tree_map(spanning, *sets))


@contextlib.contextmanager
def _talking(debug: bool) -> Iterator[None]:
    log, handler = logging.getLogger("poros_py"), logging.StreamHandler()
    level = log.level
    if debug:
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
