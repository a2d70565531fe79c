import runpy

import numpy as np
import pytest
from support import ROOT, make_case_toml

from tvmbench.case.load import load_cases, load_file
from tvmbench.case.select import select_cases
from tvmbench.checking.suite import validate_cases
from tvmbench.model.errors import UsageError
from tvmbench.reference.data import make_data

VALID_CASE = '''[head]
about = "A head."
params = [{ c = 4, shape = [7, 5] }, { id = "wide", c = 8, shape = [3, 9] }]
inputs.x = "float32[1, c, *shape]"
graph = """
pooled = nn.adaptive_avg_pool2d(x, output_size=[1, 1])
reshape(pooled, [1, c])
"""
expect = [{ fusion = "on", kernels = 1 }]

[[head.known]]
fails = ["kernels"]
tvm = ">=0.25"
'''


@pytest.fixture(scope="module")
def bundled_cases():
    return load_cases()


def test_load_file_creates_one_case_per_params_row(case_file):
    cases = load_file(case_file(VALID_CASE))
    assert [case.id for case in cases] == ["mine/head[c=4,shape=[7,5]]", "mine/head[wide]"]
    assert [case.inputs[0].shape for case in cases] == [(1, 4, 7, 5), (1, 8, 3, 9)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("[head]", "\ufeff[head]"),
        ("\npooled =", "\n\t  pooled ="),
        ("\nreshape(pooled, [1, c])", "\n# flatten\n    R.reshape(pooled,\n(1, c))  # done"),
        ("nn.adaptive", "relax.op.nn.adaptive"),
        ("float32[", "Float32 ["),
        ("pooled", "renamed"),
        ("A head.", "Ein größerer Kopf — 头"),
        ("kernels = 1", "kernels = 2"),
    ],
)
def test_digest_ignores_descriptions_and_formatting(tmp_path, old, new):
    digests = []
    for text in (VALID_CASE, VALID_CASE.replace(old, new)):
        (tmp_path / "it.toml").write_bytes(text.encode())
        digests.append([case.compute_digest() for case in load_file(tmp_path / "it.toml")])
    assert digests[0] == digests[1]
    assert len(set(digests[0])) == 2


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("reshape(", "reshap(", 7, "unknown operator 'reshap'; did you mean 'reshape'?"),
        ("output_size=", "outputsize=", 6, "did you mean 'output_size'?"),
        ("(pooled, [", "(poled, [", 7, "unknown name 'poled'; did you mean 'pooled'?"),
        ("[1, c])", "[3, c])", 7, "cannot reshape"),
        ("[1, c])", "[1, c]", 7, "was never closed"),
        ("reshape(pooled, [1, c])", "y = exp(pooled)", 7, "must be the output"),
        ("reshape(pooled, [1, c])", "pooled + x", 7, "use add()"),
        ("reshape(pooled, [1, c])", "add(pooled, 1)", 7, "'x2' must be a tensor"),
        ("reshape(pooled, [1, c])", "add(x, const(1, 'int32'))", 7, "one dtype"),
        ("reshape(pooled, [1, c])", "exp(pooled[0])", 7, "not a tuple"),
        ("reshape(pooled, [1, c])", "exp(split(x, 2, 1))", 7, "pick an item"),
        ("reshape(pooled, [1, c])", "broadcast_to(x, [10000000000, c, *shape])", 7, "limit"),
        ("reshape(pooled, [1, c])", "__import__('os').system('true')", 7, "unknown"),
        ("reshape(pooled, [1, c])", "[y for y in x]", 7, "not allowed"),
        ("graph =", "grpah =", 5, "unknown key 'grpah'; did you mean 'graph'?"),
        ('about = "A head."', "about = 3", 2, "'about' should be a valid string"),
        ('about = "A head."', "about = A head", 2, "not valid TOML"),
        ('about = "A head."', "about = \u201cA head\u201d", 2, "has a left double quotation mark"),
        ('about = "A head."', "about\u00a0= 'A head'", 2, "has a no-break space"),
        ("[head]\n", "```toml\n[head]\n", 1, "'```toml'"),
        ("float32", "int4", 6, "has an int4 operand, which requires astype"),
        (
            '"float32[1, c, *shape]"',
            "{ type = 'int4[2]', values = [1, 8] }",
            4,
            "from -8 to 7",
        ),
        ('about = "A head."', "dynamic = ['n']", 2, "unknown name in 'params' 'n'"),
        ('about = "A head."', "only = { fusion = 'yes' }", 2, "fusion is one of"),
        ('inputs.x = "float32[1, c, *shape]"', "", 1, "'inputs' is missing"),
        ("float32", "flaot32", 4, "did you mean 'float32'?"),
        ("[1, c, *shape]", "[1, -c]", 4, "non-negative integers"),
        ("[1, c, *shape]", "[99999, 99999]", 4, "limit of 2 GiB"),
        ("[1, c, *shape]", "(1, c)", 4, "can't read the type"),
        ('"float32[1, c, *shape]"', "{ type = 'int8[2]', values = [1, 300] }", 4, "does not fit"),
        ('"float32[1, c, *shape]"', "{ type = 'int8[2]', values = [1] }", 4, "needs 2 values"),
        ('"float32[1, c, *shape]"', "{ type = 'int8[2]', file = '../x.npy' }", 4, "outside"),
        ('"float32[1, c, *shape]"', "{ type = 'int8[2]', file = 'x.npy' }", 4, "can't read"),
        ("kernels = 1 }", "kernels = 1 },\n{ kernls = 2 },\n", 10, "did you mean 'kernels'?"),
        ("kernels = 1", "kernels = 'few'", 9, "a bound such as"),
        ('about = "A head."', "only.fusion = 'off'", 9, "expect[0] matches no variant allowed by"),
        ('"float32[1, c, *shape]"', "{ type = 'int8[2]', range = [3, 1] }", 4, "got [3, 1]"),
        ('fusion = "on"', "c = 5", 9, "matches no row of 'params'"),
        ('fusion = "on"', "fusion = 'plain', schedule = 'tuned'", 9, "no variant"),
        ('["kernels"]', '["value"]', 12, "did you mean 'values'?"),
        ('">=0.25"', '"soon"', 13, "not a version range"),
        ('tvm = ">=0.25"', "seen = { copy_kernels = 1 }", 13, "not a check or a metric in 'fails'"),
        ('id = "wide", c = 8, shape = [3, 9]', "c = 4, shape = [7, 5]", 3, "the same id"),
    ],
)
def test_invalid_case_reports_line_and_cause(case_file, old, new, line, cause):
    assert old in VALID_CASE
    path = case_file(VALID_CASE.replace(old, new))
    with pytest.raises(UsageError) as error:
        validate_cases(load_file(path))
    assert str(error.value).startswith(f"{path}:{line}: ")
    assert cause in str(error.value)


