"""Seeded random programs that read and change shared state, beside CPython."""

import os
import random

import pytest
from interpreter import world
from interpreter.comparison import compare

BATCHES = int(os.environ.get("RANDOM_BATCHES", "4"))

# A capital letter after `$` stands for any choice of that kind.
GRAMMAR = {
    "N": "a;b;1;0;w.n;w.m;GAIN;w.x;"
    "$N + $N;$N * 2;$N // $N;len($C);$L[$I];$D[$K];$D.get($K, 7);"
    "$O.value;$O.size;$O.factor;$O.scaled($N);$O.twice;sum($L);"
    "w.bump();leak($N);w.slotted.first;w.lazy.a;"
    "($N if $B else $N);$L.pop();$D.pop($K, 0);$D.setdefault($K, $N);getattr($O, 'extra', 0);"
    "VARIABLE.get();max($L, default=0);next(iter($L), 0);$O.square;(lambda: a + w.n)()",
    "I": "0;-1;1;w.n",
    "K": "'a';'b';'c';'value'",
    "B": "w.flag;$C;$N > $N;$K in $D;$N in $L;$N in w.members;$L is $L;$O is $O;$D == $D;not $B;"
    "($B and $B);($B or $B);hasattr($O, 'extra');$O in w.by_object;isinstance($O, Child)",
    "L": "w.items;w.others;w.log;w.nested[0];w.queue;items;w.groups[$K];w.point.tags",
    "D": "w.table;w.spare;w.ordered;w.mapping;table;vars($O);w.lazy.table",
    "O": "w.obj;w.peer;thing",
    "C": "$L;$D;w.members",
    "S": "a = $N;b += $N;w.n = $N;GAIN = $N;$L.append($N);$L[$I] = $N;$L.extend([$N, $N]);"
    "$L.clear();"
    "$L.reverse();del $L[$I];$L.insert(1, $N);$L.remove($N);$D[$K] = $N;$D[$K] += 1;del $D[$K];"
    "$D.update($D);$D.clear();$D.popitem();w.ordered.move_to_end($K);$O.value = $N;$O.extra = $N;"
    "del $O.extra;$O.size = $N;$O.twice = $N;Base.factor = $N;Child.factor = $N;w.members.add($N);"
    "w.members.discard($N);items = $L;table = $D;thing = $O;w.others = $L;w.spare = $D;w.peer = $O;"
    "w.items = [x + $N for x in $L];w.table = dict($D);w.obj = Child($N);"
    "w.log = list(w.log);w.items = $L[:];w.pair = (w.pair[0], list(w.pair[1]));"
    "out.append($N);"
    "out.append($B);out.append(list($C));out.append($C);w.slotted.first = $N;VARIABLE.set($N);"
    "w.by_object[$O] = $N;a, b = b, a;b = $D[$K]\n$D[$K] = a;"
    "b = w.table['a']\nw.table['a'] = 5\n$S\nw.table['a'] = b",
}
CHOICES = {kind: text.split(";") for kind, text in GRAMMAR.items()}
BLOCKS = (
    "if $B:\n{}\nelse:\n{}",
    "for a in list($L)[:3]:\n{}",
    "for a in counting(2):\n{}\n    if $B:\n        break",
    "with changed($O, $N):\n{}",
    "try:\n{}\nfinally:\n{}",
    "with contextlib.suppress(LookupError):\n{}",
)


def expand(rng, text, depth=0):
    head, *rest = text.split("$")
    for part in rest:
        choices = CHOICES[part[0]]
        choice = rng.choice(
            [c for c in choices if depth < 2 or f"${part[0]}" not in c][: 6 if depth > 3 else None]
        )
        head += expand(rng, choice, depth + 1) + part[1:]
    return head


def block(rng, depth, count):
    lines = []
    for _ in range(count):
        if depth < 2 and rng.random() < 0.25:
            bodies = [indent(block(rng, depth + 1, 2)) for _ in range(2)]
            lines.append(expand(rng, rng.choice(BLOCKS)).format(*bodies))
        else:
            statement = indent(expand(rng, "$S"))
            lines.append(f"try:\n{statement}\nexcept Exception as e:\n    out.append(str(e))")
    return "\n".join(lines)


def indent(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs_agree_with_cpython(batch):
    recorded = replayed = 0
    for seed in range(25 * batch, 25 * batch + 25):
        rng = random.Random(seed)
        start = "a, b, out, items, table, thing = 1, 2, [], [1], {'a': 1}, Child(1)"
        body = f"{start}\n{block(rng, 0, rng.randint(2, 6))}\na, b, out, items, table, thing"
        refusals, _, replays = compare(body, numbers_vary=seed % 2)
        recorded += not refusals
        replayed += replays
    assert recorded >= 20
    assert replayed >= 25 * len(world.DISTURBANCES) // 2
