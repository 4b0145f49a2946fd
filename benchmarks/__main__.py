"""Times every interface: `python -m benchmarks`, or `make bench`. Name parts to run only those."""

import subprocess
import sys

PARTS = ("step", "switches", "long_runs", "muon", "zero", "checkpoints", "scale", "routes", "pretraining")

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"unknown parts: {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
for part in sys.argv[1:] or PARTS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], check=True)  # apart, so that memory is freed
