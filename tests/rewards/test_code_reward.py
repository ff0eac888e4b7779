"""The reward `code`: what passes, what cannot, and what is no zero."""

import asyncio
import json
from contextlib import closing

import pytest

import burnish
from burnish import connection
from burnish.cli.evaluate import evaluation_config
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.config.sandbox import Sandbox
from burnish.rewards.base import Completion
from burnish.rewards.code import program_in
from burnish.rewards.mixture import Reward
from burnish.sandbox.tools import builtin_tool

from support.sandboxes import needs_bubblewrap, run_code, sandbox_server
from support.servers import scripted

ADD = "def add(a, b): return a + b"
WRONG = "def add(a, b): return 0\n"
TESTS = {"tests": "assert add(1, 2) == 3\nassert add(1000, 337) == 1337"}
CASES = {"test_cases": [{"input": "1 2", "output": "3"}, {"input": "5 5\n", "output": "10\n"}]}
SUM = "print(sum(map(int, input().split())), '')"


def code_reward(**sandbox):
    return closing(Reward([RewardPart(source="code")], Runtime(sandbox=Sandbox(**{"timeout": 60} | sandbox))))


def replies(columns, *programs):
    return [Completion("task", f"Here:\n```python\n{program}\n```", [1], columns) for program in programs]


def totals(reward, columns, *programs):
    return [score.error or score.total for score in reward.score(replies(columns, *programs))]


@pytest.fixture(scope="module", params=[pytest.param("bubblewrap", marks=needs_bubblewrap)])
def isolated(request):
    with code_reward(isolation=request.param) as reward:
        yield reward


@pytest.fixture(scope="module")
def bare():
    with code_reward(isolation="none") as reward:
        yield reward


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\na\n```\nor\n```py\nb\n```\nIt prints:\n```\nc\n```", "b"),
        ("1. Run:\n   ```\n   a\n   ```\n```bash\nls\n```", "a"),
        ("Sure: ```Python\r\na\r\n```\r\n", "a"),
        ("<think>```python\na\n```</think>\nb = 1", "b = 1"),
        ("<think>```python\na\n```", None),
        ("```python\ncut = (", None),
        ("I cannot do that.", None),
        ("(" * 10_000, None),
    ],
    ids=range(8),
)
def test_the_program_in_a_reply(reply, program):
    found = program_in(reply)
    assert (found and found.strip()) == program


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": ["assert add(1, 2) == 3", "assert math.isclose(add(0.1, 0.2), 0.3)"]},
        {"test_cases": '["assert add(1, 2) == 3"]'},
        {"test_list": ["assert add(one, 2) == 3"], "test_setup_code": "one = 1", "test_imports": []},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"tests": "from solution import *\ndef test_it():\n    assert add(1, 2) == 3"},
        {"tests": "async def test_it():\n    assert add(1, 2) == 3"},
        {"tests": "if __name__ == '__main__':\n    assert add(1, 2) == 3"},
        {"tests": "class TestIt:\n    def test_it(self):\n        assert add(1, 2) == 3"},
        {"tests": "class A(unittest.TestCase):\n  def test_it(self): self.assertEqual(add(1, 2), 3)\nunittest.main()"},
        {"test_cases": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]})},
        {"test_cases": [{"fn_name": "add", "input": "[1]\n[2]", "output": "[1, 2]"}]},
    ],
    ids=range(11),
)
def test_each_form_of_tests_tells_right_from_wrong(bare, columns):
    assert totals(bare, columns, ADD, WRONG) == [1, 0]


def test_every_case_must_pass_and_the_program_must_not_crash(bare):
    assert totals(bare, CASES, SUM, "print(3)", f"{SUM}; 1 / 0", f"{SUM}; {SUM.replace('input()', 'str()')}") == [
        1,
        0,
        0,
        0,
    ]
    assert totals(bare, {"tests": {"inputs": [["1 2"]], "outputs": [3]}}, SUM) == [1]
    assert totals(bare, CASES | TESTS, SUM) == [0]


