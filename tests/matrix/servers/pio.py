"""Stands in for PlatformIO's `pio run -e seconds-N -t upload --upload-port BOARD`, in the folder of the journal."""

import json
import sys
import time
from pathlib import Path

options = dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
board, journal = options["--upload-port"], Path("journal.jsonl")
earlier = [json.loads(line) for line in journal.read_text().splitlines()]
run = 1 + sum(entry["board"] == board and entry["state"] == "started" for entry in earlier)


def record(state):
    with journal.open("a") as file:
        file.write(json.dumps({"board": board, "run": run, "state": state}) + "\n")


record("started")
time.sleep(float(options["-e"].removeprefix("seconds-")))
record("finished")
print(f"Run {run} on {board}")
