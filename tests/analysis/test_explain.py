from tvmbench.analysis.explain import find_first_difference


def test_first_difference_ignores_temporary_difference():
    base = [("a", "1"), ("b", "2"), ("c", "3"), ("d", "4")]
    new = [("a", "renamed"), ("b", "2"), ("extra", "x"), ("c", "x"), ("d", "y")]
    assert find_first_difference(base, new) == ("extra or c", ("@@ -1 +1 @@", "-3", "+x"))
    assert find_first_difference(base, base) == (None, ())