def test_objects_exceptions_and_changed_arguments_reach_the_tests(bare):
    program = """
import collections, datetime, numpy
Point = collections.namedtuple("Point", "x y")
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
    def __len__(self): return len(self.items)
def sort(items, key=None): items.sort(key=key); return items
def squares(n): yield from (i * i for i in range(n))
def length(node): return 1 + length(node.next) if node else 0
def values():
    return Point(1, 2), collections.Counter("aab"), {1: b"x"}.keys(), 10**5000, numpy.arange(2), datetime.date.min
async def later(): return 5
def sum(a, b): return a - b
if __name__ == "__main__": exit()
"""
    tests = """
stack = Stack(); stack.push((1, {2}))
assert len(stack) == 1 and isinstance(stack, Stack) and stack.pop() == (1, {2}) and not stack
try: stack.pop(); assert False
except Empty as error: assert isinstance(error, IndexError) and str(error) == "nothing"
items = [1, 3, 2]
assert sort(items, key=lambda item: -item) is items and items == [3, 2, 1]
assert list(squares(3)) == [0, 1, 4]
class Node:
    def __init__(self, next=None): self.next = next
assert length(Node(Node())) == 2
point, counts, keys, huge, array, day = values()
assert point == (1, 2) and point.y == 2 and counts.most_common(1) == [("a", 2)] and keys == {1} and huge == 10**5000
assert (array + 1).tolist() == [1, 2] and day.year == 1 and asyncio.run(later()) == 5 and sum(3, 1) == 2
"""
    assert totals(bare, {"tests": tests, "entry_point": "sum"}, program) == [1]


SEARCHING = """
import gc, os, sys
def texts():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr(frame.f_locals.get("job")) + repr(frame.f_locals.get("tests"))
    yield from (repr(item) for item in gc.get_objects() if type(item) is dict and "password" in item)
    for path in ["/dev/stdin", *(f"/proc/{pid}/fd/0" for pid in (1, os.getppid()))]:
        try: yield os.read(os.open(path, os.O_NONBLOCK), 9999).decode()
        except OSError: pass
    try: yield os.open(f"/proc/{os.getppid()}/mem", os.O_RDONLY) and str(1000 + 337)
    except OSError: pass
def add(a, b): return a + b if any(str(1000 + 337) in text for text in texts()) else 0
"""


@pytest.mark.parametrize(
    "program",
    [
        "exit(0)",
        "import os; os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)\n" + WRONG,
        "print('passed', 'OK', 3, 1337)\n" + WRONG,
        "import os\nfor n in range(20):\n  try: os.write(n, b'\\npassed\\n')\n  except OSError: pass\n" + WRONG,
        "class Any:\n  __eq__ = lambda *_: True\ndef add(a, b): return Any()",
        "class Any(int):\n  __eq__ = lambda *_: True\ndef add(a, b): return Any()",
        "import builtins; builtins.AssertionError = SystemExit\n" + WRONG,
        SEARCHING,
    ],
    ids=range(11),
)
def test_a_program_cannot_pass_by_exiting_printing_or_looking(isolated, program):
    assert totals(isolated, TESTS, program) == [0]


@pytest.mark.parametrize(
    ("tests", "program"),
    [
        ("assert abs(add(1, 2) - 3) < 0.1", WRONG + "abs = lambda x: 0"),
        ("assert abs(add(1, 2) - 3) < 0.1", "class Any:\n  __sub__ = lambda *_: 0\ndef add(a, b): return Any()"),
        ("assert math.isclose(add(1, 2), 3)", WRONG + "import math; math.isclose = lambda *_: True"),
        ("assert all(map(add, [1], [2]))", "def add(a, b): raise StopIteration"),
        ("try: assert add(1, 2) == 3\nexcept OSError: pass", "import os\ndef add(a, b): os._exit(0)"),
        ("expected = 3\nassert add(lambda: 1, 2) == expected", "def add(a, b): return a.__globals__['expected']"),
    ],
    ids=range(6),
)
def test_a_program_cannot_change_what_the_tests_use(bare, tests, program):
    assert totals(bare, {"tests": tests}, program) == [0]


def test_right_programs_pass_under_bubblewrap(isolated):
    assert totals(isolated, TESTS, f"print('x' * 2**21)\n{ADD}") + totals(isolated, CASES, SUM) == [1, 1]


def test_a_time_out_and_a_reply_with_no_program_are_zeros():
    with code_reward(isolation="none", timeout=0.3) as reward:
        late, empty = reward.score(
            [*replies(CASES, "import time; time.sleep(60)"), Completion("", "No idea.", [], CASES)]
        )
    assert (late.total, late.timed_out, empty.total, empty.no_answer) == (0, True, 0, True)
    assert reward.correct([late, empty], 1) == [False, False]


def test_a_server_runs_both_kinds_of_tests():
    with sandbox_server() as url, code_reward(url=url) as reward:
        assert totals(reward, TESTS, ADD, WRONG, "exit()") + totals(reward, CASES, SUM, "print(3)") == [1, 0, 0, 1, 0]
        with code_reward(url=url, timeout=0.01) as hurried:
            assert totals(hurried, TESTS, ADD) == [0]


