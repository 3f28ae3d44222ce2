"""report.html: what it shows for each cause, how it copes with size, and that the job's text stays text."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
from cluster_simulation import CULPRIT, SCENARIOS, simulate
from simulation import RULES

from rankwatch import CommTask, Ending, Frame, GroupInfo, Raised, RankState, Snapshot, State, ThreadStack, Verdict
from rankwatch.diagnose import stragglers
from rankwatch.diagnose.engine import judge
from rankwatch.hookspecs import Report
from rankwatch.report.html import page
from rankwatch.snapshot import SilentNode, Timings
from rankwatch.task import Channel
from rankwatch.verdict import CallRow, Detail, Process, Site, Straggler

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</title></svg></pre>\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7*7 }}&lt;\x1b\udc80\u202e"
SPELLED = HOSTILE[:-3] + r"\x1b\udc80\u202e"


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data, self.handle_endtag = self.tree.data, self.tree.end

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag == "meta":
            self.tree.end(tag)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def show(snapshot, **changes):
    return parse(page.render(replace(judge(snapshot, RULES), **changes), snapshot))


def words(element):
    return " ".join(" ".join(element.itertext()).split())


def rows(dom, section="calls"):
    """The first grid of a section: each row's cells by its name."""
    body = dom.find(f".//section[@id='{section}']//tbody")
    return {row.findtext("th/span"): row.findall("td") for row in body}


def styles(dom):
    return {name: [cell.get("class") for cell in cells] for name, cells in rows(dom).items()}


def arrows(dom, style="arrow "):
    return {path.findtext("title") for path in dom.iterfind(f".//path[@class='{style}']")}


def program(*ranks, **fields):
    """Each rank's calls on one group, as (op, line). The last is unfinished."""
    group, states = GroupInfo("default", tuple(range(len(ranks)))), {}
    for rank, calls in enumerate(ranks):
        tasks = [
            CommTask(rank, op, group, seq, index=seq, stack=(Frame("/job/train.py", line, "main"),), **fields)
            for seq, (op, line) in enumerate(calls, 1)
        ]
        tasks[-1] = replace(tasks[-1], state=State.STARTED, blocked=True, awaited_at=0.0)
        states[rank] = RankState(rank, tuple(tasks), steady_for=5.0)
    return Snapshot(len(ranks), states, now=5.0)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_takes_a_few_rows_and_keeps_culprits_apart(scenario):
    snapshot = simulate(scenario, 48)
    verdict = judge(snapshot, RULES)
    dom = parse(page.render(verdict, snapshot))
    assert dom.findtext(".//h1") == verdict.summary
    assert 1 <= len(rows(dom, "recent")) <= 8
    assert (dom.find(".//section[@id='calls']") is not None) == (verdict.is_fault and scenario != "all_raise")
    if verdict.culprits == (CULPRIT,):
        assert "rank 11" in rows(dom, "recent") and "rank 11" in rows(dom)
        assert {"differs", "missing", "queued"} & {td.get("class") for td in dom.find(".//*[@id='calls']").iter("td")}


def test_differing_call_is_marked_and_named():
    dom = show(simulate("mismatch_tp", 48))
    assert {name: row[-2:] for name, row in styles(dom).items()} == {
        "rank 11": ["done", "differs"],
        "7 ranks": ["done", "open"],
    }
    assert words(rows(dom)["rank 11"][-1]) == "all_reduce float32[1000] sum train.py:4 in step ≠ another size"
    assert words(dom.find(".//mark[@class='first']")) == "> 4 | dist.all_reduce(activations, group=tp)"


def test_grid_reaches_back_to_where_the_ranks_parted():
    steps = [("barrier", line) for line in range(10, 30)] + [("all_reduce", 30)]
    dom = show(program(steps, [*steps[:3], ("barrier", 5), *steps[3:-1]], steps))
    columns = [words(th) for th in dom.find(".//thead/tr")][1:]
    assert columns == ["call 3", "call 4 ▼ ranks part here", "call 5", "call 19", "call 20", "call 21 ▼ at fault"]
    assert [cell.findtext("em") for cell in rows(dom)["rank 1"]] == [None, *["≠ another line"] * 4, "≠ another call"]


def test_different_lines_are_no_fault_by_themselves():
    root, other = [("broadcast", 1), ("all_reduce", 9)], [("broadcast", 2), ("all_reduce", 9)]
    dom = show(program(root, other, other, [other[0], ("barrier", 10)]))
    assert {name: row[0] for name, row in styles(dom).items()} == dict.fromkeys(
        ("rank 3", "ranks 1, 2", "rank 0"), "done"
    )


