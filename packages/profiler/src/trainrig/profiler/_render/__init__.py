"""Show a summary or a diff to a person.

The input is always the dictionary that `--json` prints, so a page never says more than the JSON.
`text` is for a terminal, and `html` is the report, with `report.css` and `report.js` inlined and
`chart` for its steps. `layout` holds the tables and sentences that both show, and `wording` the way
that times and names are written everywhere. Names come from the trace, and are never trusted.
"""
