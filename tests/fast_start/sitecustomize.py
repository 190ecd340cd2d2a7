"""The tests start hundreds of short commands, which spend a fifth of their time on garbage."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
