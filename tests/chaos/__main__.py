"""Run the scenarios, and exit with 1 if a promise was broken."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from .scenarios import SCENARIOS, Run


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="default: all of them")
    parser.add_argument("--seed", type=int, default=1, help="decides the faults and what agents do, but not the timing")
    parser.add_argument("--seconds", type=float, default=60, help="how long agents start new operations")
    options = parser.parse_args()
    failed = False
    for name in options.scenario or SCENARIOS:
        print(f"{name}, seed {options.seed}", flush=True)
        run = Run(SCENARIOS[name], options.seed, Path(tempfile.mkdtemp(prefix=f"chaos-{name}-")))
        run.perform(options.seconds)
        violations = list(run.violations())
        verdict = f"  FAILED: {len(violations)} violations. The logs are in {run.folder}" if violations else "  passed"
        print(*violations, run.summary(), verdict, sep="\n", flush=True)
        if violations:
            failed = True
        else:
            shutil.rmtree(run.folder)
    return int(failed)


sys.exit(main())
