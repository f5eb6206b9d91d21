"""Runs a command with `import nixl` served by gpulane.nixl, in its child processes too."""

import argparse
import os
import signal
import sys
from pathlib import Path

from .. import __version__


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpulane.nixl", description=__doc__, usage="%(prog)s -- CMD [ARG...]")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="the program and its arguments")
    command: list[str] = parser.parse_args().command
    command = command[command[:1] == ["--"] :]
    if not command:
        parser.error("name a command to run")
    served = str(Path(__file__).resolve().with_name("_served"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [served, os.environ.get("PYTHONPATH")]))
    print(f"gpulane: `import nixl` is served by gpulane.nixl {__version__}", file=sys.stderr, flush=True)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        parser.exit(127 if isinstance(error, FileNotFoundError) else 126, f"gpulane: cannot run {command[0]!r}: {error}\n")


if __name__ == "__main__":
    main()
