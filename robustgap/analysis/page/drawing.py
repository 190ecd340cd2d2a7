"""The look of every figure, and how one becomes PDF and PNG."""

import io
import warnings
from functools import cache
from tempfile import TemporaryDirectory

from robustgap.analysis.page.sections import Figure

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#333333", "#b8a900")
MARKERS = "os^Dv<>P"
GREY = "#999999"

_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "text.hinting": "none",
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 5),
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "figure.constrained_layout.hspace": 0.06,
    "grid.color": "#e8e8e8",
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # a name may hold a $
    "pdf.fonttype": 42,  # many venues refuse Type 3 fonts
}


_FONT = "DejaVu Sans"
_SMALL_FONT = "robustgap subset"


@cache
def _register_small_font() -> TemporaryDirectory[str]:
    """Cut matplotlib's font down to the usual letters, in a folder that lasts as the process does.

    Each PDF parses its whole font to embed a part, which would be a third of a figure's time.
    """
    from fontTools import subset
    from matplotlib import font_manager

    options = subset.Options(layout_features=[], hinting=False, name_IDs=["*"], notdef_outline=True)
    options.drop_tables += ["GPOS", "GSUB", "GDEF", "MATH", "FFTM"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=range(32, 127), text="τψπσ≤−–…²₁₀")
    folder = TemporaryDirectory()
    path = f"{folder.name}/subset.ttf"
    with subset.load_font(font_manager.findfont(_FONT), options) as font:
        subsetter.subset(font)
        subset.save_font(font, path, options)
    font_manager.fontManager.ttflist.append(font_manager.FontEntry(fname=path, name=_SMALL_FONT))
    return folder


def render(figure: Figure) -> dict[str, bytes]:
    """The figure's files by suffix. The same figure always gives the same bytes."""
    # Imported late: matplotlib takes a second, and the statistics do not need it.
    import matplotlib.figure
    import matplotlib.style
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    _register_small_font()
    fonts = {"font.family": [_SMALL_FONT, _FONT]}
    with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = matplotlib.figure.Figure(figsize=figure.size, dpi=200, layout="constrained")
        FigureCanvasAgg(canvas)
        figure.draw(canvas)
        # Lay out once. Left on, the engine would draw everything twice for each format.
        canvas.get_layout_engine().execute(canvas)  # type: ignore[union-attr]
        canvas.set_layout_engine(None)
        for axis in canvas.axes:  # the solver's last digits vary from run to run
            left, bottom, width, height = (round(v, 4) for v in axis.get_position(True).bounds)
            axis.set_position((left, bottom, width, height))
        png, pdf = io.BytesIO(), io.BytesIO()
        canvas.savefig(png, format="png", pil_kwargs={"compress_level": 4})
        canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
