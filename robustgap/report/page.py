"""Write a report into a folder: index.html, its data files, tables/ and figures/."""

import base64
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import jinja2

from robustgap import __version__
from robustgap.errors import warn_once
from robustgap.formatting import join_words
from robustgap.report import tables
from robustgap.report.blocks import Block, Figure, Table, TableChoice
from robustgap.report.latex import as_latex
from robustgap.report.plots import render
from robustgap.store.files import read_json, write_bytes, write_files, write_json

# Lists the files of the last report, so that the next one never deletes a file of the user's.
MANIFEST = ".written.json"
_REMOVABLE = re.compile(r"(tables|figures)/[\w-]+\.(csv|md|tex|pdf|png)|trajectories\.[\w.]+")
_FORMATS = {"csv": tables.as_csv, "md": tables.as_markdown, "tex": as_latex}
_NO_LETTERS = (
    "The font of the figures lacks the letters {}, and draws boxes in their place. To avoid that, "
    "use Latin, Greek or Cyrillic letters in the names of columns and levels."
)
_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def write_page(
    folder: Path,
    title: str,
    sections: Mapping[str, Sequence[Block]],
    data: Mapping[str, bytes],
    inputs: Sequence[Path] = (),
) -> None:
    """Render everything before writing anything, so that a failure leaves the old report intact.

    `data` has the files that the page offers. No file in `inputs` is changed.
    """
    page, files = _render(title, sections, data)
    earlier = set((read_json(folder / MANIFEST) or {}).get("files", []))
    spared = {name for name in {*earlier, *files} if (folder / name).resolve() in inputs}
    write_json(folder / MANIFEST, {"files": sorted(earlier | set(files))})
    write_files(folder, {name: data for name, data in files.items() if name not in spared})
    write_bytes(folder / "index.html", page.encode())
    for name in filter(_REMOVABLE.fullmatch, earlier - set(files) - spared):
        (folder / name).unlink(missing_ok=True)
    write_json(folder / MANIFEST, {"files": sorted(set(files) - spared)})


def write_single_file(path: Path, title: str, sections: Mapping[str, Sequence[Block]]) -> None:
    """Write a page that has no files beside it, and so no links to any."""
    write_bytes(path, _render(title, sections, {})[0].encode())


def _render(
    title: str, sections: Mapping[str, Sequence[Block]], data: Mapping[str, bytes]
) -> tuple[str, dict[str, bytes]]:
    """The page, and the files that it links to."""
    blocks = list(chain.from_iterable(sections.values()))
    files, lacking, texts = dict(data), {}, {}
    for table in chain.from_iterable(map(_tables, blocks)):
        texts[table.name] = {suffix: write(table) for suffix, write in _FORMATS.items()}
        files |= {f"tables/{table.name}.{k}": t.encode() for k, t in texts[table.name].items()}
    for figure in (block for block in blocks if isinstance(block, Figure)):
        images, lacking[figure.name] = figure.rendered() if figure.rendered else render(figure)
        files |= {f"figures/{figure.name}.{k}": image for k, image in images.items()}
    page = _JINJA.get_template("index.html").render(
        title=title,
        sections=sections,
        data=sorted(data, key=lambda name: (name.endswith(".json"), name != "table.csv")),
        version=__version__,
        kind=lambda block: type(block).__name__,
        cells=tables.cells,
        texts=texts,
        image=lambda figure: base64.b64encode(files[f"figures/{figure.name}.png"]).decode(),
        warnings={name: _font_warning(letters) for name, letters in lacking.items()},
    )
    if warning := _font_warning(set().union(*lacking.values())):
        warn_once(warning)
    return page, files


def _tables(block: Block) -> list[Table]:
    if isinstance(block, TableChoice):
        return list(block.tables.values())
    return [block] if isinstance(block, Table) else []


def _font_warning(letters: set[str]) -> str:
    shown = [c if c.isprintable() else f"U+{ord(c):04X}" for c in sorted(letters)]
    return _NO_LETTERS.format(join_words(shown)) if letters else ""
