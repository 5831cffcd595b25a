"""The dashboard in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from fleethealth.infra.tokens import Holder, changing_keys
from support import build
from support.live import wait_for
from support.programs import need_program

MARKUP = '<img src=x onerror="window.ran=1">'
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture
def page():
    need_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser.new_page()
        browser.close()


def test_an_operator_signs_in_sees_a_fault_and_acts_by_keyboard_and_markup_stays_text(live, page, tmp_path):
    with changing_keys(tmp_path / "keys.json", create=True) as keys:
        token = keys.issue(Holder("operator", "on-call"))
    live.configure(build.hosts(16), mode="observe", http={"key_file": str(tmp_path / "keys.json")})
    live.start()
    live.start_api()
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(live.settings.url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator('[data-state="healthy"] h2')).to_have_text("healthy16")
    expect(page.locator("#map .rack")).to_have_count(2)

    live.reporter.signal("off_bus", host=MARKUP, detail=MARKUP)
    card = page.locator('[data-state="cordoned"] .card')
    expect(card).to_contain_text(MARKUP)
    card.press("Enter")
    expect(page.locator("#host-body")).to_contain_text(f"off_bus · {MARKUP}")
    page.keyboard.press("Escape")

    page.keyboard.press("/")
    page.keyboard.type("h3\n")
    page.get_by_role("button", name="cordon", exact=True).press("Enter")
    page.get_by_role("button", name="Cancel").press("Enter")
    page.get_by_role("button", name="cordon", exact=True).press("Enter")
    page.get_by_label("Reason").fill(f"=1+1 {MARKUP}")
    page.keyboard.press("Enter")
    expect(page.locator("#host-body")).to_contain_text(f"on-call: =1+1 {MARKUP}")
    assert len(wait_for(lambda: live.outcome().of("command"), "the command")) == 1

    page.get_by_role("button", name="uncordon").press("Enter")
    assert live.call("/v1/hosts/h3/cordon", {"reason": "me too"}, Authorization=f"Bearer {token}")[0] == 200
    page.get_by_label("Reason").fill("done")
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("moved on to version 2")
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.get_by_role("button", name="Light / dark").press("Enter")
    assert background() != light
    live.children["api"].kill()
    expect(page.locator("#status")).to_contain_text("Out of date")
    assert (errors, page.locator("img").count(), page.evaluate("window.ran")) == ([], 0, None)
    assert [url for url in urls if not url.startswith(live.settings.url)] == []
