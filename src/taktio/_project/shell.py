"""Reading a shell script: the commands that it runs, and making it fail as soon as any of them does."""

import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise

_TOKEN = re.compile(
    r"""(?P<document> <<-?[ \t]*['"\\]?(?P<mark>[\w-]+) .*? \n\t*(?P=mark)$ )
      | (?P<blank> [ \t]+ | \\\n | \#[^\n]* )
      | ;; | && | \|\| | [;&|()\n]
      | (?: '[^']*' | "(?:\\.|[^"\\])*" | `[^`]*` | \$\{[^}]*\} | \$\(\(.*?\)\) | \\. | [<>]&
          | (?!<<-?[ \t]*['"\\]?[A-Za-z_])[^ \t\n;&|()] )+
      | .""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_READS_STATUS = re.compile(r"""\w+="?\$\?|(test|\[|if|case)\s.*\$\?""")
_CONTINUES = {"&&", "||", "|"}
_OPENS = {"if", "elif", "while", "until", "for", "case"}
_UNFINISHED = {"then", "else", "do", "in", "{", "(", "&", ";;"}
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_TESTS = {"!", "if", "elif", "while", "until"}
_BEFORE_A_COMMAND = {*_TESTS, "then", "else", "do", "{"}
_SEPARATORS = {"\n", ";", ";;", "&", "&&", "||", "("}
_COMPOUND_ENDS = {")", "}", "fi", "done", "esac"}


def simple_commands(script: str) -> Iterator[list[str]]:
    """The words of each command, unquoted and not expanded."""
    tokens = (each[0] for each in _TOKEN.finditer(script) if not (each["blank"] or each["document"]))
    for is_between, words in groupby(tokens, lambda word: word in (*_SEPARATORS, "|", ")")):
        with suppress(ValueError):  # An open quote.
            yield from () if is_between else filter(None, [shlex.split(" ".join(words))])


def strict_shell(script: str) -> tuple[str, ...]:
    """The arguments that run `script` so that it fails as soon as one of its commands does.

    `sh -e` alone goes on after `cd gone && make test` and after `! grep TODO`, so those are made to count.
    It also stops before a command can look at `$?`, so a command whose status is tested next is spared.
    """
    commands: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(script):
        if token[0] not in ("\n", ";"):
            commands[-1] += [] if token["blank"] else [token]
        elif commands[-1] and commands[-1][-1][0] not in _CONTINUES:
            commands.append([])
    parts, start = list[str](), 0
    for command, following in pairwise(commands):
        words = [token[0] for token in command]
        if not following or _OPENS.intersection(words) or words[-1] in _UNFINISHED or command[-1]["document"]:
            continue
        if words[-1] == ")" and (words.count(")") > words.count("(") or words[-2:] == ["(", ")"]):
            continue  # A pattern of `case`, or the head of a function.
        is_read = _READS_STATUS.match(script, following[0].start(), following[-1].end())
        if is_read or "&&" in words or words[0] == "!":
            parts += script[start : command[-1].end()], " && :" if is_read else " || (exit $?)"
            start = command[-1].end()
    script = "".join([*parts, script[start:]])
    if not _PIPE.search(script):
        return "/bin/sh", "-ec", script
    # dash has no pipefail. A system without bash has a `sh` that does.
    shell = (bash, "--posix") if (bash := shutil.which("bash")) else ("/bin/sh",)
    return *shell, "-o", "pipefail", "-ec", _with_fair_pipes(script)


def _with_fair_pipes(script: str) -> str:
    """Spare the commands that `pipefail` would count wrongly.

    One that SIGPIPE ends, as in `git log | head`, has not failed. And where a pipeline is itself a test, as
    in `! pytest | grep FAILED`, counting an earlier command would turn a failure into a pass.
    """
    parts, copied = list[str](), 0
    command: list[re.Match[str]] = []  # Since the last separator or pipe.
    is_test = follows_pipe = False
    has_patterns = re.search(r"\bcase\b", script) is not None  # In which `a|b)` is no pipeline.
    for token in (token for token in _TOKEN.finditer(script) if not token["blank"]):
        word = token[0]
        if word == "|":
            is_simple = command and not any(each[0] in _COMPOUND_ENDS or each["document"] for each in command)
            if is_simple and not command[-1][0].endswith(">") and not (has_patterns and len(command) == 1):
                trap = "exit 0" if is_test else "[ $? != 141 ] || exit 0"
                start, end = command[0].start(), command[-1].end()
                parts += script[copied:start], f"{{ trap '{trap}' EXIT; ", script[start:end], "; }"
                copied = end
            command = []
        elif word == "\n" and follows_pipe:
            continue
        elif word in _SEPARATORS:
            command = []
            is_test = is_test and word in ("&&", "||", "(")
        elif not command and word in _BEFORE_A_COMMAND:
            is_test = word in _TESTS
        else:
            command.append(token)
        follows_pipe = word == "|"
    return "".join([*parts, script[copied:]])
