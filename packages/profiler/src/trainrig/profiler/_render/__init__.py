"""Show a summary or a diff to a person.

The input is always the dictionary that `--json` prints, so a page never says more than the JSON.
`text` is for a terminal, built from the pieces in `terminal`. `html` is the report, with `chart`
for its pictures, and `report.css` and `report.js` inlined. `layout` holds the tables and sentences
that both show, and `wording` the way that figures and names are written everywhere. Names come from
the trace, and are never trusted.
"""
