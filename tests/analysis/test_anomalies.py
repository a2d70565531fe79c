from tvmbench.analysis.anomalies import find_anomaly_candidates
from tvmbench.model.variant import VARIANTS


def test_candidates_cover_fusion_schedule_and_threads():
    times = {
        "on-stock-1": 10,
        "on-stock-2": 10,
        "off-stock-1": 8,
        "on-tuned-1": 12,
        "on-tuned-2": 12,
    }
    programs = "aabcd"
    by_id = {variant.id.removeprefix("cpu-"): variant for variant in VARIANTS}
    timed = {by_id[name]: (p, t) for p, (name, t) in zip(programs, times.items(), strict=True)}
    assert [s.message for s in find_anomaly_candidates(timed)] == [
        "fused is slower than unfused",
        "tuned is slower than no schedule",
        "more threads don't help",
    ]
