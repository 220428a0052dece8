"""Draws the benchmark's result. Only this module needs matplotlib, and it imports it late."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import Error
from . import report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def check(file: str) -> None:
    """Raises what `save` would, before any work. It leaves the file as it was."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ValueError(
            f"--plot needs matplotlib, which cannot be imported ({error}); pip install 'ferry-ep[plot]'"
        ) from None
    # PGF would need a LaTeX installation.
    kinds = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})
    if Path(file).suffix[1:].lower() not in kinds:
        raise ValueError(f'--plot is "{file}"; end it with one of {", ".join(f".{kind}" for kind in kinds)}')
    existed = os.path.lexists(file)
    try:
        Path(file).open("ab").close()
    except OSError as error:
        raise ValueError(
            f'--plot is "{file}", which cannot be written ({error.strerror}); name one in a writable folder'
        ) from None
    if not existed:
        os.unlink(file)


def save(result: dict[str, Any], file: str) -> None:
    try:
        draw(result).savefig(file, dpi=130)
    except OSError as error:
        raise Error(f'the plot cannot be written to "{file}" ({error.strerror}); name another') from error


def draw(result: dict[str, Any]) -> "Figure":
    # A figure without pyplot needs no display.
    from matplotlib.figure import Figure

    panels = 3 if result["spare_experts"] else 2
    figure = Figure(figsize=(5.5 * panels, 4.8), layout="constrained")
    _draw_times(figure.add_subplot(1, panels, 1), result)
    _draw_traffic(figure, figure.add_subplot(1, panels, 2), result)
    if result["spare_experts"]:
        _draw_loads(figure.add_subplot(1, panels, 3), result)
    nodes = f", in {result['nodes']} nodes" if result["nodes"] > 1 else ""
    wrong = "" if result["verified"] else "\nSOME RESULTS ARE WRONG"
    figure.suptitle(f"{report.ranks_line(result)}{nodes}\n{report.batch_line(result)}{wrong}", fontsize=11)
    return figure


def _draw_times(axes: "Axes", result: dict[str, Any]) -> None:
    times = result["plot"]["times"]
    for index, name in enumerate(dict.fromkeys(point["name"] for point in times)):
        points = [point for point in times if point["name"] == name]
        tokens = [point["tokens"] for point in points]
        for key, who, style in (
            ("us", "Ferry", "o-"),
            ("baseline_us", f"torch over {result['baseline']}", "x--"),
        ):
            if points[0][key] is not None:
                values = [point[key] for point in points]
                axes.plot(tokens, values, style, color=f"C{index}", label=f"{name}: {who}")
    axes.set(xscale="log", yscale="log", xlabel="tokens a rank", ylabel="microseconds")
    ticks = sorted({point["tokens"] for point in times})
    axes.set_xticks(ticks, labels=map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set_title("FP8 dispatch and combine" if result["decode"] else "BF16, by expert", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)


def _draw_traffic(figure: "Figure", axes: "Axes", result: dict[str, Any]) -> None:
    from matplotlib.ticker import MaxNLocator

    rows, nodes = result["plot"]["rows"], result["plot"]["nodes"]
    image = axes.imshow(rows, vmin=0, cmap="viridis", interpolation="nearest")
    figure.colorbar(image, ax=axes, label="tokens")
    for rank in range(1, len(nodes)):
        if nodes[rank] != nodes[rank - 1]:
            axes.axhline(rank - 0.5, color="white", linewidth=2)
            axes.axvline(rank - 0.5, color="white", linewidth=2)
    if len(rows) <= 8:
        peak = max(map(max, rows))
        for source, counts in enumerate(rows):
            for rank, count in enumerate(counts):
                color = "black" if count > peak / 2 else "white"
                axes.text(rank, source, str(count), ha="center", va="center", color=color, fontsize=8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="to the experts of rank", ylabel="from rank")
    axes.set_title(
        "Traffic of one dispatch" + ("; lines separate the nodes" if max(nodes) else ""), fontsize=10
    )


def _draw_loads(axes: "Axes", result: dict[str, Any]) -> None:
    from matplotlib.ticker import MaxNLocator

    names = {"rows_before": "before", "rows_after": f"with spare_experts={result['spare_experts']}"}
    for shift, (key, name) in zip((-0.2, 0.2), names.items(), strict=True):
        rows = result["balance"][key]
        label = f"{name}: at most {report.peak(rows):.2f} x the mean"
        axes.bar([rank + shift for rank in range(len(rows))], rows, width=0.4, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="rank", ylabel="rows")
    axes.margins(y=0.2)
    axes.set_title("Load of the experts", fontsize=10)
    axes.legend(fontsize=9)
