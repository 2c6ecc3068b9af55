import subprocess
import sys
from pathlib import Path


def test_the_demo_runs_with_no_key_and_says_that_it_uses_a_stand_in():
    demo = Path(__file__).parents[2] / "examples/agent.py"
    printed = subprocess.run(
        [sys.executable, demo], env={}, capture_output=True, text=True, check=True
    ).stdout
    assert "stand-in" in printed and printed.count("price(") == 3 and "$14.50" in printed
