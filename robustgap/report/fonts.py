"""A small copy of matplotlib's font. Each PDF would otherwise parse all 6,000 glyphs again."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

FULL, SMALL = "DejaVu Sans", "DejaVu Sans Latin"
LETTERS = [*range(0x20, 0x100), *map(ord, "τψπσε−–—…≤≥₀₁’“”")]


@cache
def families() -> list[str]:
    """The small font, then the full one for any other letter."""
    import matplotlib
    from fontTools import subset
    from matplotlib.font_manager import fontManager

    # Without GSUB there are no ligatures, which a PDF would embed as a second font.
    options = subset.Options(hinting=False, glyph_names=True, legacy_kern=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    source = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    path = Path(tempfile.mkdtemp(prefix="robustgap-"), "font.ttf")
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with subset.load_font(source, options) as font:
        for table in set(options.drop_tables).intersection(font.keys()):
            del font[table]
        subsetter = subset.Subsetter(options)
        subsetter.populate(unicodes=LETTERS)
        subsetter.subset(font)
        for name in font["name"].names:
            name.string = {1: SMALL, 2: "Regular", 4: SMALL}.get(name.nameID, name.string)
        font.save(path)
    fontManager.addfont(path)
    return [SMALL, FULL]
