"""Opening a page in a real browser with the network off, and listing what is wrong with it."""

import shutil
from contextlib import contextmanager

from conftest import go_without

SCREENS = {"laptop": (1366, 768), "phone": (360, 740)}
PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
UNFOLD = "document.querySelectorAll('details').forEach(d => d.open = true)"
OVERHANG = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
BAD_IMAGES = "[...document.images].filter(i => !i.naturalWidth || !i.alt.trim()).length"
DEAD_LINKS = """[...document.querySelectorAll('a[href^="#"]')].map(a => a.getAttribute('href'))
    .filter(target => !document.getElementById(target.slice(1)))"""


@contextmanager
def opened(path, screen="laptop"):
    """Yield the loaded page, and the list that its failed requests and errors go into."""
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        go_without("browser", "no Chromium is on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        go_without("browser", "Playwright is not installed")
    faults, address = [], path.resolve().as_uri()

    def requested(request):
        if request.url != address and not request.url.startswith("data:"):
            faults.append(f"request for {request.url}")

    with sync_playwright() as playwright:
        flags = ["--no-sandbox", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        size = dict(zip(("width", "height"), SCREENS[screen], strict=True))
        page = browser.new_context(offline=True, viewport=size).new_page()
        page.on("request", requested)
        page.on("requestfailed", lambda request: faults.append(f"failed: {request.url[:80]}"))
        page.on("pageerror", lambda error: faults.append(f"script error: {error}"))
        page.on("console", lambda m: m.type == "error" and faults.append(f"console: {m.text}"))
        page.goto(address)
        yield page, faults
        browser.close()


def page_faults(path):
    """Every fault of the HTML file, on a laptop and on a phone, folded and unfolded."""
    found = []
    for screen in SCREENS:
        with opened(path, screen) as (page, faults):
            for state in ("folded", "unfolded"):
                if (overhang := page.evaluate(OVERHANG)) > 0:
                    faults.append(f"scrolls sideways by {overhang} px when {state}")
                page.evaluate(UNFOLD)
            if count := page.evaluate(BAD_IMAGES):
                faults.append(f"{count} images are broken or have no alt text")
            faults += [f"dead link to {target}" for target in page.evaluate(DEAD_LINKS)]
        found += [f"{screen}: {fault}" for fault in faults]
    return found
