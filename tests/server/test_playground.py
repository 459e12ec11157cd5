"""The page at `/`, in Chromium, against the real server with an engine that says its prompt back."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from aquaserve.engine.info import CalibrationStatus
from tests.browser import chromium
from tests.server.adaptive_engine import AdaptiveEngine
from tests.server.live_server import NAME, LiveServer, eventually
from tests.server.scripted_engine import FAILS_LATE, SLOW, STUCK
from tests.tokenizer import tiny_tokenizers

KEY = "open-sesame"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp; 日本'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def guarded(browser, tmp_path_factory):
    """It wants a key, and its prompts open a thought that their echo then closes."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tiny_tokenizers.byte_level()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "pondering</think>{{ messages[-1].content }}<think>"
    tokenizer.save_pretrained(folder)
    with LiveServer(AdaptiveEngine, folder, api_key=(KEY,), reasoning_parser="deepseek_r1") as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(tab):
    """Opens the page at /llm, as a proxy would serve it, and adds `fields` to each chat request that it sends."""
    faults, sent = [], []

    def visit(server, **fields):
        def proxy(route):
            request, prefix = route.request, f"{server.url}/llm"
            if not request.url.startswith(prefix):
                faults.append(request.url)
                return route.abort()
            if request.post_data:
                sent.append(request.post_data_json)
            body = request.post_data and json.dumps(request.post_data_json | fields)
            return route.continue_(url=server.url + (request.url.removeprefix(prefix) or "/"), post_data=body)

        tab.route("**/*", proxy)
        tab.goto(f"{server.url}/llm")
        return tab, sent

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with ExitStack() as stack:
        for event, listener in (("console", on_console), ("pageerror", lambda error: faults.append(error))):
            tab.on(event, listener)
            stack.callback(tab.remove_listener, event, listener)
        yield visit
    tab.get_by_role("button", name="New chat").click()
    tab.goto("about:blank")
    tab.unroute_all(behavior="ignoreErrors")
    assert not faults


def say(page, text):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_a_chat_keeps_its_history_and_markup_stays_text(visit, server):
    page, sent = visit(server)
    expect(page.locator("#model")).to_have_text(NAME)
    reply = say(page, MARKUP)
    expect(reply).to_contain_text("prompt tokens were cached")
    answer = server.chat(MARKUP).choices[0].message.content
    assert reply.locator(".answer").text_content() == answer.strip() and MARKUP in answer
    assert page.locator("#log img, #log b").count() == 0 and page.title() == "aquaserve"

    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Temperature").clear()
    expect(say(page, "again")).to_contain_text("prompt tokens were cached")
    assert [message["content"] for message in sent[1]["messages"]] == [MARKUP, answer, "again"]
    assert [body.get("temperature") for body in sent] == [0.6, None]
    page.get_by_role("button", name="New chat").click()
    expect(say(page, "afresh")).to_contain_text("prompt tokens were cached")
    assert len(sent[2]["messages"]) == 1 and page.locator("article").count() == 2


def test_a_calibration_shows_its_progress_then_its_failure_and_nothing_once_it_is_done(visit, server, monkeypatch):
    monkeypatch.setattr(server.engine, "calibration", CalibrationStatus("running", "fit", 0.75, 200))
    section = visit(server)[0].locator("#calibration")
    expect(section).to_contain_text("75% done, fitting codes, about 3 min left")
    expect(section.get_by_role("progressbar")).to_have_attribute("value", "0.75")
    server.engine.calibration = CalibrationStatus("failed")
    expect(section).to_contain_text("Calibration failed")
    server.engine.calibration = CalibrationStatus("done")
    expect(section).to_be_hidden()


