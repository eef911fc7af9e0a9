"""The tables in docs/speed.md, and its chart, from the results."""

from pathlib import Path
from statistics import geometric_mean

from benchmarks.models import OTHERS

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, CHART = (
    ROOT / "benchmarks/results.json",
    ROOT / "docs/speed.md",
    ROOT / "docs/speed.svg",
)
MACHINE = "On one {gpu} with {cores} cores, PyTorch {torch} and TensorRT-RTX {tensorrt}.\n"
HEADING = "### Results\n\n"
OURS, PLAIN, GRAPHS = "poros_py", "Torch-TensorRT", "Torch-TensorRT with graphs"
MODES = {OURS: OURS, "Eager": "Eager", PLAIN: PLAIN, GRAPHS: PLAIN, "Inductor": "Inductor"}
COMPILERS = (OURS, PLAIN, "Inductor")
MAX_ERROR = 2e-2
"""In relative L2, against float32. A result beyond it is marked."""


def measured(row, mode, what):
    return row[MODES[mode]]["cold"].get(mode, {}).get(what)


def seconds(row, kind, phase):
    return row[kind][phase].get("seconds")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def shown(value, spec):
    return "fails" if value is None else format(value, spec)


def latency(rows):
    def cells(row):
        best = min(filter(None, (measured(row, mode, "ms") for mode in MODES)))
        for mode in MODES:
            ms, error = measured(row, mode, "ms"), measured(row, mode, "error")
            text = f"**{ms:.3f}**" if ms == best else shown(ms, ".3f")
            yield text if ms is None or error <= MAX_ERROR else f"{text} (off by {error:.0e})"

    body = (
        [name, *cells(row), shown(measured(row, OURS, "error"), ".0e")]
        for name, row in rows.items()
    )
    return table(["Model, batch", *MODES, "Our error"], body)


def costs(rows):
    def cells(row):
        for kind in COMPILERS:
            yield ", ".join(shown(seconds(row, kind, phase), ".1f") for phase in ("cold", "warm"))
        yield ", ".join(
            shown(measured(row, mode, "mb"), ".0f") for mode in (OURS, PLAIN, GRAPHS, "Inductor")
        )

    header = ["Model, batch", *(f"{kind}: cold, warm" for kind in COMPILERS), "MiB"]
    return table(header, ([name, *cells(row)] for name, row in rows.items()))


def summary(rows):
    def fastest_peer(row):
        return min(filter(None, (measured(row, mode, "ms") for mode in MODES if mode != OURS)))

    def line(title, upper, lower):
        found = {n: a / b for n, row in rows.items() if (a := upper(row)) and (b := lower(row))}
        if not found:
            return [title, "fails", "", ""]
        least, most = min(found, key=found.get), max(found, key=found.get)
        ends = (f"{found[name]:.2f} ({name})" for name in (least, most))
        count = "" if len(found) == len(rows) else f", of {len(found)} rows"
        return [title, f"{geometric_mean(found.values()):.2f}{count}", *ends]

    def of(mode, what):
        return lambda row: measured(row, mode, what)

    def compiling(kind, phase):
        return lambda row: seconds(row, kind, phase)

    lines = [
        *(
            line(f"Speed against {mode}", of(mode, "ms"), of(OURS, "ms"))
            for mode in list(MODES)[1:]
        ),
        line("Speed against each row's fastest peer", fastest_peer, of(OURS, "ms")),
        *(
            line(
                f"Our {phase} compile over {PLAIN}'s",
                compiling(OURS, phase),
                compiling(PLAIN, phase),
            )
            for phase in ("cold", "warm")
        ),
        *(
            line(f"Our GPU memory over that of {m}", of(OURS, "mb"), of(m, "mb"))
            for m in (PLAIN, GRAPHS)
        ),
    ]
    return table(["Ratio", "Geometric mean", "Least", "Most"], lines)


