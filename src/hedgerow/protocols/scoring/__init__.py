"""Scoring rows when no party has both the model and the rows.

`session.py` has the steps that all four protocols share, and a table of their circuits.
`online.py` scores on request, with circuits of its own, which `linked.py` runs on a batch.
"""
