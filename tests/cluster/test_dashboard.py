"""The dashboard in the system's Chromium, behind a proxy that adds a prefix to its paths."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from baton import Request
from orchestrator.frontends.access import Access
from orchestrator.frontends.http_server import start_http
from tests.support.clusters import greedy, wait_for
from tests.support.features import lora
from tests.support.prefix_proxy import PrefixProxy

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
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

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="neither chromium nor google-chrome is on PATH")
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
    """Whatever a test does, the page must stay under its prefix, keep its policy and throw nothing."""
    urls, faults = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert urls
    assert [url for url in urls if not url.startswith(proxy.url) or KEY in url] == []
    assert faults == []


def send(page, prompt, max_tokens=24):
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send").click()


def test_it_shows_the_cluster_but_no_text_of_its_requests(page, proxy, client):
    client.run([greedy(range(1, 78), 13, cache_salt="dashboard"), Request(prompt="Quokka", max_tokens=2)])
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
        expect(page.locator(".request", has_text="77 → 13").locator(f".{phase}").first).to_be_attached()


def test_markup_stays_text(page, proxy, cluster, monkeypatch):
    service, adapter = cluster._service, f"adapter {MARKUP}"  # a name that loading would refuse
    monkeypatch.setattr(service, "model_name", MARKUP)
    tuning = service.adapters.load(52, lora(52).config, lora(52).weights, "dashboard")
    monkeypatch.setattr(service.adapters, "named", {adapter: tuning})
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
    expect(page.locator("#answer-error")).to_contain_text("the model '<b class=planted>' does not exist")
    expect(page.locator(".planted")).to_have_count(0)


def test_an_answer_streams_and_can_be_stopped_or_fail_midway(page, proxy):
    proxy.added_fields, proxy.holds_streams = {"guided_regex": "x{20}"}, True
    page.goto(proxy.url)
    send(page, "hello")
    expect(page.locator("#answer")).to_contain_text("x")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#answer-note")).to_have_text("Stopped")
    expect(page.locator("#answer-error")).to_be_empty()
    wait_for(lambda: proxy.num_abandoned)

    proxy.holds_streams = False
    for proxy.stream_ending, shown in [(b'data: {"error": {"message": "gave up"}}\n\n', "gave up"), (b"", "early")]:
        send(page, "hello")
        expect(page.locator("#answer-error")).to_contain_text(shown)
        expect(page.locator("#answer")).to_contain_text("x")


def test_a_model_with_no_chat_template_gets_a_completion(page, proxy, cluster, monkeypatch):
    monkeypatch.setattr(cluster._service._reception._intake.tokenizer.chat._tokenizer, "chat_template", None)
    proxy.added_fields = {"guided_choice": ["déjà vu"]}
    page.goto(proxy.url)
    send(page, "hello")
    expect(page.locator("#answer-note")).to_contain_text("No chat template")
    expect(page.locator("#answer")).to_have_text("déjà vu")
    assert [path for path, _ in proxy.posts] == ["v1/chat/completions", "v1/completions"]


def test_it_asks_for_the_key_and_says_when_the_server_is_away(page, proxy, cluster):
    server = cluster._loop.run(start_http(cluster._service, "127.0.0.1", 0, Access(KEY)))
    try:
        proxy.upstream = f"http://127.0.0.1:{server.port}"
        page.goto(proxy.url)
        for key, complaint in [("guess", ""), (KEY, "The key is wrong.")]:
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


def test_64_workers_fit_a_narrow_dark_window_and_go_by_their_roles(page, proxy):
    snapshot = json.loads(page.request.get(f"{proxy.url}dashboard/data").text())
    roles = ["context"] * 20 + ["generation"] * 40 + ["mixed"] * 4
    snapshot["workers"] = [
        snapshot["workers"][0] | {"name": f"context-{index}", "role": role} for index, role in enumerate(roles)
    ]
    page.route("**/dashboard/data", lambda route: route.fulfill(json=snapshot))
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(proxy.url)
    for role in set(roles):
        expect(page.locator(f".group.{role} .worker")).to_have_count(roles.count(role))
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