def own(rows):
    def error(row):
        return format(row["error"], ".0e") if isinstance(row.get("error"), float) else ""

    body = ([name, shown(row.get("ms"), ".3f"), error(row)] for name, row in rows.items())
    return table(["Case", "Milliseconds", "Relative L2 error"], body)


def traffic(rows):
    """Each contender's traffic, over the static engine of its model."""

    def cells(name, row):
        model = name.partition(":")[0]
        loaded = rows.get(f"{name}, loaded", {})
        for key, base in (("ms", "static"), ("opt_ms", "static"), ("rung_ms", "static at a rung")):
            ms, static = row.get(key), rows[f"{model}: {base}"].get("ms")
            yield f"{ms:.3f} ({ms / static:.2f}x)" if ms and static else "fails" * (key == "ms")
        for values, key, spec in (
            (loaded, "slowest_ms", ".0f"),
            (loaded, "host_growth", "+.1%"),
            *((row, each, ".0f") for each in ("seconds", "file_mb", "graph_mb")),
        ):
            yield format(values[key], spec) if key in values else ""

    header = ["Case", "Traffic", "At opt", "At a rung", "Slowest call", "Host memory"]
    listed = [x for x in rows if "static" not in x and not x.endswith("loaded")]
    body = ([name, *cells(name, rows[name])] for name in listed)
    return table([*header, "Compile, s", "File, MiB", "Buffers, MiB"], body)


def generation(rows):
    def cells(row):
        for key, spec in (("tokens_per_second", ".0f"), ("seconds", ".0f"), ("agreement", ".1%")):
            yield shown(row.get(key), spec)

    header = ["Contender", "Tokens a second", "Seconds to set up", "Tokens that eager picks too"]
    return table(header, ([name, *cells(row)] for name, row in rows.items()))


TABLES = {
    "traffic": (traffic, "Milliseconds a call where shapes vary, and that over a static engine's"),
    "generation": (generation, "`generate` for a Llama of 1.1B parameters, in fp16 at batch 1"),
    "own": (own, "What our options cost, the host's time for a call, and PP-OCR"),
}


def section(results):
    peers, machine = results["peers"]["rows"], results["peers"]["machine"]
    others = {name: row for name, row in peers.items() if name.rpartition(", ")[0] in OTHERS}
    parts = [
        MACHINE.format(**machine),
        summary({name: row for name, row in peers.items() if name not in others}),
        *(["The same for the other kinds of model:\n", summary(others)] if others else []),
        f"![Each peer's latency over poros_py's]({CHART.name})\n",
        "Milliseconds a call, and our relative L2 error against float32:\n",
        latency(peers),
        f"Seconds to compile, and MiB held by {OURS}, {PLAIN}, {GRAPHS} and Inductor:\n",
        costs(peers),
    ]
    for part, (render, title) in TABLES.items():
        if part in results:
            if results[part]["machine"] != machine:
                machine = results[part]["machine"]
                parts += [f"The rest is from another run. {MACHINE.format(**machine)}"]
            parts += [f"{title}:\n", render(results[part]["rows"])]
    return "\n".join(parts)


def filled(text, results):
    """The results are the page's last section."""
    return text[: text.index(HEADING)] + HEADING + section(results)


def chart(rows):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.44 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, mode in enumerate((PLAIN, GRAPHS, "Inductor")):
        pairs = ((measured(row, mode, "ms"), measured(row, OURS, "ms")) for row in rows.values())
        ratios = [theirs / ours if theirs and ours else 0 for theirs, ours in pairs]
        axes.barh([n + (place - 1) * 0.27 for n in range(len(rows))], ratios, 0.27, label=mode)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set_xlabel("The peer's latency over poros_py's; right of the line, poros_py is faster")
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "poros_py"}):
        figure.savefig(CHART, metadata={"Date": None})


def write(results):
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
    chart(results["peers"]["rows"])
