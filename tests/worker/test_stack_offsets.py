import pytest

from tvmbench.worker.execute.stack_offsets import _measure_stack_offset, call_at_stack_offset


def test_offset_indices_cover_all_aligned_offsets_in_cache_line():
    first, *others = sorted(
        call_at_stack_offset(index, _measure_stack_offset) for index in range(4)
    )
    assert [offset - first for offset in others] == [16, 32, 48]


def test_exception_propagates_through_c_frames():
    with pytest.raises(ZeroDivisionError):
        call_at_stack_offset(1, lambda: 1 / 0)
