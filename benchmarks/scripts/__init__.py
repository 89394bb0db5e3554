"""Training scripts that know nothing of Outpace, each slow for one planted cause.

Run one by its path, with the repository's root on PYTHONPATH. `--cured` applies the fix.
"""
