"""Draws each ratio as a bar, against the baseline at 1 and the target."""

import math
from html import escape

WIDTH, LEFT, RIGHT, TOP, ROW = 720, 370, 660, 58, 24
INK, FAINT, MET, MISSED = "#1f2328", "#59636e", "#2f6fb3", "#c8651b"


def text(x, y, words, fill=INK, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" fill="{fill}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: list[tuple[str, str, float, float]]) -> str:
    """Each bar is the work, its baseline, the ratio and the target."""
    end = math.ceil(2 * max(1, *(max(ratio, most) for *_, ratio, most in bars))) / 2
    bottom = TOP + ROW * len(bars)

    def x(ratio):
        return LEFT + (RIGHT - LEFT) * ratio / end

    title = "Fumehood's median time, as a multiple of the baseline's"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        f'viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif" font-size="13" role="img">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<g font-weight="bold">{text(14, 24, title)}</g>',
        text(14, 43, "Shorter is faster. A black mark is the target; an orange bar misses it.", FAINT),
    ]
    for half in range(int(end * 2) + 1):
        stroke = FAINT if half == 2 else "#e1e4e8"
        parts.append(f'<path d="M{x(half / 2):.0f} {TOP}V{bottom}" stroke="{stroke}"/>')
        parts.append(text(x(half / 2), bottom + 17, f"{half / 2:g}", FAINT, "middle"))
    for row, (work, baseline, ratio, most) in enumerate(bars):
        y, fill = TOP + ROW * row, MET if ratio <= most else MISSED
        parts += [
            text(14, y + 16, "" if row and bars[row - 1][0] == work else work),
            text(LEFT - 8, y + 16, baseline, FAINT, "end"),
            f'<rect x="{LEFT}" y="{y + 5}" width="{x(ratio) - LEFT:.1f}" height="14" fill="{fill}"/>',
            f'<path d="M{x(most):.1f} {y + 2}v20" stroke="{INK}" stroke-width="2.5"/>',
            text(WIDTH - 14, y + 16, f"{ratio:.2f}", INK if ratio <= most else MISSED, "end"),
        ]
    return "\n".join([*parts, "</svg>\n"])
