"""The listening page, in a real browser."""

import http.client
import io
import json
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
import soundfile
from playwright.sync_api import expect

from tests.data.reading import prepare, rows_of
from tests.helpers import ROOT, finish, metrics, read_jsonl, refused, run, spawn, tone, write_jsonl
from utils.data.samples import read_samples
from utils.files import write_jsonl as replace_jsonl
from utils.pages.listening import make_server
from utils.preference.votes import Ballot

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def serve(audio, tmp_path):
    run("sample.py", checkpoint=audio / "run", prompt=MARKUP, cut_prompts=True, num_samples=8, out_dir=tmp_path / "s")
    servers = []

    def start():
        servers.append(spawn("rank.py", samples=tmp_path / "s", reward="human", port=0))
        return servers[-1], int(re.search(r":(\d+)/", servers[-1].stdout.readline())[1])

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def servers():
    running = []
    yield running
    for server in running:
        server.shutdown()
        server.server_close()


@pytest.fixture
def serve_rows(servers, tmp_path):
    """The same server in a thread, which saves importing torch again. Gives its address."""

    def serve_rows(rows, port=0, listeners=1):
        ballot = Ballot([{"id": i} | row for i, row in enumerate(rows)], tmp_path / "votes.jsonl", None, 0, listeners)

        def save_pairs():
            replace_jsonl(tmp_path / "pairs.jsonl", [{"chosen": rows[i].get("text")} for i, _ in ballot.decided()])

        servers.append(make_server(ballot, tmp_path, port, save_pairs, "the next command"))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02]).start()
        return f"http://127.0.0.1:{servers[-1].port}/"

    return serve_rows


@pytest.fixture
def texts(serve_rows):
    def texts(groups, *options):
        return serve_rows([{"prompt": f"p{i}", "text": t} for i, group in enumerate(groups) for t in group], *options)

    return texts


@pytest.fixture
def clips(serve_rows, tmp_path):
    return serve_rows([{"prompt": "p", "file_name": tone(tmp_path / f"{i}.wav", 5 + i, 60)} for i in range(4)])


def counted(page, n_done, n_all):
    expect(page.locator("#count")).to_have_text(f"{n_done} of {n_all} judged", timeout=20_000)


CHOICES = {"a": "a", "b": "b", "t": "tie", "s": "skip", "u": "undo"}
UNTIL_PLAYED = """e => new Promise((done, fail) => {
    setInterval(() => (e.played.length || e.ended) && done());
    setTimeout(fail, 2e4);
})"""
FOUR = [[f"{i} left", f"{i} right"] for i in range(4)]


def vote(page, key):
    expect(page.locator(f"[data-choice={CHOICES[key]}]")).to_be_enabled()
    page.keyboard.press(key)


def hear(page):
    for key, side in ("1a", "2b"):
        page.keyboard.press(key)
        page.locator(f"#{side} audio").evaluate(UNTIL_PLAYED)


def chosen_texts(folder):
    return [pair["chosen"] for pair in read_jsonl(folder / "pairs.jsonl")]


