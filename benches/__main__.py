"""python -m benches [SUITE[:WORK] ...] [--rounds N] [--json FILE]; see also benches.report"""

import argparse
import importlib
import json
import os
import platform
from pathlib import Path

from benches.harness import figure, measure, summarise


def show(result):
    print(f"\n{result['title']} ({result['unit']})")
    for name, median in result["medians"].items():
        print(f"  {name:<38}{figure(median):>12}  ±{result['spreads'][name]:.0%}")
    for ratio in result["ratios"]:
        target = ratio["target"]
        verdict = (
            ""
            if target is None
            else f"  (target {target:g}x: {'met' if ratio['times'] >= target else 'MISSED'})"
        )
        print(f"  => {ratio['ours']} is {ratio['times']:.2f}x {ratio['peer']}{verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Measure taktio beside its peers.")
    parser.add_argument("chosen", nargs="*", metavar="SUITE[:WORK]", default=["core"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, Linux {platform.release()}, {os.cpu_count()} cores")
    print(f"Medians of {options.rounds} interleaved rounds; ± is half their range")
    results = {}
    for choice in options.chosen:
        suite, _, only = choice.partition(":")
        for work in importlib.import_module(f"benches.{suite}").WORKS:
            if only in ("", work.name):
                result = results[f"{suite}:{work.name}"] = summarise(
                    work, measure(suite, work, options.rounds)
                )
                show(result)
                if options.json:
                    options.json.write_text(json.dumps(results, indent=1))


main()
