"""CPython's, uvloop's and anyio's own tests, on taktio's event loop: python -m tests.long.suites [SUITE...]

Whatever does not pass on our loop is run again on uvloop. A test that passes only there is a failure, unless
`exceptions.py` gives the reason. The suites are unpacked outside the repository, and run in a network
namespace that has only loopback.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tests.long.suites.exceptions import EXCEPTIONS, reason_for

CPYTHON_FILES = (
    "buffered_proto events locks queues sendfile server sock_lowlevel ssl sslproto streams subprocess "
    "taskgroups timeouts waitfor"
)
# The resolver gives a family's addresses only if the machine has one besides 127.0.0.1 and ::1.
SET_UP_LOOPBACK = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && ip address add fd00::1/128 dev lo &&
mount --bind "$0" /etc/hosts && exec "$@"
"""
HOSTS = "127.0.0.1 localhost\n::1 localhost\n"


def unpack(package, scratch):
    """The sdist of the version that is installed."""
    name = f"{package}-{metadata.version(package)}"
    if not (scratch / name).exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", package, name.replace("-", "==")]
        subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
        with tarfile.open(scratch / f"{name}.tar.gz") as sdist:
            wanted = (f"{name}/tests/", f"{name}/pyproject.toml")
            sdist.extractall(scratch, [each for each in sdist if each.name.startswith(wanted)], filter="data")
    return scratch / name


def locate(suite, scratch):
    """A suite's folder, and pytest's arguments there."""
    if suite == "cpython":
        folder = Path(find_spec("test.test_asyncio").origin).parent
        return folder, [f"test_{name}.py" for name in CPYTHON_FILES.split()]
    return unpack(suite.removesuffix("-debug"), scratch), ["tests"]


def outcomes(suite, loop, scratch, options, only=None):
    folder, arguments = locate(suite, scratch)
    results = scratch / f"{suite}-{loop}.json"
    results.unlink(missing_ok=True)
    job = {"suite": suite, "loop": loop, "only": only, "results": str(results)}
    (scratch / "job.json").write_text(json.dumps(job))
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "SUITE_JOB": str(scratch / "job.json"),
    }
    pytest = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        "-p",
        "swap_loop",
        "-p",
        "no:cacheprovider",
        "-p",
        "timeout",
    ]
    pytest += [f"--rootdir={folder}", "--timeout=60", "--tb=short", "-v", "-k", options.k, *arguments]
    (hosts := scratch / "hosts").write_text(HOSTS)
    isolated = ["unshare", "--net", "--mount", "--map-root-user", "sh", "-c", SET_UP_LOOPBACK, hosts, *pytest]
    with open(log := scratch / f"{suite}-{loop}{'-again' if only else ''}.log", "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        status = subprocess.run(isolated, cwd=folder, env=environment, **streams).returncode
    if status not in (0, 1) or not results.exists():
        sys.exit(f"{suite} did not finish on {loop}:\n{log.read_text()[-3000:]}")
    return json.loads(results.read_text())


def check(suite, scratch, options):
    if suite == "cpython" and not (find_spec("test") and find_spec("test.test_asyncio")):
        print("cpython: NOT RUN, since this interpreter was installed without its tests")
        return False
    ours = outcomes(suite, "taktio", scratch, options)
    failed = [test for test in ours if ours[test] == "failed" and not reason_for(test, EXCEPTIONS)]
    if failed:  # Some count threads or seconds, and fail on a busy machine.
        again = outcomes(suite, "taktio", scratch, options, failed)
        for test in failed:
            if again[test] != "failed":
                print(f"{suite}: passed only at the second try: {test}")
                ours[test] = again[test]
    passed = [test for test in ours if ours[test] == "passed"]
    others = [test for test in ours if ours[test] in ("failed", "skipped")]
    theirs = outcomes(suite, "uvloop", scratch, options, others) if others else {}
    behind = [test for test in others if theirs.get(test, "").startswith("passed")]
    unexplained = [test for test in behind if not reason_for(test, EXCEPTIONS)]
    failing = [test for test in others if test not in behind and ours[test] == "failed"]
    print(
        f"{suite}: {len(passed)} pass on taktio's loop; {len(behind)} pass only on uvloop; "
        f"{len(failing)} pass on neither; {len(others) - len(behind) - len(failing)} skip themselves"
    )
    for test in behind:
        print(f"  only uvloop: {test}: {reason_for(test, EXCEPTIONS) or 'UNEXPLAINED'}")
    for test in failing:
        print(f"  neither: {test}")
    for test in ours:
        if ours[test] == "off loopback":
            print(f"  not run, as it would leave loopback: {test}")
    return bool(passed) and not unexplained


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["cpython", "uvloop", "anyio", "anyio-debug"])
    parser.add_argument("-k", default="", help="as pytest's")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the suites and their logs")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    print(f"Python {sys.version.split()[0]}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).resolve()
        scratch.mkdir(parents=True, exist_ok=True)
        results = [check(suite, scratch, options) for suite in options.suites]
    sys.exit(not all(results))


main()
