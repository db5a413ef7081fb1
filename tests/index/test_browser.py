"""The pages in real Chromium, served by the real command."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from index.made_up import Submission
from index.test_recording import evaluate

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;" + "wide" * 30
SECTIONS = [
    *(
        "Primary measurement",
        "Identity",
        "Correctness",
        "Workload",
        "Measurements",
        "Protocol",
        "Environment",
    ),
    *("Artifacts", "Replications and notes", "Issues", "Canonical manifest", "Cite this record"),
]


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("RIDGELINE_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, filter(None, names))), None)
    if path is None:
        (pytest.fail if os.environ.get("RIDGELINE_REQUIRE_BROWSER") else pytest.skip)(
            "Chromium is not on PATH"
        )
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield (chromium := playwright.chromium.launch(executable_path=path, args=quiet))
        chromium.close()


@pytest.fixture
def site(index):
    server = index.start("serve", "--port", 0)
    try:
        url = server.stdout.readline().split()[4].rstrip(";")
        assert url.startswith("http://127.0.0.1:")
        yield url
    finally:
        server.send_signal(signal.SIGINT)
        errors = server.communicate(timeout=30)[1]
    assert (server.returncode, errors) == (0, "")


@pytest.mark.parametrize("width", [1280, 360])
def test_a_visit(browser, site, index, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: "status of 400" in message.text or problems.append(message.text))

    def look(name):
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        assert page.locator("main img, script").count() == 0
        if folder := os.environ.get("RIDGELINE_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)

    page.goto(site)
    expect(page.locator("main")).to_contain_text("ridgeline bench")
    look("empty")

    submission = Submission()
    for day, (name, ns) in enumerate([("naive", 21000), ("tiled", 14000), ("fused", 9000)], 1):
        submission.add(ns, name, title=MARKUP if name == "tiled" else None, day=day * 7)
    index.add(submission)
    ours, reference = evaluate(index)
    page.reload()
    page.get_by_label("Query").fill("norm gpu:B200 tokens=2048")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(3)
    look("search")

    page.get_by_role("link", name="rmsnorm").click()
    expect(page.locator("#history circle")).to_have_count(3)
    heights = [dot.bounding_box()["y"] for dot in page.locator("#history circle").all()]
    assert heights == sorted(set(heights))
    look("leaderboard")
    page.get_by_label("Compare fused").check()
    page.get_by_label("Compare naive").check()
    page.get_by_role("button", name="Compare selected").click()
    expect(page.locator("#cases")).to_contain_text("2.33×")

    page.go_back()
    page.locator("#leaderboard").get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("h2")).to_have_text(SECTIONS)
    page.get_by_text("Add a reproduction or note").click()
    form = page.locator("#attestations")
    form.get_by_label("What you found").fill(MARKUP)
    form.get_by_label("Latency").fill("soon")
    form.get_by_role("button").click()
    expect(page.get_by_role("alert")).to_contain_text("a duration such as")
    expect(form.get_by_label("What you found")).to_have_value(MARKUP)
    form.get_by_label("Latency").fill("14.5 us")
    form.get_by_role("button").click()
    expect(form.locator(".note")).to_contain_text("14.5 µs")
    expect(form.locator(".typed")).to_have_text(MARKUP)

    page.get_by_text("Report an issue with this run").click()
    page.locator("#issues").get_by_label("What you found").fill("Warm cache?")
    page.get_by_role("button", name="Send report").click()
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#issues .badge")).to_have_text("dismissed")
    page.get_by_text("Show manifest").click()
    look("run")
    page.get_by_role("link", name="All results for").click()
    expect(page.locator("tbody tr")).to_have_count(3)

    page.get_by_label("Query").fill(reference[:19])
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Compare with #1").click()
    expect(page.locator("#cases rect")).to_have_count(2)
    slower, level = (bar.bounding_box()["width"] for bar in page.locator("#cases rect").all())
    assert slower > 20 * level
    look("compare")
    page.get_by_role("link", name="mine").click()
    expect(page.locator(".score")).to_have_text("SOL 0.6875 · 2.00× reference · 1/2 cases faster")
    assert page.url.endswith(ours)
    page.get_by_role("link", name="API").click()
    look("api")

    assert ([url for url in requests if not url.startswith(f"{site}/")], problems) == ([], [])
    page.close()


def test_the_text_of_a_run_page_imports(browser, site, index, other):
    ours, _ = evaluate(index)
    index("retract", ours, "--reason", "warm cache")
    with browser.new_page() as page:
        page.goto(f"{site}/runs/{ours}")
        page.get_by_text("Show manifest").click()
        page.keyboard.press("Control+A")
        other.add(page.evaluate("getSelection().toString()"))
    shown, copied = index.json("show", ours), other.json("show", ours)
    for key in ("implementation", "operation", "workload", "latencyNs", "group", "exclusions"):
        assert copied[key] == shown[key]
    assert copied["savedPage"]["comparisonKey"] == shown["comparisonKey"]
    assert copied["corrections"][0]["reason"] == "warm cache"
