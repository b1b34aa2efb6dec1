"""An SVG bar chart: one row per workload and weight dtype, one column per client count."""

from collections.abc import Iterator, Sequence

from benchmarks.report import COUNTERPOINT, ENGINES, SPECULATION_OFF, TRANSFORMERS, Comparison

LABELS_AND_COLORS = {
    COUNTERPOINT: ("Counterpoint", "#2457d6"),
    SPECULATION_OFF: ("speculation off", "#8fabf0"),
    TRANSFORMERS: ("transformers, fp32", "#57606a"),
    "openvino": ("OpenVINO*", "#b4bcc5"),
    "llama.cpp": ("llama.cpp*", "#b4bcc5"),
}
CAPTION = "Tokens per second; each panel has its own scale. *Expert alone."

# Dimensions in pixels.
MARGIN = 16
LABEL_WIDTH = 116
MAX_BAR_WIDTH = 190
PANEL_WIDTH = 360
LINE_HEIGHT = 18


def _render_panel(comparison: Comparison, left: int, top: int) -> Iterator[str]:
    yield f'<text x="{left}" y="{top + 12}" font-weight="600">{comparison.label}</text>'
    max_throughput = max(result.throughput for result in comparison.best_results.values())
    engines = [engine for engine in ENGINES if engine in comparison.best_results]
    for line_index, engine in enumerate(engines, start=1):
        label, color = LABELS_AND_COLORS[engine]
        throughput = comparison.best_results[engine].throughput
        bar_width = round(MAX_BAR_WIDTH * throughput / max_throughput)
        x = left + LABEL_WIDTH
        y = top + line_index * LINE_HEIGHT
        yield f'<text x="{left}" y="{y + 12}">{label}</text>'
        yield f'<rect x="{x}" y="{y + 2}" width="{bar_width}" height="12" rx="2" fill="{color}"/>'
        yield f'<text x="{x + bar_width + 5}" y="{y + 12}">{throughput:.1f}</text>'


def render_chart(comparisons: Sequence[Comparison]) -> str:
    row_keys = list(dict.fromkeys((entry.workload, entry.weight_dtype) for entry in comparisons))
    client_counts = sorted({entry.num_clients for entry in comparisons})
    panel_height = (max(len(entry.best_results) for entry in comparisons) + 2) * LINE_HEIGHT
    width = 2 * MARGIN + len(client_counts) * PANEL_WIDTH
    height = 3 * MARGIN + len(row_keys) * panel_height
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
    ]
    for comparison in comparisons:
        left = MARGIN + client_counts.index(comparison.num_clients) * PANEL_WIDTH
        top = MARGIN + row_keys.index((comparison.workload, comparison.weight_dtype)) * panel_height
        elements += _render_panel(comparison, left, top)
    elements.append(f'<text x="{MARGIN}" y="{height - MARGIN}" fill="#57606a">{CAPTION}</text>')
    return "\n".join([*elements, "</svg>\n"])
