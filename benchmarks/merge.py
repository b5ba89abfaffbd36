"""Adds the runner's files to benchmarks/results/. Their entries replace the earlier ones, and failures are left out."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def _save(path: Path, run: dict[str, Any], unwanted: set[tuple[str, str]]) -> None:
    """Without these cases' libraries. A file that is left with nothing goes."""
    for row in run["rows"]:
        row["entries"] = {name: entry for name, entry in row["entries"].items() if (row["name"], name) not in unwanted}
    if rows := [row for row in run["rows"] if row["entries"]]:
        path.write_text(json.dumps(run | {"rows": rows}, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    else:
        path.unlink(missing_ok=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merge", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the latest last")
    parser.add_argument("--into", type=Path, default=RESULTS)
    options = parser.parse_args(argv)
    options.into.mkdir(exist_ok=True)
    read = lambda path: json.loads(path.read_text(encoding="utf-8"))
    for file, run in [(file, read(file)) for file in options.files]:
        entries = {(row["name"], library): entry for row in run["rows"] for library, entry in row["entries"].items()}
        failed = {key for key, entry in entries.items() if "failure" in entry}
        for name, library in sorted(failed):
            print(f"{name} [{library}] failed, so it now has no time: {entries[name, library]['failure'][:80]}")
        for earlier in list(options.into.glob("*.json")):
            _save(earlier, read(earlier), set(entries))
        paths = (options.into / f"{file.stem}{f'_{n}' * (n > 1)}.json" for n in itertools.count(1))
        _save(next(path for path in paths if not path.exists()), run, failed)


if __name__ == "__main__":
    main()
