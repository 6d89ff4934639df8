"""Times a report of 1,000 records, in every format: copies of a run, each with 500 logs."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a training run's folder")
    record = json.loads((parser.parse_args().run / "run.json").read_text())
    log = next(log for log in record["history"] if "loss" in log)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1000):
            history = [
                log | {"step": step, "loss": 1 + number / (step + 99)} for step in range(500)
            ]
            own = {"name": f"run {number}", "group": f"group {number % 10}", "history": history}
            (file := Path(folder, str(number), "run.json")).parent.mkdir()
            file.write_text(json.dumps(record | own, indent=2))
        start = time.perf_counter()
        command = [sys.executable, "-m", "llm.run_report", folder, "--output_dir", folder]
        subprocess.run(command, check=True, capture_output=True)
        size = Path(folder, "report.html").stat().st_size / 1e6
        print(f"{time.perf_counter() - start:.1f} s, and a page of {size:.1f} MB")


if __name__ == "__main__":
    main()
