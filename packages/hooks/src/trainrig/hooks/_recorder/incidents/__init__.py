"""What a recorder hands over: each `incident`, its file, and the `history` of the run.

`contents` gathers what a file holds, `encoding` turns that into the types that `weights_only`
loads, `folder` writes and limits the files, and `stored` reads one and replays it.
"""
