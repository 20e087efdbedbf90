"""The results as Markdown tables, and as a chart."""

from .measure import Figure, Ratio


def _side(result):
    parts = [f"{result['rate']:,.0f}/s"]
    if "p50" in result:
        parts.append(f"p50 {result['p50']:.1f} ms, p99 {result['p99']:.1f} ms")
    if "peak" in result:
        parts.append(f"{result['peak']:.0f} MB")
    return ", ".join(parts)


def _verdict(ratio):
    if ratio.target is None:
        return ""
    return f"{ratio.target:g}, {'met' if ratio.value >= ratio.target else 'missed'}"


def tables(results):
    lines = []
    if ratios := [each for each in results if isinstance(each, Ratio)]:
        lines += ["| work | against | ratio | target | ours | theirs |", "|---" * 6 + "|"]
        lines += [
            f"| {r.work} | {r.against} | **{r.value:.2f}** | {_verdict(r)} "
            f"| {_side(r.ours)} | {_side(r.peer)} |"
            for r in ratios
        ]
    if figures := [each for each in results if isinstance(each, Figure)]:
        lines += ["", "| what | result |", "|---|---|"]
        lines += [f"| {figure.what} | {figure.value} |" for figure in figures]
    return "\n".join(lines)


def write_chart(results, path):
    from matplotlib.figure import Figure as Canvas

    ratios = [each for each in results if isinstance(each, Ratio)][::-1]
    if not ratios:
        return
    canvas = Canvas(figsize=(10, 1 + 0.36 * len(ratios)), layout="constrained")
    axes = canvas.subplots()
    labels = [f"{ratio.work} / {ratio.against}" for ratio in ratios]
    colours = ["#3b7dd8" if ratio.value >= (ratio.target or 0) else "#d8833b" for ratio in ratios]
    axes.barh(labels, [ratio.value - 1 for ratio in ratios], left=1, color=colours)
    for row, ratio in enumerate(ratios):
        axes.text(
            max(ratio.value, ratio.target or 1, 1) * 1.08, row, f"{ratio.value:.2f}", va="center"
        )
        if ratio.target:
            axes.plot(ratio.target, row, "k|", markersize=16)
    axes.set(xscale="log", xlabel="our rate over the peer's; a mark is the target")
    axes.margins(x=0.15)
    axes.axvline(1, color="grey", linewidth=0.8)
    canvas.savefig(path)