def test_votes_in_the_browser_survive_a_kill_become_pairs_and_train(page, serve, audio, dpo, tmp_path):
    def press(key, n_done):
        clips = {side: page.request.get(page.locator(f"#{side} audio").evaluate("e => e.src")).body() for side in "ab"}
        hear(page)
        vote(page, key)
        expect(page.locator("#count")).to_have_text(f"{n_done} of 4 judged")
        return clips.get(key)

    server, port = serve()
    page.goto(f"http://127.0.0.1:{port}/")
    expect(page.locator("#prompt")).to_have_text(MARKUP)
    page.keyboard.press(" ")
    expect(page.locator("#b audio")).to_have_js_property("ended", True, timeout=30_000)
    preferred = [press("a", 1)]
    press("a", 2)
    press("u", 1)
    preferred.append(press("b", 2))
    server.kill()

    server, port = serve()
    page.goto(f"http://localhost:{port}/")
    expect(page.locator("#count")).to_have_text("2 of 4 judged")
    press("t", 3)
    preferred.append(press("b", 4))
    expect(page.locator("#finished pre")).to_contain_text(f"learn_reward.py --pairs={tmp_path}/s/pairs.jsonl")
    server.send_signal(signal.SIGINT)
    assert "Pairs: 3; ties: 1.\n3 pairs from 8 samples" in finish(server)
    for pair, heard in zip(read_jsonl(tmp_path / "s" / "pairs.jsonl"), preferred, strict=True):
        chosen = soundfile.read(tmp_path / "s" / pair["chosen_audio"])[0]
        assert soundfile.read(io.BytesIO(heard))[0] == pytest.approx(chosen, abs=1e-4)
    assert "listeners' votes" in refused("rank.py", samples=tmp_path / "s", reward="pitch")
    assert len(rows_of(prepare("s/pairs.jsonl", tmp_path / "d", val_fraction=0))) == 6
    run("train_dpo.py", **dpo | {"data_dir": "d", "preload_checkpoint": audio / "run"}, long_rows="force")
    assert metrics(dpo["out_dir"])[-1]["train/loss"] < 0.01


