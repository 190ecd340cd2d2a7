"""Rank the measures, and write tables, figures and a report.

robustgap analyze study=demo
robustgap analyze study=demo target=test_robust_acc tau=a name=demo-accuracy
robustgap analyze table=models.csv target=l_test-l_train 'factors=[lr,depth]' where='epochs>10'
"""

from pathlib import Path

from robustgap import cli
from robustgap.config import grid, reading
from robustgap.config.composing import Composed
from robustgap.errors import Refusal
from robustgap.store.plans import keep_clear_of_studies


def analyze(composed: Composed) -> None:
    settings = composed.settings
    out, analysis = reading.runtime(settings).out, reading.analysis(settings)
    sources = sum(source is not None for source in (settings["table"], composed.choices["study"]))
    if sources > 1 or (not sources and settings["name"] is None):
        raise Refusal("Give one of study=NAME, name=NAME of a study that has run, and table=FILE.")
    if settings["table"] is None:
        from robustgap.scheduling.reporting import report_study

        print(report_study(cli.study_plan(composed), out, analysis, grid.study_name(composed)))
        return

    from robustgap.analysis import read_table, write_report

    file = Path(settings["table"]).expanduser()
    name = file.stem if settings["name"] is None else grid.folder_name(settings["name"])
    folder = out / "reports" / name
    keep_clear_of_studies(out, name)
    if (folder / "table.csv").resolve() == file.resolve():
        raise Refusal(f"The report would overwrite {file}. Give another name=.")
    table = read_table(file)
    print(write_report(table, folder, analysis, name=name, measures=settings["columns"]))
    print(f"Report: {folder / 'index.html'}")


def main() -> None:
    cli.run("analyze", analyze, __doc__)


if __name__ == "__main__":
    main()