def test_the_policy_lets_in_no_markup_and_no_other_script(server, browser):
    policy = server.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and not re.search(r"unsafe|\*|http", policy)
    with browser.new_page() as page:
        page.goto(server.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>x</b>'")


def test_text_streams_at_a_speed_that_is_shown_and_escape_frees_the_request(visit, server):
    page, _ = visit(server, seed=SLOW, ignore_eos=True, max_tokens=100_000)
    reply = say(page, "on and on")
    expect(reply).to_contain_text("on and on")
    expect(page.locator("#requests")).to_contain_text("1 running")
    expect(page.locator("#speed")).not_to_have_text("0")
    expect(page.get_by_role("button", name="Stop")).to_be_enabled()
    page.keyboard.press("Escape")
    expect(reply).to_contain_text("Stopped.")
    eventually(server.is_idle)


def test_a_refusal_and_a_failure_in_mid_stream_are_shown_and_the_chat_goes_on(visit, server):
    page, sent = visit(server, seed=FAILS_LATE)
    expect(say(page, "refuse me").locator(".error")).to_contain_text("Roles must alternate.")
    expect(page.get_by_label("Message")).to_have_value("refuse me")
    reply = say(page, "a message that is longer than the engine lasts")
    expect(reply.locator(".error")).to_contain_text("not finite")
    assert "user" in reply.locator(".answer").text_content()
    assert len(sent[1]["messages"]) == 1


def test_the_key_is_asked_for_until_it_is_right_and_reasoning_stands_apart(visit, guarded):
    page, sent = visit(guarded)
    for complaint, key in (("needs its API key", "日本"), ("refused that key", KEY)):
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.insert_text(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text(NAME)
    reply = say(page, "verdict")
    expect(reply).to_contain_text("prompt tokens were cached")
    reasoning, answer = (reply.locator(part).text_content() for part in (".reasoning", ".answer"))
    assert "pondering" in reasoning and "verdict" not in reasoning
    assert "verdict" in answer and "pondering" not in answer
    assert len(sent) == 1
    expect(reply.locator(".reasoning")).to_be_visible()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".reasoning")).to_be_hidden()


def test_the_figures_need_no_key_sum_replicas_fit_a_phone_and_say_when_they_are_stale(visit, guarded):
    page, _ = visit(guarded)
    guarded.http.post(
        "/v1/completions", json={"model": NAME, "prompt": "hi"}, headers={"Authorization": f"Bearer {KEY}"}
    ).raise_for_status()
    rows = ["records device 20 4.0 MiB", "hot copies device 4 2.0 MiB", "records disk 50 10.0 MiB"]
    expect(page.locator("#holdings tr")).to_have_text(rows, use_inner_text=True)
    assert [part.get_attribute("style") for part in page.locator("#fill i").all()] == [
        f"width: {share}%;" for share in (25, 12.5, 0, 0)
    ]
    expect(page.locator("#saved")).to_have_text("26.0 MiB")  # 4 MiB at 2 bits are 32 at 16, and 6 are held
    expect(page.get_by_title("Layer 1, expert 1: 7 tokens")).to_be_visible()
    expect(page.locator("#balance")).to_contain_text("Unused: 2 of 4")

    two_replicas = guarded.http.get("/metrics").text * 2
    page.route("**/metrics", lambda route: route.fulfill(body=two_replicas))
    expect(page.locator("#mode")).to_have_text("adaptive, 2.00 bits a value: 12.0 MiB of 32.0 MiB")
    expect(page.locator("#saved")).to_have_text("52.0 MiB")

    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.route("**/metrics", lambda route: route.abort())
    notice = page.get_by_role("status")
    expect(notice).to_contain_text("can't be reached")
    page.set_viewport_size({"width": 390, "height": 600})
    assert notice.evaluate("(one) => one.scrollWidth <= one.clientWidth && one.getBoundingClientRect().right <= 390")


def test_a_prefill_shows_its_progress_and_a_message_stopped_in_it_stays_in_the_history(visit, server):
    page, sent = visit(server, seed=STUCK)
    reply = say(page, "first")
    expect(reply).to_contain_text(re.compile(r"Read 3 of \d+ tokens"))
    expect(reply.get_by_role("progressbar")).to_have_attribute("value", "3")
    page.get_by_role("button", name="Stop").click()
    expect(reply.get_by_role("progressbar")).to_be_hidden()
    expect(say(page, "second")).to_contain_text("Read 3 of")
    assert sent[1]["messages"] == [{"role": "user", "content": "first\n\nsecond"}]


