"""Formats TVM's times next to those of the peer libraries and the roofline."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from tabulate import tabulate

from tvmbench.model.peer_times import PEERS, PeerTimes, Roofline
from tvmbench.model.variant import Target
from tvmbench.report.charts import Chart, Point, make_time_point
from tvmbench.report.families import compute_row_means, get_family
from tvmbench.report.formatting import format_bytes, format_count, format_duration, format_factor

HEADERS = (
    *("case", "threads", "schedule", "TVM", *PEERS.values()),
    *("vs faster peer", "roofline", "bottleneck", "of roofline"),
)


def format_row(times: PeerTimes) -> list[str]:
    """Return one cell for each of `HEADERS`."""
    cells = [
        times.case,
        "GPU" if times.variant.target is Target.CUDA else str(times.variant.threads),
        times.variant.schedule,
        format_duration(times.seconds),
        *(format_duration(peer.seconds) or "-" for peer in times.peers),
        format_factor(times.speedup) if times.speedup else "-",
    ]
    if not (roofline := times.roofline):
        return [*cells, "-", "-", "-"]
    fraction = roofline.seconds / times.seconds
    return [*cells, format_duration(roofline.seconds), roofline.bottleneck, f"{fraction:.0%}"]


def _describe_device(times: PeerTimes) -> str:
    is_cuda = times.variant.target is Target.CUDA
    return "the GPU" if is_cuda else format_count(times.variant.threads, "thread")


def _describe_roofline(roofline: Roofline) -> str:
    memory = f"{format_bytes(roofline.bytes_moved)} at {roofline.bytes_per_second / 1e9:.3g} GB/s"
    operations = format_count(roofline.operations, "operation")
    arithmetic = f"{operations} at {roofline.operations_per_second / 1e9:.3g} GFLOP/s"
    return f"{memory}, or {arithmetic}" if roofline.operations else memory


def build_chart(times: PeerTimes) -> Chart:
    rows = [
        ("TVM", times.samples),
        *((peer.name, peer.samples) for peer in times.peers),
        ("roofline", (times.roofline.seconds,) if times.roofline else ()),
    ]
    points = [make_time_point(name, "", samples) for name, samples in rows if samples]
    roofline = _describe_roofline(times.roofline) if times.roofline else "not measured"
    caption = f"Time per call from Python, on {_describe_device(times)}. Roofline: {roofline}."
    return Chart("rows", caption, "seconds", points)


def summarize_speedups(peer_times: Sequence[PeerTimes]) -> Iterator[str]:
    """Yield TVM's geometric mean speed-up for each thread count. Families have equal weight."""
    for device in sorted({_describe_device(times) for times in peer_times if times.speedup}):
        means = compute_row_means(
            Point(get_family(times.case), times.speedup, "")
            for times in peer_times
            if times.speedup and _describe_device(times) == device
        )
        by_family = ", ".join(f"{family} {format_factor(mean)}" for family, mean in means.items())
        overall = format_factor(geometric_mean(means.values()))
        yield f"On {device}, TVM is {overall} as fast as the faster peer ({by_family})."


def format_table(peer_times: Sequence[PeerTimes]) -> str:
    """Return the table, the reason for each missing time, and the mean speed-ups."""
    rows, alignment = map(format_row, peer_times), ["left", *["right"] * (len(HEADERS) - 1)]
    table = tabulate(rows, HEADERS, "plain", colalign=alignment, disable_numparse=True)
    reasons = dict.fromkeys(
        f"{times.case}: no time for {peer.name}: {peer.reason}"
        for times in peer_times
        for peer in times.peers
        if peer.reason
    )
    return "\n".join([table, *reasons, *summarize_speedups(peer_times)])
