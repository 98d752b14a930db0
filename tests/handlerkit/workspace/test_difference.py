import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handlerkit.workspace.difference import ABSENT, Difference, differences

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def test_each_difference_is_named_by_its_path():
    one = [{"label": "cat", "score": 0.9, "box": {"x min": 1}, "old": None}]
    other = [{"label": "dog", "score": 0.9004, "box": {"x min": 2}, "new": []}]

    assert list(differences(one, other)) == [
        Difference("reply[0].label", "cat", "dog"),
        Difference('reply[0].box["x min"]', 1, 2),
        Difference("reply[0].old", None, ABSENT),
        Difference("reply[0].new", ABSENT, []),
    ]


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        (0.5, 0.501, True),
        (0.5, 0.5011, False),
        (1, 1.0, True),
        (1889, 1890, False),
        (10**400, 1.0, False),
        (math.nan, math.nan, True),
        (math.nan, 0, False),
        (math.inf, -math.inf, False),
        (True, 1, False),
        ("1", 1, False),
        ([1], [1, 1], False),
        ({"$contains": "a"}, "a", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values(one, other, agree):
    assert any(differences(one, other)) != agree


@pytest.mark.parametrize(
    ("pattern", "reply", "misses"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, []),
        ({"a": None}, {}, ["reply.a"]),
        ({"warnings": []}, {"warnings": ["cut"]}, ["reply.warnings"]),
        ({"$contains": "1889"}, "In 1889.", []),
        ({"$contains": "1889"}, 1889, ["reply"]),
        ({"$contains": "a"}, {"a": 1}, ["reply"]),
        ({"$contains": {"label": "cat"}}, [{"label": "dog"}, {"label": "cat", "score": 1}], []),
        ({"$contains": {"label": "cat"}}, [{"label": "dog"}], ["reply"]),
        ({"$starts": [0.1, 0.2]}, [0.1002, 0.3, 0.4], ["reply[1]"]),
        ({"$starts": [1, 2]}, [1], ["reply"]),
        ({"$starts": "Yes", "$contains": "cat"}, "Yes, a cat", []),
        ({"$starts": "Yes", "$contains": "cat"}, "No, a cat", ["reply"]),
    ],
)
def test_patterns(pattern, reply, misses):
    assert [each.path for each in differences(pattern, reply, pattern=True)] == misses


@given(JSON, JSON)
def test_a_value_agrees_with_itself_and_order_does_not_matter(one, other):
    assert not any(differences(one, one)) and not any(differences(one, one, pattern=True))
    assert {each.path for each in differences(one, other)} == {each.path for each in differences(other, one)}
