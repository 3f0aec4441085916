"""Against other gateways."""

from benchmarks import page, report
from benchmarks.chart import chart
from benchmarks.comparison import compare


def measure(options):
    samples = compare(options.subjects, options.parts, options.rounds)
    figures = report.medians(samples)
    if options.write:
        page.PATH.with_suffix(".svg").write_text(chart(figures))
        yield "![Calls a second, a large result, idle memory and start time](performance.svg)"
    ratios = list(report.against_the_best(samples))
    rows = [[target.work, rival, f"{target.figure:.2f}"] for rival, target in ratios]
    yield report.table(["Work", "Against", "Ratio"], rows)
    yield report.subjects(figures)
    yield from (target for _, target in ratios)