def test_graph_follows_waits_across_groups_and_sees_no_cycle_in_a_chain():
    dom = show(simulate("stalled_chains", 48))
    assert styles(dom)["rank 11"][-1] == "missing"
    assert {"7 ranks → rank 11", "ranks 3, 19 → rank 11", "rank 35 → rank 11"} < arrows(dom)
    assert not arrows(dom, "arrow cycle")


@pytest.mark.parametrize(
    ("scenario", "cycle"),
    [("skip_default", {"rank 11 → 7 ranks", "7 ranks → rank 11"}), ("ring", {"48 ranks → 48 ranks"})],
)
def test_graph_shows_the_cycle(scenario, cycle):
    assert arrows(show(simulate(scenario, 48)), "arrow cycle") == cycle


def test_graph_shows_a_cycle_of_calls_that_are_queued_on_a_device():
    dom = show(simulate("order_device", 48))
    assert {"rank 11 → rank 3", "rank 3 → rank 11"} < arrows(dom, "arrow cycle")
    assert styles(dom)["ranks 3, 19"][-1] == "queued"


def test_transport_fault_sets_the_suspect_hosts_apart():
    dom = show(simulate("transport", 48), hosts=("node-2",))
    assert words(dom.find(".//p[@id='hosts']")) == "Hosts to look at: node-2"
    assert arrows(dom) == {"8 ranks → the transport", "40 ranks → the transport"}
    assert words(dom.find(".//tbody/tr/th")) == "8 ranks suspect host 16-23 waiting"


def test_ranks_of_a_silent_watcher_are_unknown_not_missing():
    snapshot = simulate("node_unseen", 48)
    dom = show(replace(snapshot, silent=(SilentNode("node-1", tuple(range(8, 16)), snapshot.now - 30),)))
    assert "node-1 has been silent for 30 s" in words(dom.find(".//ul[@id='notes']"))
    assert {words(cell) for cell in rows(dom)["8 ranks"]} == {"unknown"}
    assert arrows(dom, "arrow doubt") == {"40 ranks → 8 ranks"}


def test_page_without_ranks_has_the_verdict_and_its_notes_only():
    dom = show(Snapshot(0, {}), notes=("install the adapter",))
    assert dom.findtext(".//h1") == "no rank was seen" and dom.findtext(".//li") == "install the adapter"
    assert [section.get("id") for section in dom.iter("section")] == ["verdict"]


def test_stacks_are_grouped_and_a_call_stands_in_for_a_live_one():
    dom = show(simulate("stalled_default", 48))
    assert [words(summary) for summary in dom.iter("summary")] == [
        "rank 11 culprit node-1, pid 111 · main thread · train.py:2 in step",
        "47 ranks 0-10, 12-47 · unfinished call · train.py:10 in step",
    ]


def test_one_straggler_stands_out_among_16384_ranks():
    group, stack = GroupInfo("default", tuple(range(16_384))), (Frame("/job/train.py", 4, "step"),)
    usual, slow = ({Channel(group.key, ""): Timings(1, [took] * 10, [0] * 10, [stack], 1.0)} for took in (0.04, 0.01))
    snapshot = Snapshot(16_384, {r: RankState(r, timings=slow if r == 9_001 else usual) for r in group.members})
    html = page.render(Verdict("none", "no fault", stragglers=stragglers.find(snapshot)), snapshot)
    dom = parse(html)
    (bar,) = dom.findall(".//g[@class='bar slow']")
    assert bar.findtext("text") == "rank 9001: 30%" and "v-54.0h" in bar.find("path").get("d")
    assert all("v-0.0h" in other.find("path").get("d") for other in dom.findall(".//g[@class='bar']"))
    assert len(html) < 100_000


def test_parallel_job_takes_no_more_rows_as_it_grows():
    def shape(size):
        snapshot = simulate("stalled_chains", size)
        dom = parse(page.render(Verdict("stalled", "", culprits=(CULPRIT,), waiting=(8,)), snapshot))
        return len(rows(dom)), len(rows(dom, "recent")), len(dom.findall(".//rect")), len(dom.findall(".//details"))

    assert shape(384) == shape(768) == (2, 6, 10, 4)


