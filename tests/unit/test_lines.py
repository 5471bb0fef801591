from hypothesis import given
from hypothesis import strategies as st

from pooldeck.protocol.limits import LOG_LINE_CHARS
from pooldeck.supervisor.lines import LineAssembler


def assemble(*pieces):
    assembler = LineAssembler()
    return [line for piece in pieces for line in assembler.feed(piece)] + assembler.finish()


def test_a_progress_bar_shows_before_any_newline_and_leaves_one_line():
    assembler = LineAssembler()
    for percent in range(101):
        assert assembler.feed(f"\r{percent}%".encode()) == []
        assert assembler.open_line == f"{percent}%"
    assert assembler.feed(b"\n") == ["100%"]
    assert assembler.open_line == ""


def test_a_bar_that_ends_each_drawing_with_a_return_shows_too():
    assembler = LineAssembler()
    assembler.feed(b"1%\r")
    assembler.feed(b"2%\r")
    assert assembler.open_line == "2%"


def test_a_nested_bar_does_not_flood_the_log():
    redraws = [piece for step in range(50) for piece in (b"\n", f"\rinner {step}".encode(), b"\x1b[A")]
    assert assemble(b"\router 0", *redraws, b"\router 1\n") == ["outer 0", "outer 1"]


def test_crlf_is_a_line_ending_even_when_split():
    assert assemble(b"one\r", b"\ntwo\r\n\r\n") == ["one", "two", ""]


def test_invalid_utf8_is_replaced_and_a_split_character_is_whole():
    assert assemble(b"\xff caf\xc3", b"\xa9\n\xe2\x82") == ["\ufffd café", "\ufffd"]


def test_a_huge_line_is_split_without_loss():
    lines = assemble(*[b"x" * 65536] * 20, b"\n")
    assert max(map(len, lines)) == LOG_LINE_CHARS
    assert "".join(lines) == "x" * 65536 * 20


@given(st.lists(st.text("aé\r\n", max_size=6), max_size=8))
def test_lines_do_not_depend_on_how_the_pipe_cuts_them(pieces):
    whole = "".join(pieces).encode()
    assert assemble(*(piece.encode() for piece in pieces)) == assemble(whole) == assemble(*(bytes([b]) for b in whole))
