"""The playground, driven in headless Chromium against the real server."""

import json
import os
import shutil
import subprocess
import threading

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from counterpoint.engine.engine import Engine
from counterpoint.engine.protocol import IterationStats, StepOutputs
from tests.api.harness import PROMPT, TIMEOUT_SECONDS, assert_error_response, wait_until
from tests.oracle import compute_sampling_probs
from tests.playground.expected import (
    API_KEY,
    EXPERT_ONLY,
    compute_repetition,
    decode_tokens,
    find_override_indices,
)

BROWSER_EXECUTABLES = "chromium", "chromium-browser", "google-chrome"
MAX_TOKENS = 16

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSER_EXECUTABLES)), None)
    if path is None:
        skip_or_fail = pytest.fail if os.getenv("REQUIRE_BROWSER") else pytest.skip
        skip_or_fail("The playground was NOT tested: no browser on PATH. Install chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def blank_page(browser, server):
    """An empty tab. Teardown fails on any script error or Content Security Policy violation."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page
        assert not errors


@pytest.fixture
def page(blank_page, server):
    """The playground with the API key entered and the example prompt's completions displayed."""
    return open_playground(blank_page, server.url)


def open_playground(page, url):
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.locator("#max_tokens").fill(str(MAX_TOKENS))
    page.get_by_label("API key").fill(API_KEY)
    return click_generate(page)


def click_generate(page):
    page.get_by_role("button", name="Generate").click()
    return wait_until_finished(page)


def wait_until_finished(page):
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")
    return page


def get_token_elements(page, title):
    return page.get_by_role("listbox", name=title).locator(".token")


def displays_tokens(page, title, oracle, ids):
    """Return True if column `title` shows `ids`, ignoring a trailing incomplete character."""
    token_texts = get_token_elements(page, title).all_text_contents()
    expected = decode_tokens(oracle, ids, keep_special_tokens=True).rstrip("\ufffd")
    return len(token_texts) == len(ids) and "".join(token_texts).rstrip("\ufffd") == expected


def parse_percent(cell):
    return float(cell.strip("<%"))


def test_texts_overrides_and_repetition_match_the_oracle(page, oracle):
    prompt = oracle.tokenizer.encode(PROMPT)
    expert_only_ids = oracle.generate_token_ids(prompt, MAX_TOKENS, **EXPERT_ONLY)
    contrastive_ids = oracle.generate_token_ids(prompt, MAX_TOKENS)
    assert displays_tokens(page, "Expert alone", oracle, expert_only_ids)
    assert displays_tokens(page, "With contrast", oracle, contrastive_ids)

    def get_override_indices(title):
        override_mask = get_token_elements(page, title).evaluate_all(
            "all => all.map(t => t.matches('.override'))"
        )
        return [index for index, is_override in enumerate(override_mask) if is_override]

    expected_indices = find_override_indices(oracle, prompt, contrastive_ids)
    assert get_override_indices("With contrast") == expected_indices != []
    assert get_override_indices("Expert alone") == []
    displayed = page.locator(".column dl div:first-child dd").all_text_contents()
    expected = [
        100 * compute_repetition(expert_only_ids),
        100 * compute_repetition(contrastive_ids),
    ]
    assert list(map(parse_percent, displayed)) == pytest.approx(expected, abs=0.51)


def test_tokens_appear_while_streaming_and_stop_aborts_the_requests(page, server, monkeypatch):
    original_step = Engine.step
    permits = threading.Semaphore(0)
    executed_steps = []

    def throttled_step(engine):
        # Wait for both columns' requests, so that each permit yields one token in both.
        if len(engine.scheduler.planner.waiting) == 1 and not executed_steps:
            return StepOutputs([], IterationStats())
        assert permits.acquire(timeout=TIMEOUT_SECONDS)
        executed_steps.append(None)
        return original_step(engine)

    monkeypatch.setattr(Engine, "step", throttled_step)
    page.locator("#max_tokens").fill("64")
    page.get_by_role("button", name="Generate").click()
    permits.release(3)
    expect(get_token_elements(page, "With contrast")).to_have_count(3)
    aborted_ids = []
    original_abort = server.engine.abort_request

    def record_abort(request_id):
        original_abort(request_id)
        aborted_ids.append(request_id)

    monkeypatch.setattr(server.engine, "abort_request", record_abort)
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: len(set(aborted_ids)) == 2)
    permits.release(64)
    server.wait_until_idle()
    assert len(executed_steps) <= 5
    assert get_token_elements(page, "With contrast").count() == 3
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_selecting_a_token_by_keyboard_or_mouse_shows_the_oracle_probabilities(page, oracle):
    prompt = oracle.tokenizer.encode(PROMPT)
    output = oracle.generate_token_ids(prompt, MAX_TOKENS)

    def assert_candidate_table(position):
        context = prompt + output[:position]
        expert = oracle.compute_logprobs(context)[-1]
        amateur = oracle.compute_logprobs(context, oracle.amateur)[-1]
        expert_logprob = expert[output[position]]
        amateur_logprob = amateur[output[position]]
        score = (expert_logprob - amateur_logprob).item()
        cells = page.locator("tr.chosen td").all_text_contents()
        expected = [
            100 * expert_logprob.exp().item(),
            100 * amateur_logprob.exp().item(),
            score,
            100,  # the sampling probability in percent, since decoding is greedy
        ]
        assert list(map(parse_percent, cells)) == pytest.approx(expected, rel=0.05, abs=0.1)
        plausible_count = (expert.exp() >= 0.1 * expert.exp().max()).sum()
        expect(page.locator("tr.threshold")).to_contain_text(f": {plausible_count} plausible")

    first_override = find_override_indices(oracle, prompt, output)[0]
    assert_candidate_table(first_override)  # selected automatically
    token_list = page.get_by_role("listbox", name="With contrast")
    token_list.press("End")
    token_list.press("ArrowLeft")
    assert_candidate_table(MAX_TOKENS - 2)
    token_texts = get_token_elements(page, "With contrast").evaluate_all(
        "all => all.map(t => t.textContent)"
    )
    clickable_index = next(
        i
        for i, token_text in enumerate(token_texts)
        if token_text.isalnum() or token_text == "\ufffd"
    )
    get_token_elements(page, "With contrast").nth(clickable_index).click()
    assert_candidate_table(clickable_index)


