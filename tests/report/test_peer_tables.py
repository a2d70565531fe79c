"""Tests the peer tables in the terminal and in HTML, on synthetic times."""

from dataclasses import replace

import pytest
from support import ROOT

from tvmbench.model.peer_times import Peer, PeerTimes, Roofline
from tvmbench.report.html import render_html
from tvmbench.report.terminal import format_run_summary
from tvmbench.storage.result_files import load_results


@pytest.mark.parametrize("roofline", [None, Roofline(1000, 2e6, 10, 1e9)])
def test_reports_show_speedup_roofline_and_missing_peer(roofline):
    run = load_results(ROOT / "tests/storage/format1/run.json")
    peers = [Peer("ONNX Runtime", "1", (2e-3,), "eager"), Peer("PyTorch", "2", reason="no model")]
    result = run.results[0]
    run = replace(
        run, peer_times=[PeerTimes(result.case, result.variant, (1e-3,), peers, roofline)]
    )
    for text in (format_run_summary(run, detailed=True), render_html(run)):
        assert "TVM is 2x as fast as the faster peer" in text
        assert "PyTorch: no model" in text
        assert ("50% of the roofline" in text or " 50%\n" in text) == bool(roofline)