def test_load_file_rejects_utf16(tmp_path):
    (tmp_path / "it.toml").write_text(VALID_CASE, encoding="utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        load_file(tmp_path / "it.toml")


def test_load_cases_rejects_duplicate_ids(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "same.toml").write_text(make_case_toml("exp(x)"))
    with pytest.raises(UsageError, match="'same/it' too"):
        load_cases([tmp_path])


def test_tensor_data_from_default_range_file_and_values(case_file, tmp_path):
    np.save(tmp_path / "d.npy", np.asfortranarray(np.arange(6, dtype="int16").reshape(2, 3)))
    text = """
        [it]
        inputs.a = "float32[200]"
        inputs.b = "float32[200]"
        inputs.c = { type = "int8[200]", range = [3, 4] }
        inputs.d = { type = "int16[2, 3]", file = "d.npy" }
        weights.e = { type = "float16[1, 2]", values = [-inf, 2] }
        graph = "a"
    """
    (case,) = load_file(case_file(text))
    a, b, c, d, e = map(make_data, case.inputs + case.weights)
    assert a.min() < 0 < a.max()
    assert (a == make_data(case.inputs[0])).all()
    assert (a != b).all()
    assert set(c) == {3, 4}
    assert d.tobytes() == np.arange(6, dtype="int16").tobytes()
    assert e.tolist() == [[-np.inf, 2]]


@pytest.mark.parametrize(
    ("expression", "expected_ids"),
    [
        ("resnet18_head", ["pool_reshape/resnet18_head"]),
        ("winograd/*hw=7]", ["winograd/nhwc[c=512,hw=7]"]),
        ("winograd/ and small and not odd", ["winograd/dilated"]),
        ("softmax/masked or winograd/strided", ["softmax/masked", "winograd/strided"]),
    ],
)
def test_select_cases_matches_bundled_ids_and_tags(bundled_cases, expression, expected_ids):
    assert [case.id for case in select_cases(bundled_cases, [expression])] == expected_ids


def test_empty_selection_suggests_nearest_ids(bundled_cases):
    with pytest.raises(UsageError, match="pool_reshape/resnet18_head"):
        select_cases(bundled_cases, ["resnet19_head"])


def test_digest_is_stable_across_releases(case_file):
    assert load_file(case_file(VALID_CASE))[0].compute_digest() == "54d4c7bda40ee858"


def test_generated_docs_are_current():
    for name, render_page in runpy.run_path(ROOT / "docs/generate.py")["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == render_page(), (
            "run python docs/generate.py"
        )