def test_an_alpha_sweep_shows_one_text_for_each_alpha(page, oracle):
    page.get_by_label("Alpha sweep").check()
    wait_until_finished(page)
    prompt = oracle.tokenizer.encode(PROMPT)
    for alpha in 0.02, 0.1, 0.5:
        assert displays_tokens(
            page,
            f"Alpha {alpha}",
            oracle,
            oracle.generate_token_ids(prompt, MAX_TOKENS, alpha=alpha),
        )
    page.get_by_label("Alphas").fill("0.1, much")
    expect(click_generate(page).get_by_role("alert")).to_contain_text("alphas from 0 to 1")


def test_the_next_token_distribution_is_shown_after_each_sampling_stage(page, oracle):
    page.get_by_label("Preset").select_option("balanced")  # temperature 0.7, top-p 0.9
    page.locator("#top_k").fill("6")
    page.get_by_label("Next token").check()
    rows = [
        row.locator("td").all_text_contents()
        for row in wait_until_finished(page).locator("tbody tr").all()
    ]

    prompt = oracle.tokenizer.encode(PROMPT)
    expert = oracle.compute_logprobs(prompt)[-1]
    scores = expert - oracle.compute_logprobs(prompt, oracle.amateur)[-1]
    scores[expert.exp() < 0.1 * expert.exp().max()] = -float("inf")
    # The stages are the raw scores, then temperature, top-k and top-p, applied cumulatively.
    stages = [
        compute_sampling_probs(scores, *stage) for stage in [(1,), (0.7,), (0.7, 6), (0.7, 6, 0.9)]
    ]
    assert len(rows) > 6
    for row, token in zip(rows, scores.argsort(descending=True).tolist(), strict=False):
        expected = [expert[token].exp().item(), *(stage.get(token, 0) for stage in stages)]
        assert [parse_percent(cell) / 100 for cell in row] == pytest.approx(expected, abs=0.0051)


