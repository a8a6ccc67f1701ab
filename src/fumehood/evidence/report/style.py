"""The page's style sheet. Colour never stands alone: each state is also a word."""

STYLE = """
:root { color-scheme: light; --page: #fff; --ink: #1b2330; --soft: #586374; --line: #dde2e9; --panel: #f3f5f8;
  --good: #12683a; --bad: #b3261e; --warn: #855400; --own: #2150b5 }
@media screen and (prefers-color-scheme: dark) {
  :root { color-scheme: dark; --page: #11151b; --ink: #e4e8ee; --soft: #9ba6b5; --line: #2c343f;
    --panel: #1a2029; --good: #62d394; --bad: #ff9188; --warn: #efbf5c; --own: #92b5ff } }
* { box-sizing: border-box }
body { margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
  overflow-wrap: anywhere }
main { max-width: 1080px; margin: auto; padding: 28px 32px }
h1 { margin: 2px 0 14px; font-size: 27px; line-height: 1.2 }
h2 { margin: 26px 0 6px; font-size: 17px; break-after: avoid }
p { margin: 6px 0 }
code, pre { font: 12.5px/1.6 ui-monospace, monospace; white-space: pre-wrap }
/* Right-to-left letters cannot reorder a command, and stacked accents cannot draw over another row. */
code { direction: ltr; unicode-bidi: isolate-override }
td, dd { overflow: hidden }
pre { padding: 10px; background: var(--panel); max-height: 14em; overflow: auto; user-select: all }
mark { color: var(--warn); background: none; border: 1px dotted; border-radius: 3px; padding: 0 1px }
.good { --tone: var(--good) } .bad { --tone: var(--bad) } .warn { --tone: var(--warn) }
.own { --tone: var(--own) }
.note { color: var(--soft); font-size: 13px }
td .note { margin: 0 }
.integrity, .badge { background: color-mix(in srgb, var(--tone, var(--soft)) 11%, transparent) }
.integrity { padding: 10px 14px; border-left: 4px solid var(--tone); border-radius: 4px }
.integrity strong { color: var(--tone) }
.badge { padding: 2px 8px; border-radius: 10px; color: var(--tone, var(--soft)); font-size: 12px;
  font-weight: 600 }
.label { padding: 2px 6px; border-radius: 4px; background: var(--panel) }
.times { margin-left: 6px; color: var(--soft); font-size: 12px; white-space: nowrap }
.gap { padding: 10px; border: 1px dashed var(--soft); border-radius: 4px; text-align: center }
dl { display: grid; grid-template-columns: 7.5em minmax(0, 1fr); gap: 4px 12px; margin: 14px 0 }
dt { color: var(--soft) } dd { margin: 0 }
.totals { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0 0; padding: 0; list-style: none }
.totals li { flex: 1 0 8em; padding: 8px 14px; border: 1px solid var(--line); border-radius: 6px;
  color: var(--soft) }
.totals b { margin-right: 4px; color: var(--tone, var(--ink)); font-size: 22px }
.pair { display: flex; flex-wrap: wrap; column-gap: 36px } .pair > * { flex: 1 1 24em; min-width: 0 }
table { width: 100%; border-collapse: collapse; table-layout: fixed }
th { color: var(--soft); font-size: 12px; font-weight: 600; text-align: left }
th, td { padding: 5px 14px 5px 0; border-bottom: 1px solid var(--line); vertical-align: baseline }
tr { break-inside: avoid }
.changes th:first-child, .timeline th:first-child { width: 104px }
.timeline th:nth-child(2) { width: 140px }
.timeline td:first-child { color: var(--soft); font-size: 13px; font-variant-numeric: tabular-nums }
.step { display: flex; flex-wrap: wrap; align-items: baseline; column-gap: 14px }
.step > .call:has(.subjects:only-child:empty) { display: none }
.call { display: inline-flex; gap: 8px; max-width: 100% }
.action { flex: none; max-width: 50%; font-weight: 700 }
.subjects code, .rule code { display: block }
.rule { margin: 4px 0; padding: 6px 10px; border-radius: 4px; background: var(--panel) }
.calls th:last-child { width: 42% }
progress { width: 45%; margin-right: 10px; accent-color: var(--own); vertical-align: middle }
summary { padding: 4px 0; color: var(--own); cursor: pointer }
footer { margin-top: 26px; border-top: 1px solid var(--line) }
@media (max-width: 640px) {
  main { padding: 16px } .call { display: inline } .action { margin-right: 6px }
  .calls thead { display: none } .calls, .calls tbody, .calls tr, .calls td { display: block }
  .calls tr { padding: 5px 0; border-bottom: 1px solid var(--line) } .calls td { padding: 2px 0; border: 0 }
  .timeline th:nth-child(2) { width: 100px } }
@media print {
  main { max-width: none; padding: 0 } body { font-size: 12px } details:has(pre) { display: none }
  details::details-content { content-visibility: visible } }
"""
