"""The guard: a test run in which submitted code can neither forge the verdict nor read the expected values.

`run` sets one up, `blinding` takes the expected values out of the tests, `oracle` compares with them outside
the sandbox, and `calibration` keeps all of that from changing an honest result. What runs in the sandbox is
in `python` and `scripts`. `decoys` covers the runners that those cannot instrument.
"""
