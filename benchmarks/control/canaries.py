"""How often the operator promotes a simulated canary: one that is bad, and one that is as good."""

import argparse
import sys
from collections import Counter

from testkit.simulation.canaries import BAD, EQUAL, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first of a hundred")
    seed, is_passed = parser.parse_args().seed, True
    for shares in BAD + EQUAL:
        counts = Counter(outcome(shares, seed + index) for index in range(100))
        print(f"Simulated: it misses {shares[0]:.1%}, and the stable one {shares[1]:.1%}: {dict(counts)}")
        is_passed &= counts["promoted"] < 5 if shares in BAD else counts["promoted"] >= 90
    sys.exit(not is_passed)


if __name__ == "__main__":
    main()
