"""For the tests' subprocesses: collecting garbage among the imports, and at the end, is a third of their time."""

import atexit
import gc

gc.set_threshold(10**6)
atexit.register(gc.freeze)