def test_the_server_gives_only_its_clips_and_takes_only_its_pages_votes(serve, tmp_path):
    _, port = serve()

    def ask(method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()

    token = re.search(rb'nonce="(.+?)"', ask("GET", "/")[1])[1]
    state = ask("GET", "/state")[1]
    cast = {"vote_id": "1", "listener": "a", "tab": "t", "choice": "a", "mark": json.loads(state)["mark"]}
    paths = ("/samples.jsonl", "/clip/../config.json", "/clip/4/a", f"/clip/{cast['mark']}/reference", "/static/x")
    assert [ask("GET", path)[0] for path in paths] == [404] * 5
    assert (ask("GET", "/", Host="elsewhere.example")[0], ask("POST", "/vote", json.dumps(cast))[0]) == (400, 403)
    bodies = ("{}", " " * 2000, json.dumps(cast | {"mark": "of other samples"}))
    assert [ask("POST", "/vote", body, X_Token=token)[0] for body in bodies] == [400, 413, 409]
    assert not (tmp_path / "s" / "votes.jsonl").exists()
    assert [ask("POST", "/vote", json.dumps(cast), X_Token=token)[0] for _ in range(2)] == [200, 200]
    assert len(read_jsonl(tmp_path / "s" / "votes.jsonl")) == 1 and b"00000_" not in state


def test_a_clip_is_served_in_byte_ranges(clips, page):
    clip = f"{clips}clip/{page.request.get(f'{clips}state').json()['mark']}/a"
    whole = page.request.get(clip)
    size = len(whole.body())
    for asked, first, last in (
        ("0-1", 0, 1),
        ("100-", 100, size - 1),
        ("-7", size - 7, size - 1),
        ("9-99999999", 9, size - 1),
    ):
        part = page.request.get(clip, headers={"Range": f"bytes={asked}"})
        assert (part.status, part.headers["content-range"]) == (206, f"bytes {first}-{last}/{size}")
        assert part.body() == whole.body()[first : last + 1]
    assert page.request.get(clip, headers={"Range": f"bytes={size}-"}).status == 416


def test_seeking_works_one_clip_plays_at_a_time_and_keys_outlive_a_click_on_a_player(clips, page):
    page.goto(clips)
    a, b = page.locator("#a audio"), page.locator("#b audio")
    expect(b).to_have_js_property("duration", 60)
    expect(a).to_have_js_property("duration", 60)
    a.click(position={"x": 25, "y": 27})  # its play button
    expect(a).to_have_js_property("paused", False)
    b.click(position={"x": 25, "y": 27})
    expect(b).to_have_js_property("paused", False)
    expect(a).to_have_js_property("paused", True)
    a.click(position={"x": 220, "y": 27})  # its timeline
    assert 10 < a.evaluate("e => e.currentTime") < 60
    expect(a).not_to_be_focused()  # it lets go a moment after the click, sooner than a hand can reach a key
    page.keyboard.press("1")
    expect(a).to_have_js_property("paused", False)
    expect(b).to_have_js_property("paused", True)
    b.click(position={"x": 25, "y": 27})
    expect(b).not_to_be_focused()
    vote(page, "b")
    counted(page, 1, 2)
    expect(b).to_have_js_property("paused", True)


def test_two_tabs_keep_every_vote_and_each_undoes_only_its_own(texts, page, tmp_path):
    url = texts([[f"{i} left", f"{i} right"] for i in range(5)])
    tabs = {"ann": page, "bo": page.context.new_page()}
    for name, tab in tabs.items():
        tab.goto(url)
        tab.locator("#listener").fill("")
        tab.locator("#listener").press_sequentially(f"{name}\n")  # whose letters are no votes
    preferred = []
    for name, tab in [*tabs.items()] * 2:
        expect(tab.locator("[data-choice=a]")).to_be_enabled()
        preferred.append((name, tab.locator("#a .text").inner_text()))
        tab.keyboard.press("a")
        counted(tab, len(preferred), 5)
    assert [vote["listener"] for vote in read_jsonl(tmp_path / "votes.jsonl")] == [name for name, _ in preferred]
    vote(page, "u")
    counted(page, 3, 5)
    expect(page.locator("#a .text")).to_have_text(preferred.pop(2)[1])
    assert [pair["chosen"] for pair in read_jsonl(tmp_path / "pairs.jsonl")] == [text for _, text in preferred]
    vote(page, "u")
    counted(page, 2, 5)
    expect(page.locator("[data-choice=a]")).to_be_enabled()
    expect(page.locator("[data-choice=undo]")).to_be_disabled()
    expect(tabs["bo"].locator("[data-choice=undo]")).to_be_enabled()


@pytest.mark.parametrize("way", ["click", "key"])
@pytest.mark.firefox
def test_a_double_press_is_one_vote(texts, page, tmp_path, way):
    page.goto(texts(FOUR))
    expect(page.locator("[data-choice=a]")).to_be_enabled()
    if way == "click":
        page.locator("[data-choice=a]").dblclick(delay=120)  # time enough for the next pair to come
    else:
        page.evaluate(
            "for (const ms of [0, 250]) setTimeout(dispatchEvent, ms, new KeyboardEvent('keydown', {key: 'a'}))"
        )
    counted(page, 1, 4)
    expect(page.locator("[data-choice=a]")).to_be_enabled()
    assert len(read_jsonl(tmp_path / "votes.jsonl")) == 1


def test_a_slip_can_be_undone_at_once(texts, page):
    page.goto(texts(FOUR))
    expect(page.locator("[data-choice=a]")).to_be_enabled()
    page.evaluate("() => { window.setTimeout = () => {}; }")  # so the pause after a vote never ends
    page.keyboard.press("a")
    counted(page, 1, 4)
    page.keyboard.press("u")
    counted(page, 0, 4)


@pytest.mark.firefox
def test_clips_take_no_vote_until_both_have_played_and_the_reference_plays(serve_rows, page, tmp_path):
    voice = tone(tmp_path / "voice.wav", 300, 7)
    rows = [
        {"prompt": "p", "file_name": tone(tmp_path / f"{i}.wav", 5 + i, 9), "speaker_audio": voice} for i in range(4)
    ]
    page.goto(serve_rows(rows))
    expect(page.locator("#reference audio")).to_have_js_property("duration", 7)
    for key in "r1a":
        page.keyboard.press(key)
    expect(page.locator("#unheard")).to_be_visible()
    hear(page)
    vote(page, "b")
    expect(page.locator("[data-choice=skip]")).to_be_enabled()
    page.keyboard.press("a")
    page.keyboard.press("r")
    expect(page.locator("#reference audio")).to_have_js_property("paused", False)
    assert [row["choice"] for row in read_jsonl(tmp_path / "votes.jsonl")] == ["b"]


@pytest.mark.firefox
def test_a_click_that_ends_the_typing_of_a_name_is_that_listeners_vote_on_the_pair_shown(texts, page, tmp_path):
    page.goto(texts(FOUR))
    counted(page, 0, 4)
    shown = page.locator("#b .text").inner_text()
    page.locator("#listener").fill("new name")
    page.locator("[data-choice=b]").click(delay=150)
    counted(page, 1, 4)
    assert chosen_texts(tmp_path) == [shown] and read_jsonl(tmp_path / "votes.jsonl")[0]["listener"] == "new name"


@pytest.mark.firefox
def test_a_duplicated_tab_loses_no_vote(texts, page, tmp_path):
    page.goto(texts(FOUR))
    with page.expect_popup() as opened:  # which copies sessionStorage, as duplicating does
        page.evaluate("open(location.href)")
    preferred = []
    for tab in [page, opened.value] * 2:
        expect(tab.locator("[data-choice=a]")).to_be_enabled()
        preferred.append(tab.locator("#a .text").inner_text())
        vote(tab, "a")
        counted(tab, len(preferred), 4)
    assert chosen_texts(tmp_path) == preferred
    assert len({row["listener"] for row in read_jsonl(tmp_path / "votes.jsonl")}) == 1


@pytest.mark.firefox
def test_a_vote_outlives_its_tab_while_the_server_is_down_and_a_new_tab_can_undo_it(texts, servers, page, tmp_path):
    page.goto(url := texts(FOUR))
    counted(page, 0, 4)
    shown = page.locator("#a .text").inner_text()
    servers[0].shutdown()
    servers[0].server_close()
    vote(page, "a")
    expect(page.locator("#error")).to_contain_text("isn't confirmed")
    page.close()
    texts(FOUR, servers[0].port)
    for n_done in (1, 0):
        page = page.context.new_page()
        page.goto(url)
        if not n_done:
            vote(page, "u")
        counted(page, n_done, 4)
        assert chosen_texts(tmp_path) == [shown] * n_done
        page.close()


@pytest.mark.firefox
def test_the_end_gives_ones_count_the_agreement_and_the_next_command_and_stays_calm(texts, servers, new_browser):
    url = texts(FOUR[:2], 0, 2)
    for name, keys, n_before in (("first", "aa", 0), ("second", "ab", 2)):
        page = new_browser()
        page.goto(url)
        page.locator("#listener").fill(name)
        page.keyboard.press("Enter")
        for n_done, key in enumerate(keys, n_before + 1):
            vote(page, key)
            counted(page, n_done, 4)
        expect(page.locator("#finished")).to_contain_text("you judged 2.")
    expect(page.locator("#finished")).to_contain_text("in 1 of 2 cases.  Pairs: 1; evenly split, and so no pair: 1.")
    expect(page.locator("#finished pre")).to_have_text("the next command")
    servers[0].shutdown()
    servers[0].server_close()
    page.evaluate("sync()")
    expect(page.locator("#alert")).to_be_hidden()


def test_votes_replace_no_rewards_pairs(serve):
    Path("mine.py").write_text("def low(sample): return -sum(map(sum, sample['codes']))")
    run("rank.py", samples="s", reward="mine.py:low")
    before = Path("s/pairs.jsonl").read_bytes()
    assert "made by a reward" in refused("rank.py", samples="s", reward="human", port=0)
    assert Path("s/pairs.jsonl").read_bytes() == before


@pytest.mark.firefox
def test_a_last_vote_with_no_newline_counts_and_one_cut_short_does_not(texts, page, tmp_path):
    page.goto(texts(FOUR))
    vote(page, "a")
    counted(page, 1, 4)
    path = tmp_path / "votes.jsonl"
    for n_done, spoil in ((1, str.rstrip), (2, lambda text: text + '{"format": 2, "lis')):
        path.write_text(spoil(path.read_text()))
        page.goto(texts(FOUR))
        counted(page, n_done, 4)
        vote(page, "a")
        counted(page, n_done + 1, 4)
        assert len(read_jsonl(path)) == n_done + 1


def test_long_arabic_and_equal_texts_skipping_and_the_closing_counts(texts, page, new_browser, tmp_path):
    long = "مرحبا بالعالم!\n" * 200
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(texts([["same", "same "], *([f"{long}{i}", "x" * 3000] for i in range(3))]))
    counted(page, 0, 3)
    directions = page.locator(".text").evaluate_all("all => all.map(e => getComputedStyle(e).direction)")
    assert sorted(directions) == ["ltr", "rtl"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("[data-choice=a]")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 2000)")
    vote(page, "t")
    counted(page, 1, 3)
    assert page.evaluate("scrollY") == 0
    skipped = page.locator("#prompt").inner_text()
    vote(page, "s")
    expect(page.locator("#prompt")).not_to_have_text(skipped)
    vote(page, "a")
    expect(page.locator("#finished")).to_contain_text("you judged 2 and skipped 1.")
    expect(page.locator("#finished")).to_contain_text("still wanted from others: 1. Pairs: 1; ties: 1.")
    vote(page, "u")
    counted(page, 1, 3)
    expect(page.locator("#finished")).to_be_hidden()
    assert read_jsonl(tmp_path / "pairs.jsonl") == []
    other = new_browser()
    other.goto(page.url)
    expect(other.locator("#prompt")).to_have_text(skipped)


def test_a_vote_outlives_a_server_that_hangs_or_stops_and_the_page_says_what_is_true(texts, servers, page, tmp_path):
    groups = [["x\n" * 200, "y"]] * 4
    page.goto(texts(groups))
    port = servers[0].port
    counted(page, 0, 4)

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/vote", lose_the_answer, times=1)
    page.keyboard.press("a")
    counted(page, 1, 4)  # it was sent twice
    expect(page.locator("#alert")).to_be_hidden()
    page.evaluate("scrollTo(0, 2000)")
    servers[0].shutdown()  # its port still takes connections, and nothing answers them
    vote(page, "b")
    expect(page.locator("#error")).to_contain_text("isn't confirmed", timeout=20_000)
    expect(page.locator("#retry")).to_be_in_viewport()
    expect(page.locator("[data-choice=a]")).to_be_disabled()
    servers[0].server_close()
    page.locator("#retry").click()
    assert len(read_jsonl(tmp_path / "votes.jsonl")) == 1
    texts(groups, port)
    counted(page, 2, 4)
    expect(page.locator("#alert")).to_be_hidden()
    assert [vote["choice"] for vote in read_jsonl(tmp_path / "votes.jsonl")] == ["a", "b"]
    servers[1].shutdown()
    servers[1].server_close()
    expect(page.locator("#error")).to_contain_text("Your votes so far are saved", timeout=20_000)


def test_each_pair_goes_to_as_many_listeners_as_asked_and_keeps_its_votes(tmp_path):
    def ballot():
        samples = [{"id": text, "prompt": "p", "text": text} for text in "xy"]
        return Ballot(samples, tmp_path / "votes.jsonl", None, 0, listeners_per_pair=3)

    first = ballot()
    for name, choice, n_pairs in (("1", "a", 1), ("2", "b", 0), ("3", "b", 1)):
        sides = first.next_for(name, name)
        assert first.cast(name, name, choice, first.mark(sides), name)
        assert len(first.decided()) == n_pairs and first.next_for(name, name) is None
    assert first.next_for("4", "4") is None
    assert ballot().decided() == {sides[::-1]: (2, 1)}
    assert ballot().summary() == "Pairs: 1; of them by a majority: 1."


def test_votes_of_format_1_with_their_undo_go_on_in_format_2(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/v1/samples", tmp_path / "s")
    (vote,) = read_jsonl(folder / "votes.jsonl")
    write_jsonl(folder / "votes.jsonl", [vote | {"choice": "a"}, {"format": 1, "choice": "undo"}, vote])
    stored = (folder / "votes.jsonl").read_bytes()
    ballot = Ballot(read_samples(folder)[2], folder / "votes.jsonl", None, 0)
    assert [ballot.samples[chosen]["id"] for chosen, _ in ballot.decided()] == [vote["b"].partition(":")[0]]
    assert not ballot.cast("1", "another", "undo")
    assert ballot.cast("2", "anonymous", "undo") and not ballot.decided()
    assert (folder / "votes.jsonl").read_bytes().startswith(stored)
