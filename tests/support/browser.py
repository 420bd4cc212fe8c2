"""Headless Chromium, for tests of the status page."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import DEADLINE, default_token

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Whatever Chromium itself would like to fetch, nothing leaves loopback.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def chromium():
    """Playwright runs an event loop on this thread meanwhile, so `asyncio.run` cannot."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        refuse = pytest.fail if os.getenv("CI") else pytest.skip
        refuse("needs chromium on PATH: apt-get install chromium")
    expect.set_options(timeout=DEADLINE * 1000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=FLAGS)) as browser,
    ):
        yield browser


@contextmanager
def browser_page(**options):
    """A page in a browser of its own. `options` are those of Playwright's `new_page`."""
    options.setdefault("http_credentials", {"username": "me", "password": default_token()})
    with chromium() as browser:
        yield browser.new_page(**options)


_TEXT_FAULTS = """() => {
  const faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page overflows");
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const { currentNode: text } = walker, { parentElement: parent } = text;
    if (!parent.checkVisibility()) continue;
    const range = new Range();
    for (const word of text.data.matchAll(/[A-Za-z]{2,20}/g)) {
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      const boxes = [...range.getClientRects()];
      const edge = (parent.closest("svg") ?? parent).getBoundingClientRect().right;
      if (boxes.some((box) => box.top !== boxes[0].top)) faults.push(`${word} is split`);
      if (boxes.some((box) => box.right > edge + 1)) faults.push(`${word} is cut off`);
    }
  }
  return faults;
}"""


def text_faults(page):
    """The words that are split over lines or cut off, as the browser has laid them out."""
    return page.evaluate(_TEXT_FAULTS)
