"""Has Paddle translate a `.pdmodel`, the protobuf format of Paddle 2, to PIR JSON."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from poros_py.errors import PorosError, first_line
from poros_py.frontends.paddle.params import read_weights, write_weights
from poros_py.frontends.paddle.program import Program
from poros_py.frontends.paddle.reader import read_program


def translate(model: Path, target: Path) -> Program:
    """Writes the program to `target`, and returns it."""
    if find_spec("paddle") is None:
        raise PorosError(
            f"{model} is in Paddle's legacy format, which only Paddle can translate; "
            "run `pip install paddlepaddle==3.3.1`, or translate it where Paddle is installed with "
            "`python -m poros_py.frontends.paddle OLD.pdmodel NEW.json`"
        )
    import paddle

    core = paddle.base.core
    try:
        description = core.ProgramDesc(model.read_bytes())
        if description.num_blocks() == 0:
            raise ValueError("it is empty")
        _spell_out_reductions(description)
        core.serialize_pir_program(paddle.pir.translate_to_pir(description), str(target))
    except Exception as error:  # Paddle's C++ errors arrive as many built-in types.
        raise PorosError(
            f"Paddle cannot translate {model}: {first_line(error)}; export the model with Paddle 3"
        ) from error
    # Translation drops unused variables, which the weights file may still hold.
    stored = [
        variable.name()
        for variable in description.block(0).all_vars()
        if variable.persistable() and variable.type() == core.VarDesc.VarType.DENSE_TENSOR
    ]
    return replace(read_program(target, file=str(model)), unused=tuple(stored))


def _spell_out_reductions(description: Any) -> None:
    """Translation loses `reduce_all`, and would reduce only over the axes that it overrides."""
    for block in map(description.block, range(description.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            if (
                op.type().startswith("reduce_")
                and op.has_attr("reduce_all")
                and op.attr("reduce_all")
            ):
                operand = block.find_var_recursive(op.input("X")[0].encode())
                op._set_attr("dim", list(range(len(operand.shape()))))


def convert(model: Path, target: Path) -> None:
    """Writes the translated program and its weights, as a model that loads without Paddle."""
    program = translate(model, target)
    weights = read_weights(model, program.parameters.values(), program.unused)
    write_weights(target.with_suffix(".pdiparams"), weights)
