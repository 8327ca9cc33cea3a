"""What the tests in a headless Chromium share."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program

TOKEN = "a-token-of-some-length"
PUBLIC_NAME = "ops.pgflowq.test"
"""A host name that this browser alone resolves, to loopback."""

# Chromium otherwise calls home as it starts.
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = require_program("chromium")
    arguments = [*_QUIET, "--no-proxy-server", f"--host-resolver-rules=MAP {PUBLIC_NAME} 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=arguments)
        yield browser
        browser.close()


def open_page(browser, **options):
    """A page with cookies of its own. It says yes to every question, and keeps them."""
    page = browser.new_page(reduced_motion="reduce", **options)
    page.set_default_timeout(60_000)
    page.questions = []

    def accept(dialog):
        page.questions.append(dialog.message)
        dialog.accept()

    page.on("dialog", accept)
    return page


def sign_in(page):
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


@contextmanager
def without_script_errors(page):
    """Fails on a script's error, or on anything that the security policy blocks."""
    complaints = []

    def note(message):
        if "Content Security Policy" in message.text:
            complaints.append(message.text)

    def note_error(error):
        complaints.append(error)

    page.on("console", note)
    page.on("pageerror", note_error)
    yield page
    page.remove_listener("console", note)
    page.remove_listener("pageerror", note_error)
    assert complaints == []
