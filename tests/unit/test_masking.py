from hypothesis import given
from hypothesis import strategies as st

from pooldeck.supervisor.masking import Masker

SECRETS = ["abcabc-1", "abcabc-1-longer", "first line\n  second line\n}\n", "pässwörd"]
PIECES = st.sampled_from([*SECRETS, "abc", "abcabc-", "\n", "\r", " ", "first", "ä"])


@given(st.lists(PIECES, max_size=12), st.integers(1, 20))
def test_no_secret_shows_however_the_output_is_cut(pieces, size):
    data, masker = "".join(pieces).encode(), Masker(SECRETS)
    shown = b"".join(masker.feed(data[start : start + size]) for start in range(0, len(data), size)) + masker.finish()
    assert shown.decode() == Masker(SECRETS).whole(data.decode())
    assert not any(
        secret in shown.decode() for secret in ("abcabc-1", "-longer", "first line", "second line", "pässwörd")
    )


def test_a_whole_line_is_never_held_back_and_other_text_is_left_alone():
    masker = Masker(SECRETS)
    assert masker.feed(b"{ abc }\n") == b"{ abc }\n"
    assert [masker.feed(b"50% abcabc"), masker.feed(b"-1 done")] == [b"50% ", b"[secret] done"]
