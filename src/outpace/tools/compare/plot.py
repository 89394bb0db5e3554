"""Draw learning curves, at the width of a paper's text."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

from outpace.config.files import PathLike
from outpace.run.seeds import Band
from outpace.tools.report.outputs import write_output
from outpace.utils.files import refuse_to_overwrite
from outpace_worker import names
from outpace_worker.errors import UsageError, printable

_SIGNATURE = "Made by Outpace"  # Marks a file as safe to overwrite.
_FORMATS = ("pdf", "svg", "png")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_DASHES = "-", "--", ":", "-."
_TIME_UNITS = (3 * 3600, 3600, "h"), (180, 60, "min"), (0, 1, "s")  # From this long a run on.
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A run's name may have a $.
}


def checked_path(plot: PathLike) -> Path:
    path = Path(names.full_path(plot))
    if path.suffix[1:].lower() not in _FORMATS or path.is_dir():
        raise UsageError(f"Give --plot a file that ends in .pdf, .svg or .png, not {path}.")
    refuse_to_overwrite(path, _SIGNATURE.encode(), "--plot")
    return path


def write(path: Path, curves: Mapping[str, Mapping[str, Band | None]]) -> None:
    """`curves` has each group's band against `steps`, and against `seconds`."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    longest = max(each.x[-1] for own in curves.values() if (each := own["seconds"]))
    _, seconds, unit = next(each for each in _TIME_UNITS if longest >= each[0])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        columns = max(1, min(4, 100 // (8 + max(map(len, curves)))))
        figure = Figure((6.75, 2.4 + 0.18 * -(-len(curves) // columns)), layout="constrained")
        by_steps, by_time = figure.subplots(1, 2, sharey=True)
        for index, own in enumerate(curves.values()):
            dashes, colour = divmod(index, len(_COLOURS))
            for axes, each, scale in (
                (by_steps, own["steps"], 1),
                (by_time, own["seconds"], seconds),
            ):
                assert each is not None
                x, style = [value / scale for value in each.x], {"color": _COLOURS[colour]}
                axes.plot(x, each.median, _DASHES[dashes % len(_DASHES)], lw=1.3, **style)
                axes.fill_between(x, each.low, each.high, alpha=0.18, lw=0, **style)
        by_steps.set(xlabel="Environment steps", ylabel="Mean episode return", xlim=(0, None))
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_time.set(xlabel=f"Training time ({unit})", xlim=(0, None))
        labels = list(map(printable, curves))
        figure.legend(
            by_steps.lines, labels, loc="outside lower center", ncols=columns, frameon=False
        )
        data, metadata = io.BytesIO(), {"Creator": _SIGNATURE}
        figure.savefig(data, format=path.suffix[1:].lower(), dpi=300, metadata=metadata)
    write_output(path, data.getvalue(), "--plot")
