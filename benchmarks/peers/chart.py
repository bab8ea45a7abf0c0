"""The headline ratios as an SVG. It has no background, and its colours stand out from both white and black."""

from html import escape

from benchmarks.peers.processes import CONFIGS
from benchmarks.peers.report import Summary

_WIDTH, _LEFT, _SPAN, _TOP, _ROW = 700, 240, 300, 36, 28
_INK, _BAR = "#737d89", "#2f81f7"
_TITLE = "Lead over the better of LangGraph and DBOS"


def draw(summaries: list[Summary]) -> str:
    scale = _SPAN / max(1, *(summary["ratios"]["async"] for summary in summaries))
    bottom = _TOP + _ROW * len(summaries)
    parts = [f'<title>{_TITLE}</title><text x="{_LEFT}" y="20" font-weight="600">{_TITLE}</text>']
    for row, summary in enumerate(summaries):
        ratio, y = summary["ratios"]["async"], _TOP + _ROW * row
        peer = CONFIGS[summary["best_peer"]].label.partition(",")[0]
        parts += [
            f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(summary["title"])}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{ratio * scale:.1f}" height="18" rx="2" fill="{_BAR}"/>',
            f'<text x="{_LEFT + max(ratio, 1) * scale + 8:.1f}" y="{y + 14}">'
            f'<tspan font-weight="700" fill="{_BAR}">{ratio:.1f}&#215;</tspan> vs {peer}</text>',
        ]
    level = f"{_LEFT + scale:.1f}"
    parts += [
        f'<path d="M{level} {_TOP - 5}V{bottom - 3}" stroke="{_INK}" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{bottom + 11}" text-anchor="middle" font-size="11">1&#215; is a tie</text>',
    ]
    size = f'width="{_WIDTH}" height="{bottom + 20}" viewBox="0 0 {_WIDTH} {bottom + 20}"'
    style = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *parts, "</svg>\n"])