def test_chat_mode_applies_the_chat_template(page, oracle):
    page.get_by_role("radio", name="Chat").check()
    prompt = oracle.encode_chat([{"role": "user", "content": PROMPT}])
    # The default `amateur_weight` for chat is 0.1.
    expected = oracle.generate_token_ids(prompt, MAX_TOKENS, amateur_weight=0.1)
    assert displays_tokens(wait_until_finished(page), "With contrast", oracle, expected)


def test_error_messages_appear_and_clear_after_correction(page):
    alert = page.get_by_role("alert")
    for selector, invalid_value, valid_value, expected_message in [
        ("#max_tokens", "5000", "4", "maximum context length is 128 tokens"),
        ("#temperature", "", "0", "Temperature needs a number"),
        ("#key", "wrong", API_KEY, "refused this API key"),
    ]:
        page.locator(selector).fill(invalid_value)
        expect(click_generate(page).get_by_role("alert")).to_contain_text(expected_message)
        page.locator(selector).fill(valid_value)
    click_generate(page)
    expect(alert).to_be_hidden()
    page.context.set_offline(True)
    click_generate(page)
    expect(alert).to_contain_text("cannot be reached")


def test_html_is_escaped_and_copied_snippets_send_the_same_request(page, server, oracle):
    prompt = """<img src=x onerror="alert(1)"><b>it's $HOME \\ é</b>"""
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Prompt").press("Control+Enter")
    expect(wait_until_finished(page).locator(".prompt")).to_have_text([prompt, prompt])
    expect(page.locator("#model")).to_have_text("tiny/<i>pair</i>")

    def copy_snippet(language):
        page.get_by_role("button", name=f"Copy as {language}").click()
        expect(page.get_by_role("status")).to_contain_text("Copied")
        assert page.locator("main img, main b, dialog img, dialog b, i").count() == 0
        page.keyboard.press("Escape")
        code = page.evaluate("navigator.clipboard.readText()")
        assert API_KEY not in code
        return code

    expected = decode_tokens(
        oracle, oracle.generate_token_ids(oracle.tokenizer.encode(prompt), MAX_TOKENS)
    )
    environment = os.environ | {"COUNTERPOINT_API_KEY": API_KEY}
    response_body = subprocess.check_output(["sh", "-c", copy_snippet("curl")], env=environment)
    assert json.loads(response_body)["choices"][0]["text"] == expected
    printed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTERPOINT_API_KEY", API_KEY)
        exec(copy_snippet("Python"), {"print": printed.append})
    assert printed == [expected]


def test_the_page_works_under_a_path_prefix_and_fits_a_narrow_viewport(blank_page, server):
    prefix = f"{server.url}/behind/proxy/"
    unprefixed_urls = []

    def strip_prefix(route):
        if not route.request.url.startswith(prefix):
            unprefixed_urls.append(route.request.url)
            return route.abort()
        return route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))

    blank_page.route("**", strip_prefix)
    page = open_playground(blank_page, prefix)
    assert get_token_elements(page, "With contrast").count() == MAX_TOKENS
    assert not unprefixed_urls
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_static_files_need_no_api_key_and_other_paths_are_not_served(server):
    with httpx.Client(base_url=server.url) as http:
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/playground/main.js").headers["content-type"].startswith("text/javascript")
        assert_error_response(http.get("/playground/app.py"), 404)
        assert http.get("/playground/..%2Fapp.py").status_code in (401, 404)
