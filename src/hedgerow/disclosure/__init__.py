"""Statistical disclosure control: the rules that every site applies to every job.

docs/privacy.md states the rules. A protocol calls on this package, and has no guard of its own.
"""
