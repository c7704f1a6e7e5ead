"""The benchmarks. `python -m perf.sweep --list` shows what there is.

The modules at the top are the commands. Below them, each folder imports only those before it:
`measuring` checks and times calls, `suites` says which calls, and `reporting` presents the results.
"""
