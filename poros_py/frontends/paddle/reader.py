"""Reads PIR JSON, the program format of Paddle 3."""

import json
from pathlib import Path
from typing import Any, TypeVar

import torch

from poros_py.errors import PorosError, first_line
from poros_py.frontends.paddle.program import OMITTED, Block, Op, Parameter, Program
from poros_py.frontends.source import DeclaredInput

NEWEST_VERSION = 4
MAX_FILE_BYTES = 256 * 2**20
MAX_NESTING = 32
MAX_RANK = 9

_SAVE_AGAIN = "save it with paddle.jit.save or paddle.static.save_inference_model"
_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}
_DTYPES = {
    "bool": torch.bool,
    "i8": torch.int8,
    "ui8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
_DTYPE_NAMES = {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}
_OPTIMIZERS = {
    f"pd_op.{name}_" for name in ("sgd", "momentum", "adam", "adamw", "adagrad", "rmsprop", "lamb")
}
# Any other op whose name ends in an underscore overwrites its first operand.
_OVERWRITTEN_OPERAND = {
    "pd_op.assign_out_": 1,
    "pd_op.where_": 1,
    "pd_op.batch_norm_": None,
    "pd_op.array_pop": 0,
}
_LEGACY_UNSET = 1.7711300426541744e27
"""What Paddle 2 gives a variable that a loop sets first."""
_UNUSED = "__non_persistable"
"""Marks a parameter that inference does not use: a recurrent layer's state for dropout."""

T = TypeVar("T")


def read_program(path: Path, file: str | None = None) -> Program:
    """Reads and checks a program. Errors call it `file`, where that is not its path."""
    file = file or str(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PorosError(f"is larger than the {MAX_FILE_BYTES >> 20} MiB that a program may be")
        return _Reader().program(json.loads(path.read_text(encoding="utf-8-sig")), file)
    except PorosError as error:
        raise PorosError(f"{file} {error}") from None
    except OSError as error:
        raise PorosError(f"cannot read {file}: {error.strerror}; check the path") from None
    except RecursionError:
        raise PorosError(f"{file} {_too_deep()}") from None
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise PorosError(f"{file} is not a Paddle program ({cause}); {_SAVE_AGAIN}") from None


def _too_deep() -> PorosError:
    return PorosError(f"is nested more than {MAX_NESTING} levels deep; flatten its control flow")


def _expect(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [_expect(dict, item) for item in _expect(list, parent.get(key, []))]


def _attribute(tagged: dict[str, Any], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise _too_deep()
    kind = _expect(dict, tagged)["#"]
    if "VD" in tagged:
        return float(_expect(str, tagged["VD"]))
    if kind == "0.a_array":
        return [_attribute(item, depth + 1) for item in _objects(tagged, "D")]
    if kind == "1.a_dtype":
        name = _expect(str, tagged["D"])
        return None if name.startswith("Undefined") else _DTYPE_NAMES.get(name, name)
    return tagged.get("D")


def _tensor_type(result: dict[str, Any]) -> tuple[torch.dtype, tuple[int, ...]]:
    if result["TT"]["#"] != "0.t_dtensor":
        raise PorosError("has an input or parameter that is not a dense tensor; make it one")
    element, dims = _expect(list, result["TT"]["D"])[:2]
    name = _expect(str, element["#"]).removeprefix("0.t_")
    if name not in _DTYPES:
        raise PorosError(f"has a tensor of type {name!r}, which is not supported; save it as float")
    shape = tuple(_expect(int, size) for size in _expect(list, dims))
    if len(shape) > MAX_RANK or any(size < -1 for size in shape):
        raise ValueError(f"no tensor has the shape {list(shape[: MAX_RANK + 1])}")
    return _DTYPES[name], shape


def _type_if_tensor(result: dict[str, Any]) -> tuple[torch.dtype, tuple[int, ...]] | None:
    return _tensor_type(result) if result["TT"]["#"] == "0.t_dtensor" else None


def _is_placeholder(attributes: dict[str, Any], result: dict[str, Any]) -> bool:
    """A variable that a loop sets first enters it as a 0-d zero, typed as what it will hold."""
    if (attributes.get("shape"), attributes.get("value")) != ([], 0):
        return False
    return (declared := _type_if_tensor(result)) is None or bool(declared[1])


class _Reader:
    def __init__(self) -> None:
        self.parameters: dict[int, Parameter] = {}
        self.inputs: list[tuple[int, int, DeclaredInput]] = []
        self.outputs: list[tuple[int, int]] = []
        self.defined = {OMITTED}
        self.unused: list[str] = []
        self.op_count = 0
        self.placeholders: dict[int, dict[str, Any]] = {}

    def program(self, document: Any, file: str) -> Program:
        header = _expect(dict, _expect(dict, document)["base_code"])
        if header["magic"] != "pir":
            raise ValueError("its magic is not 'pir'")
        if (version := _expect(int, header["version"])) > NEWEST_VERSION:
            raise PorosError(
                f"has format version {version}, and the newest known is {NEWEST_VERSION}; "
                "save it with Paddle 3.3, or upgrade poros_py"
            )
        (top,) = self.blocks(_expect(dict, document["program"]), {OMITTED: OMITTED}, depth=0)
        if top.arguments:
            raise ValueError("its outermost block takes arguments")
        if not self.outputs:
            raise PorosError(f"has no outputs; {_SAVE_AGAIN}")
        inputs = sorted(self.inputs, key=lambda entry: entry[:1])
        outputs = sorted(self.outputs, key=lambda entry: entry[:1])
        body = Block(
            tuple(value for _, value, _ in inputs), top.ops, tuple(value for _, value in outputs)
        )
        declared = tuple(declared for *_, declared in inputs)
        return Program(file, declared, self.parameters, body, tuple(self.unused))

    def blocks(self, owner: dict[str, Any], scope: dict[int, int], depth: int) -> tuple[Block, ...]:
        return tuple(
            self.block(block, scope, depth)
            for region in _objects(owner, "regions")
            for block in _objects(region, "blocks")
        )

    def block(self, raw: dict[str, Any], outer: dict[int, int], depth: int) -> Block:
        """Reads a block of ops.

        `outer` maps each visible id to the id under which its value is kept.
        """
        if depth > MAX_NESTING:
            raise _too_deep()
        scope = dict(outer)
        arguments = tuple(self.define(item["#"], scope) for item in _objects(raw, "args"))
        ops = []
        for item in _objects(raw, "ops"):
            if item["#"] == "p":
                self.parameter(item, scope)
            elif op := self.op(item, scope, depth):
                ops.append(op)
        results = ops.pop().operands if ops and ops[-1].name == "cf.yield" else ()
        return Block(arguments, tuple(ops), results)

    def define(self, raw: object, scope: dict[int, int], kept_as: int | None = None) -> int:
        value = _expect(int, raw)
        if value in self.defined:
            raise ValueError(f"value {value} is defined twice")
        self.defined.add(value)
        scope[value] = value if kept_as is None else kept_as
        return scope[value]

    def parameter(self, raw: dict[str, Any], scope: dict[int, int]) -> None:
        result = _expect(dict, raw["O"])
        name = _expect(str, _expect(list, raw["A"])[3])
        value = self.define(result["%"], scope, OMITTED if _UNUSED in name else None)
        if value == OMITTED:
            self.unused.append(name)
        else:
            self.parameters[value] = Parameter(name, *_tensor_type(result))

    def op(self, raw: dict[str, Any], scope: dict[int, int], depth: int) -> Op | None:
        """Returns None for an op that only declares an input or an output."""
        dialect, _, short = _expect(str, raw["#"]).partition(".")
        name = f"{_DIALECTS.get(dialect, dialect)}.{short}"
        if name.endswith("_grad") or name in _OPTIMIZERS:
            raise PorosError(f"is a training program (it has {name}); {_SAVE_AGAIN}")
        attributes = {_expect(str, a["N"]): _attribute(a["AT"]) for a in _objects(raw, "A")}
        used = [_expect(int, item["%"]) for item in _objects(raw, "I")]
        if undefined := [value for value in used if value not in scope]:
            raise ValueError(f"{name!r} uses value {undefined[0]} before it is defined")
        operands = tuple(scope[value] for value in used)
        blocks = self.blocks(raw, scope, depth + 1)
        declared = _objects(raw, "O")
        target = self.overwritten(name, operands)
        results = tuple(
            self.define(item["%"], scope, None if index else target)
            for index, item in enumerate(declared)
        )
        if depth == 0 and name in ("pd_op.data", "pd_op.feed"):
            dtype, dims = _tensor_type(declared[0])
            shape = tuple(None if size == -1 else size for size in dims)
            described = DeclaredInput(_expect(str, attributes["name"]), dtype, shape)
            self.inputs.append((_expect(int, attributes.get("col", 0)), results[0], described))
            return None
        if depth == 0 and name == "pd_op.fetch":
            self.outputs.append((_expect(int, attributes["col"]), operands[0]))
            return None
        if name == "pd_op.full" and _is_placeholder(attributes, declared[0]):
            self.placeholders[results[0]] = declared[0]
        if name == "pd_op.assign_value" and attributes.get("values") == [_LEGACY_UNSET]:
            self.placeholders[results[0]] = declared[0]
        if name == "pd_op.while":
            attributes["unset"] = {
                index: _type_if_tensor(self.placeholders[value])
                for index, value in enumerate(operands[1:])
                if value in self.placeholders
            }
        self.op_count += 1
        layer = _expect(str, attributes.get("struct_name", "/"))
        if layer == "/":
            layer = f"op {self.op_count}"
        return Op(name, operands, results, attributes, blocks, layer, self.op_count)

    def overwritten(self, name: str, operands: tuple[int, ...]) -> int | None:
        """The operand whose storage the op's first result shares, if any."""
        if name in ("pd_op.share_data", "pd_op.share_data_"):
            return operands[0]
        index = _OVERWRITTEN_OPERAND.get(name, 0 if name.endswith("_") else None)
        if index is None:
            return None
        if parameter := self.parameters.get(operands[index]):
            raise PorosError(
                f"keeps state between calls: {name} writes to its parameter {parameter.name!r}; "
                "make the state an input and an output"
            )
        return operands[index]