def test_neither_a_double_click_nor_enter_in_the_temperature_stops_the_answer(visit, server):
    page, sent = visit(server, seed=SLOW, ignore_eos=True, max_tokens=100_000)
    page.get_by_label("Message").fill("on")
    page.get_by_role("button", name="Send").dblclick()
    page.get_by_label("Temperature").press("Enter")
    answer = page.locator(".answer")
    expect(answer).to_contain_text(re.compile(f".{{{len(answer.text_content()) + 60}}}", re.DOTALL))
    assert len(sent) == 1 and "Stopped" not in page.locator("#log").text_content()


def test_a_full_context_points_to_new_chat(visit, server, monkeypatch):
    page, _ = visit(server)
    expect(say(page, "hello")).to_contain_text("were cached")
    monkeypatch.setattr(server.engine, "info", replace(server.engine.info, max_model_len=60))
    expect(say(page, "x" * 60).locator(".error")).to_contain_text("Choose New chat")
    page.get_by_role("button", name="New chat").click()
    reply = say(page, "abcdefghijklmnopqrstuvwxyz")  # which fits, but its echo doesn't
    expect(reply).to_contain_text("cut off at the limit")
    expect(reply.locator(".error")).to_contain_text("Choose New chat")


def test_a_reload_keeps_the_conversation_and_new_chat_forgets_it(visit, server):
    page, sent = visit(server)
    expect(say(page, "remember")).to_contain_text("were cached")
    before = page.locator("#log").inner_text()
    page.goto(f"{server.url}/llm")
    assert page.locator("#log").inner_text() == before
    expect(say(page, "this")).to_contain_text("were cached")
    assert [message["role"] for message in sent[1]["messages"]] == ["user", "assistant", "user"]
    page.get_by_role("button", name="New chat").click()
    page.goto(f"{server.url}/llm")
    assert page.locator("article").count() == 0


@pytest.mark.parametrize(
    ("markdown", "html"),
    [
        ("## A *b* **c** `*d* <i>`", "<h3>A <em>b</em> <strong>c</strong> <code>*d* &lt;i&gt;</code></h3>"),
        ("2*3*4, snake_case_name, a * b, \\*e\\*", "<p>2*3*4, snake_case_name, a * b, *e*</p>"),
        ("**a *b* c** ~~d~~", "<p><strong>a <em>b</em> c</strong> <s>d</s></p>"),
        ("```html\n<b>\n\n# x\n```\nafter", "<pre><code>&lt;b&gt;\n\n# x</code></pre><p>after</p>"),
        ("3. a\n   - b\n\n4. c", '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'),
        ("> a\n\n---", "<blockquote><p>a</p></blockquote><hr>"),
        (
            "| a |\n|---|\n| b |",
            "<div><table><thead><tr><th>a</th></tr></thead><tbody><tr><td>b</td></tr></tbody></table></div>",
        ),
        (
            "[a](javascript:alert) ![b](https://c.invalid/d)",
            '<p>[a](javascript:alert) <a href="https://c.invalid/d">b</a></p>',
        ),
        (">" * 5000 + " *a " * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_markdown_is_rendered_as_it_streams(visit, server, markdown, html):
    page, _ = visit(server)
    pieces = list(markdown) if html else [markdown]
    events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces]
    page.route(
        "**/chat/completions",
        lambda route: route.fulfill(body="".join(f"data: {one}\n\n" for one in (*events, "[DONE]"))),
    )
    reply = say(page, "write")
    expect(reply).to_have_attribute("aria-busy", "false")
    found = re.sub(r' (class|title|target|rel)="[^"]*"', "", reply.locator(".answer").inner_html())
    assert found == html if html else found.count("*a") == 5000


def test_the_load_testers_report_reads_on_a_phone(server, browser, tmp_path):
    flags = [
        "--url",
        server.url,
        "--sweep",
        "--requests=4",
        "--input-tokens=8",
        "--output-tokens=3",
        f"--output={tmp_path}/r",
    ]
    subprocess.run([sys.executable, "-m", "aquaserve", "bench", *flags], check=True)
    with browser.new_page(viewport={"width": 390, "height": 800}) as page:
        page.goto((tmp_path / "r.html").as_uri())
        edges = page.locator("td, svg text").evaluate_all(
            "(all) => all.map((one) => one.getBoundingClientRect().toJSON())"
        )
    assert len(edges) > 100 and all(
        one["left"] >= 0 and one["right"] <= 390 and min(one["height"], 99) >= 11 for one in edges
    )
