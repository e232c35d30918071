"""Times Tabsdata Lab beside the floor and its peers, and writes the table in docs/performance.md.

With PARTS or --small it only prints. `make bench` installs the peers first.
"""

import argparse
import contextlib
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import date
from pathlib import Path

import psutil
from harness import python_of

# Each is a module here, whose `measure(small)` yields rows. It runs in an empty folder.
PARTS = [
    "plans",
    "ingest",
    "history",
    "storage",
    "postgres",
    "startup",
    "interfaces",
    "growth",
    "workers",
]

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
START, END = "<!-- results: start -->", "<!-- results: end -->"
PACKAGES = {
    sys.executable: "tabsdata-lab polars duckdb pyarrow adbc-driver-postgresql distributed",
    python_of("delta"): "deltalake polars",
    python_of("dagster"): "dagster dagster-polars polars",
    python_of("sqlmesh"): "sqlmesh duckdb",
    python_of("dlt"): "dlt pyarrow",
}
NO_TELEMETRY = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def versions(python, packages):
    code = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    found = subprocess.check_output([python, "-c", code, *packages.split()], text=True)
    first, *rest = map(" ".join, zip(packages.split(), found.split(), strict=True))
    return f"{first} ({', '.join(rest)})"


def setting():
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"Measured on {date.today()}: {platform.system()} on {platform.machine()}, "
        f"{os.cpu_count()} cores, {memory:.0f} GB, Python {platform.python_version()}, "
        f"at a load of {os.getloadavg()[0]:.1f} before the run.\n"
        + ";\n".join(versions(*each) for each in PACKAGES.items())
        + "."
    )


def table(rows):
    lines = [["Work", "Tabsdata Lab has", "Target", "Met"], ["---"] * 4, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write(page, text):
    before, rest = page.read_text().split(START)
    page.write_text(f"{before}{START}\n\n{text}\n\n{END}{rest.split(END)[1]}")


def run(part, small):
    """A part's rows. If it fails, the last says so, and the other parts still run."""
    print(part, flush=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            for row in importlib.import_module(part).measure(small):
                print("  " + " | ".join(filter(None, row.cells())), flush=True)
                yield row.cells()
        except Exception:
            traceback.print_exc()
            yield [f"The rest of `{part}`", "failed", "", "**no**"]
    print(f"{part} took {time.perf_counter() - start:.0f} s\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PARTS", help=", ".join(PARTS))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the suite itself")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}. Choose from {', '.join(PARTS)}")
    os.environ.update(NO_TELEMETRY)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    heading = setting()
    rows = [row for part in options.parts or PARTS for row in run(part, options.small)]
    text = f"{heading}\n\n{table(rows)}"
    print(text)
    if not options.parts and not options.small:
        write(PAGE, text)
    sys.exit(any("failed" in row for row in rows))


if __name__ == "__main__":
    main()
