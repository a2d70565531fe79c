import pytest

from tvmbench.case.select import select_ids
from tvmbench.model.errors import UsageError

TAGS = {
    "padding/reflect": [],
    "softmax/odd[axis=0]": ["small"],
    "softmax/bert[shape=(1,2)]": ["real"],
    "softmax/masked": [],
}


@pytest.mark.parametrize(
    ("expression", "expected_indices"),
    [
        ("(padding/reflect or softmax/odd or softmax/masked)", [0, 1, 3]),
        ("softmax/ and not (real or small)", [3]),
        ("padding or softmax and real", [0, 2]),
        ("not not small", [1]),
        ("(bert[shape=(1,2)] or odd[axis)", [1, 2]),
        ("soft*ed", [3]),
    ],
)
def test_select_ids_follows_pytest_grammar(expression, expected_indices):
    assert select_ids(TAGS, [expression]) == {list(TAGS)[index] for index in expected_indices}


@pytest.mark.parametrize("expression", ["(real", "real or", "real small", "()", "real not small"])
def test_select_ids_rejects_malformed_expression(expression):
    with pytest.raises(UsageError, match="malformed"):
        select_ids(TAGS, [expression])
