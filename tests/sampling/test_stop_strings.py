"""The one matcher of stop strings, on tokens that are pieces of UTF-8."""

import pytest

from strop.sampling.stop_strings import find_stop, may_complete_stop


def decode(tokens):
    return b"".join(tokens).decode(errors="replace")


@pytest.mark.parametrize(
    ("tokens", "stops", "checked", "start", "end"),
    [
        ([b"a", b"b", b"c", b"d"], ["bc"], 0, 0, 3),
        ([b"a", b"b", b"c", b"d"], ["cd", "b"], 0, 0, 2),
        ([b"a", b"b", b"c", b"d"], ["abc"], 2, 0, 3),
        ([b"a", b"bcd", b"e"], ["bc"], 1, 0, 2),
        ([b"x", b"\xf0", b"\x9f", b"\xa6", b"\x8a", b"y"], ["🦊"], 4, 0, 5),
        ([b"a", b"b", b"c"], ["bc"], 2, 2, None),
        ([b"a", b"b"], ["ab"], 2, 0, None),
        ([b"a", b"b"], [], 0, 0, None),
    ],
)
def test_a_turn_ends_with_the_first_new_token_that_completes_a_stop_begun_after_the_prompt(
    tokens, stops, checked, start, end
):
    assert find_stop(decode, tokens, stops, checked, start) == end


def test_the_pre_check_rules_out_only_tokens_that_cannot_complete_a_stop():
    def without_leading_space(tokens):
        return decode(tokens).lstrip()

    assert may_complete_stop(decode, b">\n", ["</call>"])
    assert may_complete_stop(decode, b"\x8a", ["🦊"])
    assert may_complete_stop(without_leading_space, b" x", ["Observation: "])
    assert not may_complete_stop(decode, b"call", ["</call>"])
