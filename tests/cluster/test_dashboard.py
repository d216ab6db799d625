"""The dashboard in the system's Chromium, behind a proxy that adds a prefix to its paths."""

import json
import re
import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect, sync_playwright

from baton import Request
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.http.server import start_http_server
from tests.support.clusters import greedy, wait_for
from tests.support.features import lora
from tests.support.prefix_proxy import PrefixProxy
from tests.support.watching import Watched, streaming

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img class=planted src=x onerror=alert(1)><b class=planted>&amp;</b>"
KEY = "key-51c0de"

# This lists each visible text whose contrast with its background is under WCAG's 4.5.
FAINT_TEXTS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const weights = [0.2126, 0.7152, 0.0722];
  const luminance = (rgb) => weights.reduce(
    (sum, weight, i) => sum + weight * linear(rgb[i] / 255), 0);
  const contrast = (node, pseudo) => {
    const styles = [];
    for (let each = node; each; each = each.parentElement) styles.push(getComputedStyle(each));
    const behind = styles.map((style) => channels(style.backgroundColor))
      .find((colour) => colour[3] !== 0);
    const own = getComputedStyle(node, pseudo);
    const ink = channels(node instanceof SVGElement ? own.fill : own.color);
    const opacity = styles.reduce((product, style) => product * style.opacity, ink[3] ?? 1);
    const seen = ink.map((value, i) => opacity * value + (1 - opacity) * behind[i]);
    const [dark, light] = [luminance(seen), luminance(behind)].sort((a, b) => a - b);
    return (light + 0.05) / (dark + 0.05);
  };
  const hasText = (node) => [...node.childNodes]
    .some((child) => child.nodeType === 3 && child.data.trim());
  return [...document.querySelectorAll("body *")]
    .filter((node) => node.checkVisibility() && (hasText(node) || node.placeholder))
    .map((node) => [node.textContent || node.placeholder,
      contrast(node, node.placeholder ? "::placeholder" : null)])
    .filter(([, ratio]) => !(ratio >= 4.5));
}"""
# This lists each name or count that is cut, or that does not fit on one line.
CUT_TEXTS = """() => [...document.querySelectorAll(".name, .counts > *, .request > :not(.track)")]
  .filter((node) => node.scrollWidth > node.clientWidth || node.offsetHeight > 24)
  .map((node) => node.textContent)"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="neither chromium nor google-chrome is on PATH"),
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET_FLAGS)


@pytest.fixture
def proxy(cluster):
    proxy = PrefixProxy(cluster.http_url)
    cluster._loop.run(proxy.start())
    yield proxy
    cluster._loop.run(proxy.stop())


@pytest.fixture
def page(browser, proxy):
    """Yields a page, which must stay under its prefix, keep its policy and throw nothing."""
    urls = []
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", faults.append)
        page.on(
            "console",
            lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        )
        yield page
    assert urls
    assert [url for url in urls if not url.startswith(proxy.url) or KEY in url] == []
    assert faults == []


def send(page, prompt, max_tokens=24):
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send").click()


def show(page, proxy, take_snapshot):
    """Opens the page on a scripted cluster. `page.clock.run_for(1000)` gets the next snapshot."""
    page.route("**/dashboard/data", lambda route: route.fulfill(json=take_snapshot()))
    page.clock.install()
    page.goto(proxy.url)
    expect(page.locator(".worker").first).to_be_visible()


def test_it_shows_the_cluster_but_no_text_of_its_requests(page, proxy, client):
    client.run(
        [greedy(range(1, 78), 13, cache_salt="dashboard"), Request(prompt="Quokka", max_tokens=2)]
    )
    with page.expect_response("**/dashboard/data") as data:
        page.goto(proxy.url)
    assert "Quokka" not in data.value.text()
    for role in ("context", "generation"):
        expect(page.locator(f".group.{role} .name")).to_have_text(f"{role}-0")
        expect(page.locator(f".side.{role}")).to_contain_text("has 1")
    expect(page.locator("#pairs")).to_contain_text("context-0 → generation-0")
    expect(page.locator("#flows path")).to_have_count(1)
    expect(page.locator("#limits-note")).to_contain_text("Default limits")
    expect(page.locator("text.limit")).to_have_text(["limit 3 s", "limit 100 ms"])
    expect(page.locator("#tail-gaps circle").first).to_be_visible()
    for phase in ("queue", "prefill", "transfer", "decode"):
        expect(
            page.locator(".request", has_text="77 → 13").locator(f".{phase}").first
        ).to_be_attached()


