"""`poros new-converter`: a typed stub of a converter, and tests that fail until it is written."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

from poros_py.cli import flags
from poros_py.cli.check import Modules
from poros_py.cli.terminal import import_torch, show, working
from poros_py.errors import PorosError


def new_converter(
    op: Annotated[
        str,
        typer.Argument(
            metavar="OP",
            help="An op or one overload of it, as `poros check` names it: aten.sinc.default.",
            show_default=False,
        ),
    ],
    modules: Modules = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the two files.")
    ] = Path(),
    as_json: flags.Json = False,
) -> None:
    """Write a converter's stub from the op's schema, with tests that fail until it is filled in."""
    with working(as_json):
        import_torch()
        from poros_py.cli.choosing_ops import chosen_op, example_for
        from poros_py.testing import stubs

        overload, imports, notes = chosen_op(op, modules or [])
        name = stubs.function_name(overload)
        stub, tests = output / f"{name}.py", output / f"test_{name}.py"
        _refuse_existing([stub, tests])
        example, entry, more = example_for(overload)
        _write_new(
            {
                stub: stubs.converter_source(overload, imports),
                tests: stubs.tests_source(overload, example, entry),
            }
        )
    show(Written(str(overload), str(stub), str(tests), entry, notes + more), as_json)


@dataclass(frozen=True)
class Written:
    op: str
    converter: str
    tests: str
    opinfo: str | None
    """The OpInfo entry whose samples the tests use."""
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        yield from map(Text, self.notes)
        samples = f", with OpInfo's samples of {self.opinfo}" if self.opinfo else ""
        yield Text(f"Wrote {self.converter} for {self.op}, and its tests in {self.tests}{samples}.")
        yield Text("Fill in the converter, and run the tests with pytest.")


def _refuse_existing(paths: list[Path]) -> None:
    for path in paths:
        if path.exists() or path.is_symlink():
            raise PorosError(f"{path} exists, and is left as it is; choose a folder with --output")


def _write_new(sources: dict[Path, str]) -> None:
    """Writes all of the files or none, and replaces none."""
    made = []
    try:
        for path, source in sources.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                made.append(path)
                file.write(source)
    except OSError as error:
        for each in made:
            each.unlink()
        raise PorosError(
            f"{path} cannot be written ({error.strerror}); choose a folder with --output"
        ) from error
