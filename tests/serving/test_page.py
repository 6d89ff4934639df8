"""The chat page, in Chromium."""

import shutil

import pytest

from tests.serving.conftest import CALL, serving, wait_until

api = pytest.importorskip("playwright.sync_api")
expect = api.expect
expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


def send(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def test_a_chat_with_two_models(browser, served):
    page, errors, urls = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    for event in ("pageerror", "console"):
        page.on(event, lambda detail: errors.append(detail))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(served.url)
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    replies, retry = page.get_by_role("article"), page.get_by_role("button", name="Retry")

    first = f"<think>\nHm.\n</think>\n\n{MARKUP}"
    with served.scripted(first, first, "A", "B", "C", "D") as prompts:
        send(page, MARKUP)
        expect(retry).to_be_enabled()
        expect(replies.locator("h3")).to_have_text(["tuned", "base"])
        expect(page.locator(".text, .question")).to_have_text([MARKUP] * 3)
        expect(replies.locator(".reasoning div")).to_have_text(["Hm."] * 2)
        left, right = (reply.bounding_box() for reply in replies.all())
        assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
        for text in ("Two", "Three"):
            send(page, text)
            expect(retry).to_be_enabled()
    # Each side goes on from its own reply.
    assert {("\nA<" in each, "\nB<" in each) for each in prompts[4:]} == {
        (True, False),
        (False, True),
    }
    assert all("Be brief." in prompt for prompt in prompts)

    with served.paused():
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")  # Retry
        wait_until(lambda: page.wait_for_timeout(5) or served.engine.num_waiting == 2)
        page.keyboard.press("Escape")
        expect(page.locator("footer", has_text="Stopped")).to_have_count(2)
        served.wait_until_idle()
    expect(replies).to_have_count(6)

    page.get_by_label("Compare with").select_option("")
    page.get_by_text("Tools", exact=True).click()
    page.get_by_role("button", name="Use an example").click()
    page.get_by_role("button", name="New chat").click()
    with served.scripted(CALL, "Rain.") as prompts:
        send(page, "Weather?")
        expect(page.locator(".call pre")).to_have_text('{"city": "Oslo"}')
        page.get_by_label("Result").focus()
        send(page, "wet")
        expect(replies.locator(".text").last).to_have_text("Rain.")
        expect(retry).to_be_enabled()
    assert "<tool_response>\nwet" in prompts[1] and "Three" not in prompts[1]
    assert not errors and page.title() == "Sculler chat"
    assert all(url.startswith(served.url) for url in urls)

    page.get_by_label("Max tokens").fill("5000")
    retry.click()
    expect(replies.locator(".error")).to_contain_text("maximum context length")


@pytest.mark.thorough
def test_a_narrow_screen_and_a_key(browser, folders):
    with serving(f"--model_name_or_path={folders}/tuned", "--api_key=sesame") as served:
        page = browser.new_page(viewport={"width": 340, "height": 640})
        page.goto(served.url)
        expect(page.get_by_label("API key")).to_be_focused()
        send(page, "wrong")
        expect(page.get_by_text("refused that key")).to_be_visible()
        send(page, "sesame")
        expect(page.get_by_role("combobox").first).to_have_value("tuned")
        with served.scripted("x" * 60, "x" * 60):
            send(page, "y" * 200)
            expect(page.get_by_role("button", name="Retry")).to_be_enabled()
        upper, lower = (reply.bounding_box() for reply in page.get_by_role("article").all())
        assert upper["y"] + upper["height"] < lower["y"]
        page.get_by_role("button", name="Settings").click()
        expect(page.get_by_label("Temperature")).to_be_in_viewport()
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
        for part in ("html", "#scroller", "#settings"):
            assert page.locator(part).evaluate("each => each.scrollWidth <= each.clientWidth")