def test_markup_stays_text(page, proxy, cluster, monkeypatch):
    service = cluster._service
    adapter = f"adapter {MARKUP}"  # a name that loading would refuse
    monkeypatch.setattr(service, "model_name", MARKUP)
    tuning = service.adapters.load(52, lora(52).config, lora(52).weights, "dashboard")
    monkeypatch.setattr(service.adapters, "by_name", {adapter: tuning})
    proxy.added_fields = {"guided_choice": [MARKUP]}
    policy = page.goto(proxy.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("option")).to_have_text([MARKUP, adapter, "Chat", "Completion"])
    page.get_by_label("Model").select_option(adapter)
    send(page, MARKUP, max_tokens=100)
    expect(page.locator("#answer-note")).to_contain_text("the first after")
    expect(page.locator("#answer")).to_have_text(MARKUP)
    [(_, body)] = proxy.posts
    assert (body["model"], body["messages"][0]["content"]) == (adapter, MARKUP)

    proxy.added_fields = {"model": "<b class=planted>"}
    send(page, "hello")
    expect(page.locator("#answer-error")).to_contain_text(
        "the model '<b class=planted>' does not exist"
    )
    expect(page.locator(".planted")).to_have_count(0)


def test_an_output_streams_and_can_be_stopped_or_fail_midway(page, proxy):
    proxy.added_fields = {"guided_regex": "x{20}"}
    proxy.holds_streams = True
    page.goto(proxy.url)
    send(page, "hello")
    expect(page.locator("#answer")).to_contain_text("x")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#answer-note")).to_have_text("Stopped")
    expect(page.locator("#answer-error")).to_be_empty()
    wait_for(lambda: proxy.num_abandoned)

    proxy.holds_streams = False
    for proxy.stream_ending, shown in [
        (b'data: {"error": {"message": "gave up"}}\n\n', "gave up"),
        (b"", "early"),
    ]:
        send(page, "hello")
        expect(page.locator("#answer-error")).to_contain_text(shown)
        expect(page.locator("#answer")).to_contain_text("x")


def test_a_model_with_no_chat_template_gets_a_completion(page, proxy, cluster, monkeypatch):
    monkeypatch.setattr(
        cluster._service._input_runner._input_processor.tokenizer.chat._tokenizer,
        "chat_template",
        None,
    )
    proxy.added_fields = {"guided_choice": ["déjà vu"]}
    page.goto(proxy.url)
    send(page, "hello")
    expect(page.locator("#answer-note")).to_contain_text("No chat template")
    expect(page.locator("#answer")).to_have_text("déjà vu")
    assert [path for path, _ in proxy.posts] == ["v1/chat/completions", "v1/completions"]


def test_it_asks_for_the_key_and_says_when_the_server_is_away(page, proxy, cluster):
    server = cluster._loop.run(
        start_http_server(cluster._service, "127.0.0.1", 0, AccessPolicy(KEY))
    )
    try:
        proxy.upstream = f"http://127.0.0.1:{server.port}"
        page.goto(proxy.url)
        for key, complaint in [("wrong", ""), (KEY, "The key is wrong.")]:
            expect(page.locator("#key-error")).to_have_text(complaint)
            expect(page.locator(".worker")).to_have_count(0)
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Unlock").click()
        send(page, "hello")
        expect(page.locator("#answer-note")).to_contain_text("the first after")
    finally:
        cluster._loop.run(server.stop())
    expect(page.locator("#trouble")).to_contain_text("The server cannot be reached")
    proxy.upstream = cluster.http_url
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#trouble")).to_be_hidden()


def test_an_outage_shows_and_all_text_can_be_read_in_both_colour_schemes(page, proxy):
    cluster = streaming()
    cluster.on_worker_lost("mixed-0", "its process ended")
    cluster.wait(4)
    snapshot = cluster.snapshot()
    healthy = Watched(generation_servers={"num_instances": 2})
    healthy.drain("generation-1")
    for first_token_s in (0.1, 0.3):
        healthy.run_request(first_token_s, [0.01])
    for key in ("workers", "timeline"):
        snapshot[key] += healthy.snapshot()[key]
    snapshot["latency"] = healthy.snapshot()["latency"]
    page.set_viewport_size({"width": 1150, "height": 400})
    show(page, proxy, lambda: snapshot)
    expect(page.locator("#headline")).to_have_text("mixed-0 is down")
    expect(page.locator(".worker.dead")).to_contain_text("Died once: its process ended")
    expect(page.locator(".worker.drained .state")).to_have_text("drained")
    expect(page.locator(".worker.ready").first).to_contain_text("0 in transfer")
    expect(page.locator(".request", has_text="stalled").locator(".failover")).to_be_visible()
    expect(page.locator("#first-tokens .note")).to_contain_text("median 200 ms")

    def check_contrast():
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(FAINT_TEXTS) == []

    for outcome in ("within", "stalled"):  # a row under the mouse has another background
        page.locator(".request", has_text=outcome).first.hover()
        check_contrast()

    page.route("**/dashboard/data", lambda route: route.abort())
    page.clock.run_for(1000)
    expect(page.locator("#headline")).to_have_text("No news from the server")
    assert not re.search(r"\d", page.locator("#figures").inner_text())
    page.get_by_role("button", name="Send").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 200
    expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)
    check_contrast()


