"""Decode speed with more threads than cores, and beside busy neighbours.

python benchmarks/contention.py MODEL
"""

import subprocess
import sys
from functools import partial

from measuring import interleaved, print_table
from speed import our_speed

import hybridload


def decode_speed(threads: int, neighbours: int) -> float:
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(neighbours)]
    try:
        with hybridload.load(sys.argv[1], threads=threads, device="cpu") as model:
            our_speed(model, (32, 2))
            return our_speed(model, (0, 32))
    finally:
        for process in busy:
            process.kill()
            process.wait()


def main() -> None:
    cores = hybridload.load(sys.argv[1], device="cpu").plan.threads
    cases = [(cores, 0), (2 * cores, 0), (32 * cores, 0), (cores, 1), (cores, cores)]
    speeds = interleaved({case: partial(decode_speed, *case) for case in cases}, 3)
    rows = [[*case, f"{speed:.1f}", f"{speed / speeds[cores, 0]:.0%}"] for case, speed in speeds.items()]
    print_table(["Threads", "Busy neighbours", "Tokens a second", "Share"], rows)


if __name__ == "__main__":
    main()
