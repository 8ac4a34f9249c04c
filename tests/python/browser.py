"""Headless Chromium on the page that scripts/build-web has made."""

import contextlib
import functools
import http.server
import json
import os
import shutil
import threading
import urllib.parse

from conftest import TARGET
from playwright.sync_api import expect, sync_playwright

PAGE = TARGET / "web-demo"
# Only a hung page takes this long.
PATIENCE_MS = int(os.environ.get("LAGUNA_PAGE_PATIENCE", 900)) * 1000
# It notes the longest time for which the main thread was busy, and each text of the status.
OBSERVER = """
window.longestTask = 0;
new PerformanceObserver((tasks) => {
  for (const task of tasks.getEntries()) longestTask = Math.max(longestTask, task.duration);
}).observe({ type: "longtask" });
window.statuses = [];
addEventListener("DOMContentLoaded", () => {
  const [status, progress] = ["status", "progress"].map((id) => document.getElementById(id));
  const note = () => statuses.push([status.textContent, !progress.hidden]);
  new MutationObserver(note).observe(status, { childList: true });
});
"""


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hosting():
    """Give the page's address, which has a path."""
    assert (PAGE / "index.html").is_file(), "run scripts/build-web"
    handler = functools.partial(QuietFiles, directory=PAGE.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{PAGE.name}/"
        server.shutdown()


@contextlib.contextmanager
def browsers():
    """Give a function from whether there is WebGPU to a browser."""
    program = shutil.which("google-chrome") or shutil.which("chromium")
    assert program, "install Chromium"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:

        @functools.cache
        def browser(has_webgpu):
            webgpu = ["--enable-unsafe-webgpu"] if has_webgpu else []
            flags = ["--enable-unsafe-swiftshader", *webgpu]
            return playwright.chromium.launch(executable_path=program, args=flags)

        yield browser


class Tab:
    def __init__(self, browser, address, **settings):
        self.page = browser.new_page(viewport={"width": 1000, "height": 640})
        self.page.set_default_timeout(PATIENCE_MS)
        self.errors, self.requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda it: it.type == "error" and self.errors.append(it.text))
        self.page.on("request", lambda it: self.requests.append((it.method, it.url)))
        self.page.add_init_script(OBSERVER)
        self.page.goto(f"{address}?{urllib.parse.urlencode(settings)}")
        self.status, self.alert = self.page.get_by_role("status").first, self.page.locator("#alert")
        expect(self.page.get_by_role("button", name="Toy model")).to_be_enabled()

    def await_frames(self):
        for _ in range(3):
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def choose(self, path):
        self.page.evaluate("longestTask = 0")
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name="Open a file").click()
        chooser.value.set_files(path)
        is_named = "name => statuses.some(([text]) => text.includes(name))"
        self.page.wait_for_function(is_named, arg=path.name, polling=100)

    def drop(self, name, text):
        script = """([name, text]) => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([text], name));
          const drop = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
          document.querySelector("canvas").dispatchEvent(drop);
        }"""
        self.page.evaluate(script, [name, text])

    def answer(self):
        """Wait for the text and the tokens of the first answer of the source on show."""
        answer = self.page.locator("#answer")
        self.page.wait_for_function(
            """() => document.getElementById("answer").dataset.tokens.startsWith("[")
              || document.getElementById("alert").textContent""",
            polling=100,
        )
        assert not (alert := self.alert.text_content()), alert
        return answer.text_content(), json.loads(answer.get_attribute("data-tokens"))
