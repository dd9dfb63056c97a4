import weakref

from firstlight.pysource import FunctionWriter


def test_blocks_nest_and_variables_are_fresh():
    writer = FunctionWriter(size=len)
    count = writer.assign("size(items)")
    with writer.block("try:"), writer.block(f"if {count} < 3:"):
        writer.add(f"return {writer.assign(f'6 // {count}')} + {count}")
    with writer.block("except ZeroDivisionError:"):
        pass
    function = writer.source("share", ["items"]).build()
    assert [function("ab"), function(""), function("abc")] == [5, None, None]
    assert function.__code__.co_filename == "<firstlight share>"


def test_objects_stay_out_of_the_text_and_can_be_replaced():
    writer, text = FunctionWriter(), "'); raise SystemExit  # secret"
    name = writer.bind(text)
    assert writer.bind(text) == name
    assert writer.bind([]) != writer.bind([])
    writer.add(f"return {name}")
    source = writer.source("get")
    assert "secret" not in source.text
    assert source.build()() is text
    assert source._replace(objects={name: 1}).build()() == 1


def test_a_function_is_freed_with_its_last_reference():
    writer = FunctionWriter()
    writer.add("return 1")
    source = writer.source("one")
    function = weakref.ref(source.build())
    assert function() is None
