"""Outcomes, and the files that hold them: one line of JSON for each, so that files merge."""

import dataclasses
import enum
import json
from dataclasses import dataclass, field
from pathlib import Path


class Stage(enum.StrEnum):
    CONSTRUCT = "construction"
    COMPILE = "compile"
    CONSTANTS = "compile with constant image sizes"
    OPTIMIZE = "optimize"


class Verdict(enum.StrEnum):
    COMPILES = "compiles"
    FALLS_BACK = "falls back"
    OPTIMIZES = "optimizes"
    NO_ENGINE = "no engine"
    REFUSED = "refused"
    TIMES_OUT = "times out"
    OUT_OF_MEMORY = "out of memory"
    WRONG = "wrong"
    RAISES = "raises"
    CRASHES = "crashes"
    NOT_CONSTRUCTED = "not constructed"


RIGHT = (Verdict.COMPILES, Verdict.FALLS_BACK, Verdict.OPTIMIZES)
FAULTS = (Verdict.WRONG, Verdict.RAISES, Verdict.CRASHES)


@dataclass
class Outcome:
    model: str
    verdict: Verdict
    reasons: list[str] = field(default_factory=list)
    note: str = ""
    """What a user would give the model that the sweep did not."""
    has_constants: bool = False
    """Whether it compiled only with its image sizes given as `Input(constant=...)`."""
    sources: list[str] = field(default_factory=list)
    """The lines of the ops that fall back."""
    share: float = 0.0
    """Of the parameters, those in the parts that `optimize` compiled."""
    refusal: str = ""
    """Why `compile` refused the model, if it did."""
    refusal_seconds: float = 0.0
    """The CPU time that it took to do so."""
    seconds: float = 0.0
    """The CPU time of the model's process and the builder's workers."""
    executor: str = ""
    versions: str = ""
    sizes: str = ""
    revision: str = ""
    """The commit of poros_py."""
    finished: float = 0.0
    """When, in seconds since the epoch."""


def append(file: Path, outcome: Outcome) -> None:
    """Starts on a line of its own, in case a run was killed while it wrote."""
    with file.open("a", encoding="utf-8") as lines:
        lines.write("\n" + json.dumps(dataclasses.asdict(outcome)))


def read(folder: Path) -> dict[tuple[str, str], Outcome]:
    """The latest outcome for each model and executor, from the files in or under the folder."""
    outcomes = []
    for file in folder.rglob("*.jsonl"):
        for line in file.read_text("utf-8", "replace").splitlines():
            try:
                fields = json.loads(line)
                outcomes.append(Outcome(**fields | {"verdict": Verdict(fields["verdict"])}))
            except json.JSONDecodeError:
                continue  # A line that was cut off. Its model runs again.
            except (TypeError, KeyError, ValueError) as error:
                raise ValueError(f"{file} holds no results of the sweep; move it away") from error
    outcomes.sort(key=lambda each: each.finished)
    return {(each.model, each.executor): each for each in outcomes}
