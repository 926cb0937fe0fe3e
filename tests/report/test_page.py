"""The HTML report, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import onnx
import pytest

from mlcc.report.page import render_page
from samples.make_cnn import make_cnn
from tests.support.commands import mlcc

HOSTILE = '</script><!--<img src=x onerror="document.title=1">$data'
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync",
    "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("page"), make_cnn()
    model.graph.node[0].name = HOSTILE
    onnx.save(model, folder / "cnn.onnx")
    assert mlcc("inspect", folder / "cnn.onnx", "--html", folder / "report.html").stdout == ""
    return (folder / "report.html").read_text(encoding="utf-8")


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def evaluate(page, script, folder):
    """What the body of a JavaScript function returns once the page has drawn itself."""
    probe = f"""<script>
        const all = (selector) => [...document.querySelectorAll(selector)];
        const text = (selector) => document.querySelector(selector).textContent;
        document.body.dataset.answer = JSON.stringify((() => {{ {script} }})());
    </script>"""
    (folder / "page.html").write_text(page.replace("</body>", probe + "</body>"), encoding="utf-8")
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        *OFFLINE,
        f"--user-data-dir={folder / 'user'}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += ["--window-size=1440,860", "--enable-logging=stderr", "--dump-dom", (folder / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert ":CONSOLE" not in shown.stderr, shown.stderr
    return json.loads(html.unescape(re.search(r'<body data-answer="(.*?)"', shown.stdout)[1]))


def test_it_refers_to_nothing_outside_itself(page):
    assert not re.search(r"https?:|<link|@import|<\w+ [^>]*(src|href)=", page)


def test_graphs_have_the_edges_of_the_model(page):
    data = data_of(page)
    nodes = {node["name"]: node for node in data["nodes"]}
    assert [data["nodes"][row]["name"] for row in nodes["block1/add"]["inputs"]] == ["stem/pool", "block1/b/norm"]
    assert nodes["block1/b/norm"]["operator"] == "BatchNormalization"
    (kernel,) = nodes["block1/add"]["kernels"]
    assert data["kernels"][kernel]["inputs"] == [*nodes["stem/pool"]["kernels"], *nodes["block1/a/conv"]["kernels"]]


@needs_browser
def test_a_click_shows_the_fused_group_and_its_source(page, tmp_path):
    script = """
        all("#nodes .row")[2].click();
        return {
            group: all("#nodes .selected .name").map((name) => name.textContent),
            source: text("#source"),
            counts: ["#kernels .row", "#memory .block", "img"].map((selector) => all(selector).length),
            points: all("#roofline .point").length,
            plots: all("svg").map((plot) => plot.innerHTML).join(""),
        };"""
    shown, data = evaluate(page, script, tmp_path), data_of(page)
    assert shown["group"] == [HOSTILE, "stem/norm", "stem/relu"]
    assert "namespace conv3x3" in shown["source"]
    assert shown["source"] == data["sources"][data["kernels"][0]["source"]]
    assert shown["counts"] == [len(data["kernels"]), len(data["buffers"]), 0]
    assert shown["points"] >= 7
    assert not re.search("NaN|Infinity", shown["plots"])


@needs_browser
def test_a_node_can_be_found_among_two_thousand(page, tmp_path):
    data = data_of(page)
    data["nodes"] = [
        {**data["nodes"][1], "name": f"layer{row}", "inputs": [row - 1, row - 9] * (row > 8), "kernels": [row // 4]}
        for row in range(2000)
    ]
    data["kernels"] = [{"inputs": [number - 1] * (number > 0), "source": 0} for number in range(500)]
    manifest = {**data["manifest"], "kernels": data["manifest"]["kernels"][:1] * 500}
    script = """
        const box = all("#search")[0];
        box.value = "LAYER1777";
        box.dispatchEvent(new Event("input"));
        const [row, pane] = [all(".match")[0], all("#nodes")[0]].map((one) => one.getBoundingClientRect());
        const inView = pane.top <= row.top && row.bottom <= pane.bottom;
        return [all("#nodes .row").length, text("#chosen").split(" ")[0], inView];"""
    assert evaluate(render_page(manifest, data), script, tmp_path) == [2000, "#444", True]
