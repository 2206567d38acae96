"""The page in headless Chromium, driven through its debugging pipe."""

import json
import os
import select
import shutil
import signal

import pytest

import refshard_conformance as suite
from sample_reports import KNOWN, MARKUP, PASSING, SWAPPED, UNSUPPORTED, clean, sample

pytestmark = pytest.mark.environments

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Browser:
    def __init__(self, program, directory):
        self.directory, self.events, self.unread = directory, [], b""
        self.serial, self.session = 0, {}
        (commands, self.out), (self.replies, answers) = os.pipe(), os.pipe()
        command = [program, *FLAGS, f"--user-data-dir={directory / 'profile'}", "about:blank"]
        ends = [(os.POSIX_SPAWN_DUP2, commands, 3), (os.POSIX_SPAWN_DUP2, answers, 4)]
        self.pid = os.posix_spawn(program, command, os.environ, file_actions=ends, setsid=True)
        os.close(commands)
        os.close(answers)

    def close(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def attach(self):
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.replies], [], [], 120)[0], "Chromium is silent"
            chunk = os.read(self.replies, 2**16)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.serial += 1
        message = {"id": self.serial, "method": method, "params": params, **self.session}
        os.write(self.out, json.dumps(message).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.serial:
            pass
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, html, fragment="", width=1200):
        path = self.directory / f"{self.serial}.html"
        path.write_text(html, encoding="utf-8")
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri() + fragment)
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def value(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def click(self, selector):
        self.value(f"document.querySelector({selector!r}).click(); new Promise(r => setTimeout(r))")

    def shown(self):
        return self.value(
            "[...document.querySelectorAll('.case')].filter(c => c.checkVisibility())"
            ".map(c => c.querySelector('code').textContent)"
        )


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.fail("there is no chromium on PATH; install it")
    browser = Browser(program, tmp_path_factory.mktemp("pages"))
    try:
        browser.attach()
        yield browser
    finally:
        browser.close()


@pytest.mark.parametrize("width", [1200, 380])
@pytest.mark.parametrize("several", [False, True])
def test_a_page_fits_loads_nothing_and_obeys_no_markup(browser, several, width):
    reports = [sample(), clean(name=MARKUP)]
    browser.open(suite.matrix_html(reports) if several else suite.report_html(sample()), "", width)
    assert MARKUP in browser.value("document.querySelector('main').textContent")
    assert browser.value("'obeyed' in window") is False
    assert browser.value("document.documentElement.scrollWidth") <= width
    urls = [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")]
    assert len([url for url in urls if not url.startswith("data:")]) == 1
    assert browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded") == []


def test_filters(browser):
    browser.open(suite.report_html(sample()))
    failures = browser.shown()
    assert (len(failures), failures[0], failures[-1]) == (3, SWAPPED, KNOWN)
    browser.click("[data-only=pass]")
    assert browser.shown() == PASSING
    browser.click("[data-pick=family][data-value=placement]")
    assert browser.shown() == [SWAPPED, PASSING[0], UNSUPPORTED]
    browser.click("[name=status][value=pass]")
    assert browser.shown() == [SWAPPED, UNSUPPORTED]
    browser.click("[data-pick=defect]")
    assert browser.shown() == [KNOWN]
    browser.click("[type=reset]")
    assert browser.shown() == failures
    browser.value("document.querySelector('[name=text]').focus()")
    browser.call("Input.insertText", text="HOLDS s32")
    assert browser.shown() == [KNOWN]
    assert browser.value("document.getElementById('shown').textContent") == "1 of 6 shown"


def test_a_view_can_be_linked_to(browser):
    page = suite.report_html(sample())
    browser.open(page)
    browser.click("[data-pick=rule][data-value=RESHARD-1]")
    shown, fragment = browser.shown(), browser.value("location.hash")
    browser.open(page, fragment)
    assert browser.shown() == shown
    assert PASSING[1] in shown
    assert SWAPPED not in shown


def test_shards_stand_side_by_side_and_wrong_elements_stand_out(browser):
    browser.open(suite.report_html(sample()))
    expected, actual = browser.value(
        """[...document.querySelector('.device').querySelectorAll('.grid')].map(grid => ({
            ...grid.getBoundingClientRect().toJSON(),
            text: [...grid.querySelectorAll('td')].map(cell => cell.textContent).join(' '),
            outline: getComputedStyle(grid.querySelector('td')).boxShadow,
        }))"""
    )
    assert (expected["text"], actual["text"]) == ("1 2 3 4", "5 6 7 8")
    assert expected["top"] == actual["top"]
    assert expected["left"] < expected["right"] <= actual["left"]
    assert expected["outline"] == "none" != actual["outline"]
