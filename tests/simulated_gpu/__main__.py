"""Runs Python with these arguments, and with the simulated GPU where it can be had."""

import os
import subprocess
import sys

from tests import simulated_gpu

environment = os.environ
if obstacle := simulated_gpu.obstacle():
    print(f"Nothing is simulated: {obstacle}.", file=sys.stderr)
else:
    environment = simulated_gpu.environment()
    # Builds the library once, and not in each process that the command starts.
    subprocess.run([sys.executable, "-c", ""], env=environment, check=True)
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