def test_recent_requests_keep_updating_under_a_resting_mouse(page, proxy):
    cluster = Watched()
    page.set_viewport_size({"width": 1400, "height": 900})
    show(page, proxy, cluster.snapshot)
    rows = page.locator(".request")

    def add_requests(number):
        for _ in range(number):
            cluster.run_request(0.1, [])
        page.clock.run_for(1000)

    def pause_clock():
        with suppress(PlaywrightError):  # the page's clock has passed that time already
            page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3)
            return True

    page.get_by_role("button", name="Send").hover()
    add_requests(14)
    expect(rows).to_have_count(14)
    expect(page.locator(".request:hover")).to_have_count(1)
    add_requests(1)
    expect(rows).to_have_count(15)
    assert "Held" not in page.locator("#timeline-note").inner_text()

    wait_for(pause_clock)
    rows.first.hover()
    add_requests(1)
    expect(page.locator("#timeline-note")).to_contain_text("Held")
    page.clock.resume()
    page.clock.run_for(5000)
    expect(rows).to_have_count(16)


@pytest.mark.parametrize("num_workers", [4, 24])
def test_no_name_is_cut_at_any_width(page, proxy, num_workers):
    sides = {
        f"{role}_servers": {"num_instances": num_workers // 2} for role in ("context", "generation")
    }
    snapshot = Watched(**sides).snapshot()
    for worker in snapshot["workers"]:
        worker["counts"] = {"running": 128, "transfer": 64, "waiting": 1000}
    show(page, proxy, lambda: snapshot)
    for width in (360, 621, 1101, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(CUT_TEXTS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_model_that_generates_nothing_gets_its_own_page(page, proxy):
    cluster = Watched("embed")
    cluster.run_request(0.1, [])
    snapshot = cluster.snapshot()
    embedding = {"data": [{"embedding": [0.5] * 384}], "usage": {"prompt_tokens": 3}}
    page.route("**/v1/embeddings", lambda route: route.fulfill(json=embedding))
    page.route(
        "**/v1/rerank",
        lambda route: route.fulfill(json={"results": [{"index": 1, "relevance_score": 0.9}]}),
    )
    show(page, proxy, lambda: snapshot)
    assert not re.search(
        r"KV|[Tt]ransfer|Decode|gap|[Ff]irst token|Answers|Max", page.locator("main").inner_text()
    )
    page.get_by_label("Try a text").fill("A baton")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer-note")).to_have_text("384 dimensions from 3 tokens")

    snapshot["task"] = "score"
    page.clock.run_for(1000)
    page.get_by_label("Try a query").fill("A race?\nBananas\nA relay")
    with page.expect_request("**/v1/rerank") as sent:
        page.get_by_role("button", name="Send").click()
    assert sent.value.post_data_json == {"query": "A race?", "documents": ["Bananas", "A relay"]}
    expect(page.locator("#answer")).to_have_text("0.9000 A relay")


def test_64_workers_fit_a_narrow_dark_window_and_go_by_their_roles(page, proxy):
    snapshot = json.loads(page.request.get(f"{proxy.url}dashboard/data").text())
    roles = ["context"] * 20 + ["generation"] * 40 + ["mixed"] * 4
    snapshot["workers"] = [
        snapshot["workers"][0] | {"name": f"context-{index}", "role": role}
        for index, role in enumerate(roles)
    ]
    page.route("**/dashboard/data", lambda route: route.fulfill(json=snapshot))
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(proxy.url)
    for role in set(roles):
        expect(page.locator(f".group.{role} .worker")).to_have_count(roles.count(role))
    expect(page.locator("body")).to_have_css(
        "background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)")
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
