"""The demo in a browser. Its only GPU here is a software one, which has to be asked for."""

import json
import re

import pytest
from browser import PAGE, Tab, browsers, hosting
from conftest import BINARY, ROOT, client_of
from playwright.sync_api import expect

from local_server import serving
from peers import models

FIZZBUZZ = "Write FizzBuzz up to 30 in Rust."
GOLDEN = ROOT / "tests/data/golden-gguf/small-types/model.gguf"
RECORDING = (ROOT / "runtime/src/trace/version-1.jsonl").read_text(encoding="utf-8")
GREEDY = {"temperature": 0, "precision": "exact"}


@pytest.fixture(scope="module")
def address():
    with hosting() as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with browsers() as browser:
        yield browser


@pytest.fixture
def open_tab(browser, address):
    tabs = []

    def open_tab(has_webgpu=False, address=address, **settings):
        backend = {"backend": "wgpu"} if has_webgpu else {}
        tabs.append(Tab(browser(has_webgpu), address, **backend | settings))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.page.close()
        assert not tab.errors


def native(tmp_path_factory, model, prompt, max_tokens):
    flags = ["--backend", "cpu", "--precision", "exact", "--max-model-len", "512"]
    with client_of(tmp_path_factory, model, *flags, "--served-model-name", "it") as client:
        choice = client.chat.completions.create(
            model="it",
            messages=[{"role": "user", "content": prompt}],
            temperature=0,
            max_tokens=max_tokens,
            extra_body={
                "return_token_ids": True,
                "chat_template_kwargs": {"enable_thinking": True},
            },
        ).choices[0]
    return choice.message.content or "", choice.token_ids


@pytest.mark.parametrize("drafts", [3, 15])
@pytest.mark.parametrize("has_webgpu", [False, True])
def test_it_gives_the_native_tokens(tmp_path_factory, open_tab, address, has_webgpu, drafts):
    expected = native(tmp_path_factory, "builtin", FIZZBUZZ, 48)
    assert "Rust function" in expected[0]
    tab = open_tab(has_webgpu, prompt=FIZZBUZZ, drafts=drafts, max_tokens=48, **GREEDY)
    assert tab.answer() == expected
    device = (
        "WebGPU (google swiftshader)"
        if has_webgpu
        else "the CPU, since this browser offers no WebGPU"
    )
    assert f"Running on {device}." in tab.status.text_content()

    statuses = tab.page.evaluate("statuses")
    running = next(index for index, (text, _) in enumerate(statuses) if "Running on" in text)
    assert all(has_progress for _, has_progress in statuses[:running])
    assert "first token" in statuses[running - 1][0]
    assert all(method == "GET" and url.startswith(address) for method, url in tab.requests)


@pytest.mark.parametrize("has_webgpu", [False, True])
def test_it_opens_a_golden_gguf(tmp_path_factory, open_tab, has_webgpu):
    tab = open_tab(has_webgpu, prompt="Hi", max_tokens=4, **GREEDY)
    tab.choose(GOLDEN)
    assert tab.answer()[1] == native(tmp_path_factory, GOLDEN, "Hi", 4)[1]


def test_it_opens_generating_and_each_mishap_has_a_message(tmp_path, open_tab):
    tab = open_tab()
    assert tab.answer()[0]
    tab.drop("notes.txt", "Milk, eggs")
    expect(tab.alert).to_contain_text("notes.txt is neither a GGUF model nor a recording")
    (cut := tmp_path / "cut.gguf").write_bytes(GOLDEN.read_bytes()[:-1000])
    tab.choose(cut)
    expect(tab.alert).to_contain_text("cut.gguf: the file is truncated")
    tab.drop("run.jsonl", RECORDING[:-50])
    expect(tab.alert).to_contain_text("cut short in line 4")
    tab.drop("run.jsonl", RECORDING)
    expect(tab.status).to_have_text("Showing the recording run.jsonl.")
    assert not tab.alert.text_content()

    # The page goes on drawing and taking clicks, though this worker's loading never ends.
    stuck = {"body": "onmessage = () => { for (;;); };", "content_type": "text/javascript"}
    tab.page.route("**/worker.js", lambda route: route.fulfill(**stuck))
    with tab.page.expect_worker():
        tab.page.get_by_role("button", name="Toy model").click()
    tab.await_frames()
    tab.page.get_by_role("button", name="Cancel").click()
    tab.page.unroute("**/worker.js")
    expect(tab.status).to_have_text("Loading was cancelled.")
    tab.page.get_by_role("button", name="Toy model").click()
    assert tab.answer()[0]


