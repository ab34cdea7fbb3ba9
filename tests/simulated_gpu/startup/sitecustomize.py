"""Python imports this as it starts, if its folder is on the path."""

import os
import traceback

try:
    from tests import simulated_gpu

    simulated_gpu.install()
except Exception:
    # Python would go on without the device, and the tests that need it would be skipped.
    traceback.print_exc()
    os._exit(1)
