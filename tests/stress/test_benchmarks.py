"""The benchmarks must notice a wrong answer and a missed target. No timing is judged here."""

import json
import socket
from xml.etree import ElementTree

import pytest

from benchmarks import page, report, sections, work
from benchmarks.chart import chart
from benchmarks.clients import BadAnswer, LineClient
from benchmarks.comparison import prepared
from benchmarks.scaling import Cost
from benchmarks.subjects import SUBJECTS


def verdicts(targets):
    return [row.split("|")[-2].strip(" *") for row in report.verdicts(targets).splitlines()[2:]]


@pytest.mark.parametrize("name", ["direct", "bridge", "http"])
def test_the_work_runs_through_each_of_our_subjects(name):
    with prepared(SUBJECTS[name]) as subject:
        client = subject.start().initialize()
        durations, _ = work.echoes(client, in_flight=32)
        assert len(durations) == 32
        work.large_result(client, 1)
        work.listing(client, 2)
        with pytest.raises(BadAnswer):
            work.listing(client, 3)


@pytest.mark.parametrize("name", ["eras", "confined", "http-eras"])
def test_a_modern_client_calls_each_subject_across_eras(name):
    with prepared(SUBJECTS[name]) as subject:
        durations, _ = work.echoes(subject.start().initialize(), in_flight=32)
        assert len(durations) == 32


@pytest.mark.parametrize(
    "answer",
    [
        {"id": 1, "result": {"content": [{"text": "call number 2"}]}},
        {"id": 2, "result": {"content": [{"text": "call number 2"}]}},
        {"id": 1, "error": {"code": 1002}},
    ],
)
def test_a_wrong_answer_is_not_counted(answer):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(BadAnswer, match="echo"):
        theirs.sendall(json.dumps(answer).encode() + b"\n")
        work.echoes(LineClient(ours, ours))


def test_a_target_is_judged_against_the_best_peer():
    row = {"calls_per_second": 100, "large_ms": 100, "idle_mib": 50, "start_ms": 500}
    figures = {name: dict(row) for name in SUBJECTS}
    figures["bridge"] |= {"calls_per_second": 400, "large_ms": 151, "idle_mib": 45}
    figures["eras"] |= {"calls_per_second": 600}
    figures["http"] |= {"calls_per_second": 500, "start_ms": 400}
    figures["fastmcp"] |= {"calls_per_second": 200, "idle_mib": 40, "large_ms": None}
    samples = {name: {key: [value] for key, value in figures[name].items()} for name in figures}
    assert report.medians(samples) == figures
    targets = [target for _, target in report.against_the_best(samples)]
    assert verdicts(targets) == ["missed", "met", "met", "missed", "missed", "met"]
    assert "fails" in report.subjects(figures)
    assert "fails" in ElementTree.fromstring(chart(figures)).itertext()


def test_a_ratio_is_taken_within_each_turn():
    samples = {"bridge": {"large_ms": [120, 240, 130]}, "direct": {"large_ms": [100, 200, 200]}}
    ((_, target),) = report.against_the_best(samples)
    assert target.figure == 1.2


def test_growth_beyond_the_work_is_reported():
    larger = {"linear": Cost(100, 100, 20), "slow": Cost(100, 140, 20), "fat": Cost(100, 100, 30)}
    costs = {name: [Cost(10, 10, 2), cost] for name, cost in larger.items()}
    assert verdicts(report.linearity(costs)) == ["met", "missed", "missed"]


@pytest.mark.parametrize("name", sections.NAMES)
def test_a_sections_results_replace_its_own_and_nothing_else(name):
    assert sections.load(name).__doc__
    first = page.filled(page.PATH.read_text(), name, "Heading", "FIRST RESULTS")
    second = page.filled(first, name, "Heading", "SECOND RESULTS")
    assert second.count("SECOND RESULTS") == 1
    assert second == first.replace("FIRST RESULTS", "SECOND RESULTS")
