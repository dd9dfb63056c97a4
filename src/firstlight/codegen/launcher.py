"""The launcher, which every program shares.

``i64 launch(ptr table, ptr bases)`` runs a list of steps without returning to Python. The table is
64-bit words: the number of steps, the most arguments of any, and then for each step

    function, items, grain, count, and count pairs of (base, offset)

Each argument is ``bases[base] + offset``. A step with no function is a check of the byte that its
argument points to. The result is 0, or one more than the number of the check that failed.
"""

from __future__ import annotations

from firstlight.codegen.target import torch_symbol
from firstlight.codegen.text import Module


def write_launcher(module: Module, name: str) -> None:
    function = module.define(name, "ptr %table, ptr %bases", "i64")
    pool = {name: torch_symbol(name) for name in ("torch_parallel_for", "torch_get_num_threads")}
    found = {name: address for name, address in pool.items() if address}
    has_pool = found == pool
    function.module.imports.update(found)
    steps = function.word("i64", "%table", 0)
    args = function.value(f"alloca i64, i64 {function.word('i64', '%table', 1)}")
    if has_pool:
        # The first call on a thread also gives that thread torch's setting.
        function.call("torch_get_num_threads", "i32", ("ptr", args))

    with function.loop(0, steps, [("ptr", function.element("i64", "%table", 2))]) as loop:
        step = loop.carried[0]
        code = function.word("ptr", step, 0)
        items, grain, count = (function.word("i64", step, field) for field in (1, 2, 3))
        with function.loop(0, count, [("ptr", function.element("i64", step, 4))]) as arguments:
            pair = arguments.carried[0]
            base = function.word("i64", "%bases", function.word("i64", pair, 0))
            value = function.integer("add", base, function.word("i64", pair, 1))
            function.do(
                f"store i64 {value}, ptr {function.element('i64', args, arguments.position)}"
            )
            arguments.carried[0] = function.element("i64", pair, 2)
        loop.carried = arguments.carried

        is_check = function.value(f"icmp eq ptr {code}, null")
        with function.when(is_check):
            flag = function.value(f"load i8, ptr {function.word('ptr', args, 0)}")
            with function.when(function.value(f"icmp ne i8 {flag}, 0"), leaves=True):
                function.do(f"ret i64 {function.integer('add', loop.position, 1)}")
        with function.when(function.value(f"xor i1 {is_check}, true")):
            is_small = function.integer("icmp sle", items, grain) if has_pool else "true"
            with function.when(is_small):
                function.do(f"call void {code}(i64 0, i64 {items}, ptr {args})")
            if has_pool:
                with function.when(function.value(f"xor i1 {is_small}, true")):
                    bounds = [("i64", "0"), ("i64", items), ("i64", grain)]
                    function.call(
                        "torch_parallel_for", "i32", *bounds, ("ptr", code), ("ptr", args)
                    )
    function.do("ret i64 0")
