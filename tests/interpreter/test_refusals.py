"""What cannot be recorded is refused with its reason, and the call still ends as CPython's does."""

import pytest
from interpreter import world
from interpreter.comparison import compare

REST = "\nw.log.append([i * w.n for i in w.items])\nw.obj.scaled(), f'{w.money}', sorted(locals())"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("print(end='')", "OPAQUE_CALL"),
        ("class Local(Base):\n    n = w.n\nw.n = Local(1).n", "OPAQUE_CALL"),
        ("w.m = eval('w.n + GAIN')", "OPAQUE_CALL"),
        ("with threading.Lock():\n    w.n += 1", "OPAQUE_CALL"),
        ("w.obj.__class__ = Base", "OPAQUE_CALL"),
        ("os.environ['WORLD'] = 'set'", "OPAQUE_CALL"),
        ("repr(w.obj)", "OPAQUE_CALL"),
        ("hash(Child(1))", "OPAQUE_OBJECT"),
        ("id(Child(1)) % 2", "OPAQUE_OBJECT"),
        ("w.text = re.sub('a', lambda match: w.text, 'a')", "HIDDEN_CALLBACK"),
        ("w.x = math.sqrt(w.money)", "HIDDEN_CALLBACK"),
        (
            "def peek():\n    return sys._getframe().f_code.co_name\nw.text = peek()",
            "UNSUPPORTED_CODE",
        ),
        ("async def later():\n    pass\nlater().close()", "UNSUPPORTED_CODE"),
        ("w.log.append(OwnError(1))", "ESCAPING_OBJECT"),
        ("w.log.append(iter(w.items))", "ESCAPING_OBJECT"),
    ],
)
def test_refusal_names_its_reason_and_changes_nothing(body, reason):
    refusals, replays, _ = compare(body + REST, world.DISTURBANCES[::10])
    assert refusals[0].reason.name == reason, refusals[0]
    assert replays == 0