def chaos(size, text, depth):
    """No two ranks agree on anything, and every string that a job controls holds `text`."""
    group = GroupInfo(text, tuple(range(size)), description=text)
    frames = [Frame(f"/{text}{n}", 4 + n, text) for n in range(depth)]
    states, some = {}, range(min(size, 100))
    for rank in group.members:
        stack = (*frames, Frame(frames[0].file, 1 + rank, text))
        fields = {"dtype": text, "count": rank, "reduce_op": text, "stack": stack, "labels": {text: text}}
        seqs = range(1, 3 + rank % 5) if rank in some else [rank]
        tasks = [CommTask(rank, "all_reduce", group, seq, **fields) for seq in seqs]
        tasks[-1] = replace(tasks[-1], state=State.STARTED, blocked=True)
        ending = Ending(1.0, 1, raised=Raised(f"{text}{rank}", f"{text}\n" * depth), stack=stack) if rank % 2 else None
        states[rank] = RankState(rank, tuple(tasks), host=text, ending=ending, stacks=(ThreadStack(0, stack),))
    sites = tuple(Site(0, frame.file, frame.line, text) for frame in frames)
    verdict = Verdict(
        text,
        text,
        culprits=tuple(range(1, size, 3)),
        sites=sites,
        heading=text,
        calls=tuple(CallRow((rank,), text, text, {text: text}) for rank in some),
        details=tuple(Detail(text, (text,) * depth) for _ in some),
        advice=text,
        processes=tuple(Process(rank, text, 1) for rank in some),
        notes=(text,) * len(some),
        attempt=text,
        hosts=(f"{text}!",) * len(some),
        stragglers=tuple(Straggler(rank, text, 1, 1, 1.0, 1.0, sites[0]) for rank in some),
    )
    sources = dict.fromkeys((frame.file for frame in frames), f"{text}\n" * (depth + 8))
    return verdict, Snapshot(size, states, sources=sources, silent=(SilentNode(text, (0,), 0.0),) * len(some))


def test_worst_case_at_16384_ranks_is_under_2_mb_and_says_what_it_left_out():
    html = page.render(*chaos(16_384, '"' * 700, depth=50))
    assert len(html.encode()) < 2_000_000
    omissions = " ".join(words(note) for note in parse(html).iterfind(".//p[@class='faint left-out']"))
    for what in ("more rows, with ranks", "more stacks", "outer frames", "more notes", "more hosts", "Texts are cut"):
        assert what in omissions


def assert_stays_text(dom):
    assert not [element.tag for element in dom.iter() if element.tag in ("img", "script", "a", "link", "iframe")]
    assert not [name for element in dom.iter() for name in element.attrib if re.match("on|src|href|style", name)]
    assert dom.findtext(".//h1") == SPELLED and dom.findtext("head/title") == f"rankwatch: {SPELLED}"
    for section in ("verdict", "calls", "waits", "source", "recent", "stacks", "stragglers"):
        assert SPELLED[SPELLED.index("script>{{") :] in words(dom.find(f".//section[@id='{section}']")), section
    assert f"{SPELLED}1: {SPELLED}" in words(dom.find(".//section[@id='stacks']"))
    assert f"[{SPELLED}={SPELLED}]" in words(dom.find(".//section[@id='calls']"))
    assert dom.find(".//td[@title]").get("title") == f"/{SPELLED}0"


def test_text_from_the_job_stays_text():
    assert_stays_text(parse(page.render(*chaos(4, HOSTILE, depth=2)).encode().decode()))


def test_page_is_a_report_and_loading_its_plugin_does_not_import_jinja2():
    snapshot = Snapshot(0, {})
    reports = RULES.call("rankwatch_report", expect=Report, verdict=judge(snapshot, RULES), snapshot=snapshot)
    assert "report.html" in [report.name for report in reports]
    code = "import sys, rankwatch.report.html.plugin; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def chromium(folder, html, *flags):
    (folder / "page.html").write_text(html, encoding="utf-8")
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = [CHROMIUM, "--headless", *quiet, f"--user-data-dir={folder / 'profile'}", *flags, "--dump-dom"]
    url = (folder / "page.html").as_uri()
    return subprocess.run([*command, url], capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_text_stays_text_in_chromium(tmp_path):
    assert_stays_text(parse(chromium(tmp_path, page.render(*chaos(4, HOSTILE, depth=2)))))


_MEASURE = """<iframe src="report.html" width="1280" height="720"></iframe><pre></pre><script>
onload = () => {
  const inner = frames[0].document, mark = inner.querySelector("td.differs"), box = mark.getBoundingClientRect();
  document.querySelector("pre").textContent = JSON.stringify({
    in_sight: box.right <= 1280 && box.bottom <= 720 && inner.documentElement.scrollWidth <= 1280,
    border: frames[0].getComputedStyle(mark).borderTopWidth,
    scripts_run: inner.title == "ran",
  });
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_divergence_is_on_a_laptops_first_screen_and_the_policy_admits_styles_but_no_script(tmp_path):
    snapshot = simulate("mismatch_tp", 48, depth=40)
    html = page.render(judge(snapshot, RULES), snapshot)
    (tmp_path / "report.html").write_text(html + "<script>document.title = 'ran'</script>", encoding="utf-8")
    measured = parse(chromium(tmp_path, _MEASURE, "--allow-file-access-from-files")).findtext(".//pre")
    assert json.loads(measured) == {"in_sight": True, "border": "2px", "scripts_run": False}