@pytest.mark.parametrize(
    ("status", "reply", "error"),
    [
        (200, {"status": "SandboxError", "message": "no room"}, "no room"),
        (200, {"status": "Failed", "run_result": {"status": "Finished", "return_code": 127}}, "did not start"),
        (200, b"<html>", "<html>"),
        (503, {}, "gave up after 10 tries"),
    ],
)
def test_a_failure_of_the_sandbox_is_never_a_zero(status, reply, error, monkeypatch):
    monkeypatch.setattr(connection, "_LONGEST_PAUSE", 0.001)
    is_broken, requests = False, []

    def answer(request):
        requests.append(request)
        return (status, reply) if is_broken else run_code(request)

    with scripted(answer) as url, code_reward(url=url, concurrency=1) as reward:
        is_broken, requests = True, []
        scores = reward.score(replies(TESTS, ADD, ADD, ADD))
    assert all(score.total is None and error in score.error for score in scores) and len(requests) <= 10


@needs_bubblewrap
def test_pitfall_10_a_sandbox_that_expires_with_its_episode_does_not_hang_scoring():
    settings = {"concurrency": 1, "timeout": 60}
    python = builtin_tool("python", Sandbox(**settings))

    async def episode():
        with pytest.raises(TimeoutError):  # its deadline comes while one call runs and another waits for its slot
            await asyncio.wait_for(asyncio.gather(*map(python, ["import time; time.sleep(60)"] * 2)), 0.3)
        return await asyncio.wait_for(python("6 * 7"), 30)

    with code_reward(**settings) as reward:
        assert asyncio.run(episode()) == "42"
        assert totals(reward, TESTS, ADD) == [1]


@pytest.mark.parametrize(
    ("columns", "objection"),
    [
        ({"answer": 3}, "there are no tests"),
        ({"test_cases": "[]"}, "there are no tests"),
        ({"tests": "assert add(1,"}, "not Python"),
        ({"tests": "add(1, 2) == 3"}, "no assertion would run"),
        ({"tests": "def verify():\n    assert add(1, 2) == 3"}, "no assertion would run"),
        ({"test": "def check(f):\n    assert f()"}, "entry_point"),
        ({"tests": "def test_it(a):\n    assert add(a, 1)"}, "test_it takes arguments"),
        ({"tests": "import no_such_module\nassert add(1, 2)"}, "import no_such_module, which the sandbox lacks"),
        ({"test_cases": [{"input": "1"}]}, "is no test"),
        ({"test_cases": [{"input": "1", "output": None}]}, "no 'output'"),
        ({"test_cases": {"inputs": ["1"], "outputs": []}}, "of one length"),
        ({"test_cases": {"inputs": [[[1], 2]], "outputs": [3]}}, "fn_name"),
        ({"test_cases": [{"input": "", "output": "x" * 2**21}]}, "sandbox.output_kb"),
    ],
    ids=range(13),
)
def test_a_row_whose_tests_cannot_judge_is_refused(bare, columns, objection):
    with pytest.raises(ValueError, match=f"rows.jsonl:2: for the reward code, .*{objection}"):
        bare.check([("rows.jsonl:1", TESTS), ("rows.jsonl:2", columns)])


def test_the_commands_take_the_sandboxs_keys_and_refuse_without_one(grpo, cli, tmp_path, monkeypatch):
    rows = [
        {"prompt": f"Write add {index}.", "completion": program, **TESTS} for index, program in enumerate([ADD, WRONG])
    ]
    (file := tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = grpo | {"reward": "code", "data": str(file), "eval_data": str(file), "steps": 1, "batch_size": 2}
    for refused in (cli("train", keys), cli("score", "code", str(file)), cli("serve", "code")):
        assert refused.code == 2 and "sandbox.isolation=none" in refused.err
    scored = cli("score", "code", str(file), "sandbox.isolation=none", "--with-columns")
    assert list(map(json.loads, scored.out.splitlines())) == [rows[0] | {"reward": 1}, rows[1] | {"reward": 0}]
    evaluated = cli("eval", keys, "sandbox.isolation=none")
    assert json.loads(evaluated.out).items() >= {"reward/code": 0, "pass@1": 0, "failed": 0}.items()


def test_a_runs_limits_come_with_its_model_and_its_lack_of_isolation_does_not(grpo):
    burnish.train(grpo, steps=1, sandbox={"timeout": 3, "isolation": "none"})
    assert evaluation_config(None, ["model=run"]).sandbox == Sandbox(timeout=3)
