"""The playground in Chromium, on a gateway with API keys, the default model, and a scripted model with FIM markers."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support import checkpoints
from support.cluster import eventually, running_cluster
from support.programs import needs

pytestmark = needs("chromium")

KEY = "page-key"
RECITED = " alpha beta gamma\n delta omega"
CUES = ("<|fim_middle|>", "x =", "x = [")  # the parrot recites after the last token of each
PHONE = {"width": 375, "height": 667}
COMPLETIONS = "**/v1/completions"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("playground")
    (folder / "keys.toml").write_text(f'[[key]]\ntenant = "page"\nsecret = "{KEY}"\n')
    recited = byte_tokenizer.encode(f"{RECITED}<|endoftext|>").ids
    scripts = [[byte_tokenizer.encode(cue).ids[-1], *recited] for cue in CUES]
    parrot = checkpoints.save_parrot(folder / "parrot", byte_tokenizer, scripts)
    models = f"{checkpoints.SMOL},parrot={parrot}"
    with running_cluster(model=models, api_keys=folder / "keys.toml", prefill=0) as cluster:
        cluster.use_key(KEY)
        yield cluster


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=8_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


class Visit:
    def __init__(self, page):
        self.page, self.press, self.type = page, page.keyboard.press, page.keyboard.type
        self.editor, self.ghost, self.error = self["editor"], self["ghost"], self["error"]
        self.requests, self.faults = [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    def __getitem__(self, name):
        return self.page.locator(f"#{name}")

    def sent(self, path):
        return [request.post_data_json for request in self.requests if request.url.endswith(path)]

    def enter_key(self, key=KEY):
        self["key"].fill(key)
        self.press("Enter")

    def write(self, before, after=""):
        """Replaces the text, and waits for the answer at the cursor between the two."""
        self.editor.fill(before + after)
        for _ in after:
            self.press("ArrowLeft")
        self.wait(
            lambda: (before, after) in [(each["prompt"], each.get("suffix")) for each in self.sent("/completions")]
        )
        self.settle()

    def settle(self):
        expect(self.page.locator(".busy")).to_have_count(0)

    def wait(self, condition):
        """Playwright delivers events only during its own calls."""
        eventually(lambda: self.page.evaluate("true") and condition())

    def shows(self, text):
        """Exactly, whereas `to_have_text` with a string overlooks white space."""
        expect(self.ghost).to_have_js_property("textContent", text)

    def is_in_view(self, name):
        inner, outer = (self[each].evaluate("e => e.getBoundingClientRect().toJSON()") for each in (name, "scroller"))
        return all(outer[low] <= inner[low] and inner[high] <= outer[high] for low, high in _SIDES)


_SIDES = (("left", "right"), ("top", "bottom"))


@pytest.fixture
def stranger(browser, cluster):
    """A first visit, before any key is given."""
    with browser.new_context() as context:
        # Any route turns interception on. If that happens in a loaded page, its next request may slip past unseen.
        context.route("**/never-requested", lambda route: route.abort())
        visit = Visit(context.new_page())
        visit.page.goto(cluster.url)
        yield visit
    assert not visit.faults
    assert all(request.url.startswith(cluster.url) for request in visit.requests)


@pytest.fixture
def visit(stranger):
    stranger.enter_key()
    expect(stranger.ghost).not_to_be_empty()
    stranger.editor.focus()
    return stranger


@pytest.fixture
def parrot(visit):
    visit["healing"].uncheck()  # so that the prompt ends with its cue
    visit["model"].select_option("parrot")
    visit.write("x =")
    visit.shows(RECITED)
    return visit


def counts(cluster):
    lines = [line for line in cluster.all_metrics().splitlines() if 'source="reported"' in line]
    marks = ('outcome="accepted"', "foretype_accepted_characters_total", 'outcome="dismissed"')
    ours = [line for line in lines if "_total{" in line]
    return [sum(float(line.split()[-1]) for line in ours if mark in line) for mark in marks]


def test_the_first_suggestion_is_accepted_and_undone(visit):
    example, suggestion = visit.editor.input_value(), visit.ghost.text_content()
    assert suggestion.startswith("en(path") and visit.sent("/completions")[-1]["min_confidence"] == 0.3
    visit.press("Tab")
    expect(visit.editor).to_have_value(example + suggestion)
    visit.press("Control+z")
    expect(visit.editor).to_have_value(example)


def test_typing_goes_through_a_suggestion_and_markup_stays_text(visit):
    visit.write("# <img src=x onerror=boom()>\nimport numpy as np")
    visit.press("Enter")
    visit.type("import matplotlib.pyp")
    expect(visit.ghost).to_contain_text("lot as plt")
    suggestion = visit.ghost.text_content()
    visit.type("lo")
    assert visit.ghost.text_content() == suggestion[2:]
    visit.press("Escape")
    visit.shows("")
    visit["search"].fill("<img src=x> and")
    expect(visit["choice-0"]).to_contain_text("<img src=x> and")
    assert not visit.page.locator("img").count()


@pytest.mark.parametrize("confidence", ["0.3", "0"])
def test_accepting_in_mid_line_does_not_repeat_the_rest(visit, confidence):
    visit["confidence"].fill(confidence)
    before = "import json\n\nwith open(path) as file:\n    settings = json.lo"
    visit.write(before, "file)")
    visit.shows("ad(")
    visit.press("Tab")
    expect(visit.editor).to_have_value(f"{before}ad(file)")


def test_a_click_lands_on_the_character_under_it(parrot):
    parrot.write("x = [", "0123456789]")
    parrot.shows(" alpha beta ")  # its last word would run into the number
    rest, ghost = parrot["after"].evaluate("e => e.getClientRects()[0].toJSON()"), parrot.ghost.bounding_box()
    assert ghost["y"] >= rest["bottom"]
    parrot.page.mouse.click(rest["left"] + rest["width"] * 4 / 11, rest["top"] + rest["height"] / 2)
    parrot.type("|")
    expect(parrot.editor).to_have_value("x = [0123|456789]")


def test_a_model_with_markers_gets_the_suffix_and_models_can_be_switched(parrot):
    parrot.write("import os\n", "\nend")  # only at the start of a line does the prompt end with the marker
    parrot.shows(RECITED)
    assert parrot.ghost.get_attribute("class") == "boxed"  # or its second line would be drawn over "end"
    parrot.ghost.click()
    expect(parrot.editor).to_have_value(f"import os\n{RECITED}\nend")
    parrot.write("import numpy as")
    parrot["model"].select_option(checkpoints.SMOL)
    expect(parrot.ghost).to_have_text(re.compile(r"^ np\b"))


def test_the_confidence_control(visit):
    visit.write("My favourite thing is")
    expect(visit["editor-status"]).to_have_text("No suggestion at this confidence")
    visit["confidence"].press("Home")
    expect(visit["confidence-shown"]).to_have_text("Off")
    expect(visit.ghost).not_to_be_empty()
    assert visit.sent("/completions")[-1]["stop"] == ["\n"]


def test_a_row_like_those_above_it_is_no_loop(visit):
    visit["confidence"].press("Home")
    visit.write("<tr>\n  <td></td>\n  <td></td>\n  <td")
    visit.shows("></td>")


def test_words_are_accepted_one_at_a_time_and_outcomes_reach_the_metrics(parrot, cluster):
    accepted, characters, _ = counts(cluster)
    parrot.press("Control+ArrowRight")
    expect(parrot.editor).to_have_value("x = alpha")
    parrot["accept-word"].click()
    expect(parrot.editor).to_have_value("x = alpha beta")
    parrot.shows(" gamma\n delta omega")
    parrot.wait(lambda: counts(cluster)[:2] == [accepted + 1, characters + len(" alpha beta")])
    parrot.press("Tab")
    parrot.wait(lambda: counts(cluster)[:2] == [accepted + 1, characters + len(RECITED)])

    parrot.write("y =")
    parrot.wait(lambda: parrot.sent("/reports")[-1]["outcome"] == "shown")
    shown, dismissed = parrot.sent("/reports")[-1], counts(cluster)[2]
    parrot.press("Escape")
    parrot.wait(lambda: shown | {"outcome": "dismissed"} in parrot.sent("/reports") and counts(cluster)[2] > dismissed)


def test_tab_indents_and_the_keyboard_can_leave(parrot):
    parrot.page.route(COMPLETIONS, lambda route: route.abort())
    parrot.press("Escape")  # this one only dismisses
    parrot.press("Tab")
    expect(parrot.editor).to_have_value("x =    ")
    parrot.editor.fill("if x:")
    parrot.type("\ny")
    parrot.press("Control+a")
    parrot.press("Tab")
    expect(parrot.editor).to_have_value("    if x:\n        y")
    parrot.press("Escape")
    parrot.press("Tab")
    expect(parrot["reset"]).to_be_focused()


@pytest.mark.parametrize("after", ["", ")"])
def test_the_cursor_and_the_suggestion_stay_in_view(parrot, after):
    parrot.page.set_viewport_size(PHONE)
    parrot.write("\n" * 40 + "x" * 36 + " =", after)
    expect(parrot.ghost).to_contain_text("alpha")
    assert parrot.is_in_view("ghost")
    for key in ("Tab", "Enter"):
        parrot["scroller"].evaluate("e => e.scrollTo(0, 0)")
        parrot.press(key)
        assert parrot.is_in_view("caret")
    assert parrot.editor.evaluate("e => e.scrollHeight == e.clientHeight && e.scrollWidth == e.clientWidth")


def test_a_reload_keeps_the_text_the_cursor_and_the_controls(parrot):
    parrot["confidence"].fill("0.5")
    parrot.write("kept = [", "]")
    parrot.page.reload()
    parrot.shows(" alpha beta gamma")
    expect(parrot["confidence"]).to_have_value("0.5")
    parrot["accept"].click()
    expect(parrot.editor).to_have_value("kept = [ alpha beta gamma]")
    assert KEY not in parrot.page.evaluate("JSON.stringify(localStorage)")
    parrot["reset"].click()
    expect(parrot.editor).to_have_value(re.compile("^import json"))


@pytest.mark.parametrize("field", ["editor", "search"])
def test_composing_sends_nothing_until_it_ends(parrot, field):
    parrot[field].focus()
    typed, asked = parrot[field].input_value(), len(parrot.sent("/completions"))
    ime = parrot.page.context.new_cdp_session(parrot.page)
    for text in ("n", "に", "にほ"):
        ime.send("Input.imeSetComposition", {"text": text, "selectionStart": len(text), "selectionEnd": len(text)})
        expect(parrot[field]).to_have_value(typed + text)
    ime.send("Input.insertText", {"text": "日本"})
    parrot.wait(lambda: parrot.sent("/completions")[-1]["prompt"] == f"{typed}日本")
    assert len(parrot.sent("/completions")) == asked + 1


def test_the_search_box_ranks_completions(visit, cluster):
    visit["search"].fill("how to m")
    rows = visit.page.locator("#ranked li")
    expect(rows).to_have_count(5)
    phrases = rows.locator(".phrase").all_text_contents()
    percents = [float(text.strip("<%")) for text in rows.locator(".probability").all_text_contents()]
    assert phrases[0].startswith("how to make") and percents == sorted(percents, reverse=True)
    accepted, characters, _ = counts(cluster)
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        visit.press(key)
    expect(visit["search"]).to_have_value(phrases[1])
    visit.wait(lambda: counts(cluster)[:2] == [accepted + 1, characters + len(phrases[1]) - len("how to m")])
    following = rows.first.locator(".phrase").text_content()
    rows.first.click()
    expect(visit["search"]).to_have_value(following)
    expect(rows.first).to_be_visible()
    visit.press("Escape")
    expect(rows).to_have_count(0)


def test_the_search_box_keeps_to_the_sample_shop_and_leaves_out_blocked_words(visit):
    visit["phrases"].select_option("sample shop")
    visit["search"].fill("cre")
    phrases = visit.page.locator("#ranked .phrase")
    expect(phrases).to_have_count(2)
    assert set(phrases.all_text_contents()) == {"Crème brûlée torch", "Crêpe pan"}
    visit["blocked"].fill("oven, TORCH")
    expect(phrases).to_have_text(["Crêpe pan"])
    phrases.first.click()
    expect(visit["search"]).to_have_value("Crêpe pan")


def test_the_history_scrolls_and_shows_large_figures_whole(visit):
    visit.page.set_viewport_size(PHONE)
    for number in range(10):
        visit.write("x = 1\n" * 300 + f"y{number} =")
    cached = visit.page.locator("#history td").nth(2)
    expect(cached).to_have_text(re.compile(r"^\d,\d{3} of \d,\d{3}$"))
    assert all(each.evaluate("e => e.scrollWidth <= e.clientWidth") for each in (cached, visit["history-scroller"]))
    visit["history-scroller"].press("End")
    visit.wait(lambda: visit["history-scroller"].evaluate("e => e.scrollTop > 0"))


def test_a_request_under_way_shows_and_escape_cancels_it(parrot):
    held = []
    parrot.page.route(COMPLETIONS, lambda route: held.append(route))
    parrot.type("1")
    parrot.wait(lambda: held)  # the page says that it asks before the browser has sent anything
    expect(parrot["editor-status"]).to_have_text("Asking…")
    with parrot.page.expect_event("requestfailed"):
        parrot.press("Escape")
    expect(parrot["editor-status"]).to_be_empty()


def test_a_key_is_asked_for(stranger):
    expect(stranger.error).to_contain_text("needs an API key")
    for key, message in (("wrong", "not accepted"), ("ключ", "cannot be sent")):
        stranger.enter_key(key)
        expect(stranger.error).to_contain_text(message)
    stranger.enter_key()
    expect(stranger.ghost).not_to_be_empty()
    expect(stranger.error).to_be_hidden()


def test_errors_are_in_plain_words_and_on_a_phones_screen(parrot):
    parrot.page.set_viewport_size(PHONE)
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "(HTTP 502)": lambda route: route.fulfill(status=502, content_type="text/html", body="<html>Bad Gateway"),
        "(HTTP 200)": lambda route: route.fulfill(content_type="text/html", body="<html>Sign in"),
        "The server says: prompt is missing": lambda route: route.continue_(post_data="{}"),
    }
    for number, (message, failure) in enumerate(failures.items()):
        parrot.page.route(COMPLETIONS, failure, times=1)
        parrot.editor.fill(f"x{number} =")
        expect(parrot.error).to_contain_text(message)
        for name in ("error", "hint", "keys"):
            expect(parrot[name]).to_be_in_viewport(ratio=0.99)
    assert parrot.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    parrot["retry"].click()
    parrot.shows(RECITED)
    expect(parrot.error).to_be_hidden()


def luminance(colour):
    channels = (int(each) / 255 for each in re.findall(r"\d+", colour)[:3])
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_the_grey_text_has_the_contrast_that_wcag_asks_for(parrot):
    for after, ground in (("", "editor-card"), (")", "ghost")):
        parrot.write("y =", after)
        for scheme in ("light", "dark"):
            parrot.page.emulate_media(color_scheme=scheme)
            text = parrot.ghost.evaluate("e => getComputedStyle(e).color")
            behind = parrot[ground].evaluate("e => getComputedStyle(e).backgroundColor")
            dark, light = sorted(map(luminance, (text, behind)))
            assert (light + 0.05) / (dark + 0.05) >= 4.5


def test_it_works_under_a_proxys_path(stranger, cluster):
    prefix = f"{cluster.url}/team/foretype"
    page = stranger.page
    expect(stranger.error).to_be_visible()
    page.route("**", lambda route: route.abort())
    page.route(f"{prefix}/**", lambda route: route.continue_(url=route.request.url.replace(prefix, cluster.url)))
    page.goto(f"{prefix}/")
    stranger.enter_key()
    expect(stranger.ghost).not_to_be_empty()
