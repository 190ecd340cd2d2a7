"""Fetch, verify and convert data once, before any job needs it."""

from pathlib import Path

from robustgap.config import checks
from robustgap.config.recipe import Dataset, ExtraData
from robustgap.data import availability, carmon, imagenet, prepared
from robustgap.data.opening import open_extra, open_source, seen_shape
from robustgap.data.sources import Streams, describe
from robustgap.errors import Refusal


def prepare(dataset: Dataset, extra: ExtraData | None, data_dir: Path) -> list[str]:
    """Lines to print. Prepared data is verified in full, and made again if it is damaged."""
    availability.check_names(dataset, extra)
    if messages := availability.missing_own(dataset, extra):
        raise Refusal("\n".join(messages))
    state = _prepare(dataset, dataset, data_dir)
    source = open_source(dataset, data_dir)
    shape = describe(seen_shape(dataset, source))
    lines = [
        f"{dataset.name}: {len(source.y['train']):,} training and {len(source.y['test']):,} test "
        f"images, {shape}, {source.classes} classes, digest {source.digest}. {state}"
    ]
    if extra:
        state = _prepare(extra, dataset, data_dir)
        more, rows = open_extra(dataset, source, extra, data_dir)
        lines.append(f"{extra.name}: {len(rows):,} extra images, digest {more.digest}. {state}")
    return lines


def _prepare(data: Dataset | ExtraData, dataset: Dataset, data_dir: Path) -> str:
    """Make the data ready, and say what that took."""
    if data.name in ("digits", "heldout"):
        return "Nothing to prepare."
    if data.name in availability.OWN:
        open_source(data, data_dir, repair=True)
        return f"Checked {checks.path(data.path or '')}."
    made = prepared.ensure(
        data_dir, data.name, lambda: _streams(data, dataset, data_dir), repair=True
    )
    where = prepared.location(data_dir, data.name)
    return f"Prepared in {where}." if made else f"Already prepared in {where}, and verified."


def _streams(data: Dataset | ExtraData, dataset: Dataset, data_dir: Path) -> Streams:
    if isinstance(data, ExtraData):
        pickle = availability.carmon_pickle(data, data_dir)
        if not pickle.is_file():
            raise Refusal(availability.unprepared_carmon(dataset, data, data_dir))
        return carmon.read(pickle)
    if data.name == "reduced_imagenet":
        if not data.path:
            raise Refusal(availability.unprepared(data, data_dir))
        return imagenet.read(checks.path(data.path))
    from robustgap.data import public  # torchvision takes seconds to import

    return public.read(data, data_dir)