def test_a_model_that_is_too_large_is_refused(open_tab):
    tab = open_tab(memory=1)
    expect(tab.alert).to_contain_text(re.compile("Cannot load the toy model: .*does not fit"))
    tab.drop("run.jsonl", RECORDING)
    expect(tab.status).to_have_text("Showing the recording run.jsonl.")


def test_it_outlives_a_lost_device(open_tab):
    tab = open_tab(True, prompt="Give me a long list of random words.", drafts=0)
    expect(tab.status).to_contain_text("Running on WebGPU")
    tab.page.workers[0].evaluate("""() => {
      const { createCommandEncoder } = GPUDevice.prototype;
      GPUDevice.prototype.createCommandEncoder = function (...options) {
        this.destroy();
        return createCommandEncoder.apply(this, options);
      };
    }""")
    expect(tab.alert).to_contain_text("The device failed")
    tab.page.get_by_role("button", name="Toy model").click()
    expect(tab.status).to_contain_text("Running on WebGPU")


def test_a_servers_page_takes_a_key_from_the_keyboard_and_outlives_the_server(open_tab):
    flags = ["--trace", "--viewer-page", PAGE, "--api-key", "sesame", "--max-model-len", "512"]
    with serving(BINARY, *flags) as server:
        tab = open_tab(address=f"http://127.0.0.1:{server.port}/viewer")
        keys = tab.page.keyboard
        for key in ["barley", "sesame"]:
            expect(tab.page.get_by_label("API key")).to_be_focused()
            expect(tab.alert).to_have_text("The API key is wrong or missing.")
            tab.page.get_by_label("API key").fill(key)
            with tab.page.expect_response("**/trace"):
                keys.press("Enter")
        expect(tab.status).to_contain_text("Attached to")

        tab.page.get_by_role("button", name="Server").focus()
        keys.press("Tab")
        expect(tab.page.locator("canvas")).to_be_focused()
        # The canvas's text field is a hidden input.
        for _ in range(20):
            if tab.page.evaluate("document.activeElement.tagName") == "INPUT":
                break
            keys.press("Tab")
            tab.await_frames()
        keys.type("Hello!")
        with tab.page.expect_response("**/v1/chat/completions") as reply:
            keys.press("Enter")
        assert reply.value.status == 200
        assert json.loads(reply.value.request.post_data)["messages"][0]["content"] == "Hello!"
        keys.press("Escape")
        expect(tab.page.get_by_role("button", name="Toy model")).to_be_focused()
    expect(tab.alert).to_contain_text("The server cannot be reached; trying again.")
    tab.drop("run.jsonl", RECORDING)
    expect(tab.status).to_have_text("Showing the recording run.jsonl.")
    # The browser itself logs each request that fails.
    tab.errors = [error for error in tab.errors if "Failed to load resource" not in error]


@pytest.mark.slow
@pytest.mark.parametrize("model", [models.smollm2, models.granite_q8_0])
@pytest.mark.parametrize("has_webgpu", [False, True])
def test_real_models_give_the_native_tokens(tmp_path_factory, open_tab, has_webgpu, model):
    prompt = "Name a river."
    tab = open_tab(has_webgpu, prompt=prompt, max_tokens=4, **GREEDY)
    tab.choose(model())
    assert tab.answer() == native(tmp_path_factory, model(), prompt, 4)
    # Wasm's memory never shrinks, so this is its peak.
    memory = tab.page.workers[0].evaluate("memory.buffer.byteLength")
    print(f"wasm memory: {memory >> 20} MiB; longest task: {tab.page.evaluate('longestTask')} ms")
    assert memory < 512 << 20 or not has_webgpu
