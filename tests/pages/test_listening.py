"""The listening page, in a real browser."""

import http.client
import re
import shutil
import signal
import threading

import pytest
from playwright.sync_api import expect

from tests.data.reading import prepare, rows_of
from tests.helpers import ROOT, finish, metrics, read_jsonl, refused, run, spawn, tone, write_jsonl
from utils.data.samples import read_samples
from utils.files import write_jsonl as replace_jsonl
from utils.pages.listening import Ballot, make_server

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

    def serve_rows(rows, port=0):
        ballot = Ballot([{"id": i} | row for i, row in enumerate(rows)], tmp_path / "votes.jsonl", None, 0)

        def save_pairs():
            replace_jsonl(tmp_path / "pairs.jsonl", [{"chosen": rows[i].get("text")} for i, _ in ballot.decided()])

        servers.append(make_server(ballot, tmp_path, port, save_pairs))
        threading.Thread(target=servers[-1].serve_forever, args=[0.02]).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/"

    return serve_rows


@pytest.fixture
def texts(serve_rows):
    def texts(groups, port=0):
        return serve_rows([{"prompt": f"p{i}", "text": t} for i, group in enumerate(groups) for t in group], port)

    return texts


@pytest.fixture
def clips(serve_rows, tmp_path):
    return serve_rows([{"prompt": "p", "file_name": tone(tmp_path / f"{i}.wav", 5 + i, 60)} for i in range(4)])


def counted(page, n_done, n_all):
    expect(page.locator("#count")).to_have_text(f"{n_done} of {n_all} judged", timeout=20_000)


def test_votes_in_the_browser_survive_a_kill_become_pairs_and_train(page, serve, audio, dpo, tmp_path):
    def press(key, n_done):
        clips = {side: page.request.get(page.locator(f"#{side} audio").evaluate("e => e.src")).body() for side in "ab"}
        page.keyboard.press(key)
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
    expect(page.locator("#finished")).to_be_visible()
    server.send_signal(signal.SIGINT)
    assert "3 pairs from 8 samples" in finish(server)
    assert [
        (tmp_path / "s" / pair["chosen_audio"]).read_bytes() for pair in read_jsonl(tmp_path / "s" / "pairs.jsonl")
    ] == preferred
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

    token, vote = re.search(rb'nonce="(.+?)"', ask("GET", "/")[1])[1], '{"choice": "a", "turn": 0}'
    assert [ask("GET", path)[0] for path in ("/samples.jsonl", "/clip/../config.json", "/clip/4/a")] == [404] * 3
    assert ask("GET", "/", Host="elsewhere.example")[0] == ask("POST", "/vote", vote)[0] == 403
    assert ask("POST", "/vote", "{}", X_Token=token)[0] == 400
    assert not (tmp_path / "s" / "votes.jsonl").exists()
    assert [ask("POST", "/vote", vote, X_Token=token)[0] for _ in range(2)] == [200, 409]
    assert b"00000_" not in ask("GET", "/state")[1]


def test_a_clip_is_served_in_byte_ranges(clips, page):
    whole = page.request.get(f"{clips}clip/0/a")
    size = len(whole.body())
    assert whole.headers["accept-ranges"] == "bytes"
    for asked, first, last in (
        ("0-1", 0, 1),
        ("100-", 100, size - 1),
        ("-7", size - 7, size - 1),
        ("9-99999999", 9, size - 1),
    ):
        part = page.request.get(f"{clips}clip/0/a", headers={"Range": f"bytes={asked}"})
        assert (part.status, part.headers["content-range"]) == (206, f"bytes {first}-{last}/{size}")
        assert part.body() == whole.body()[first : last + 1]
    assert page.request.get(f"{clips}clip/0/a", headers={"Range": f"bytes={size}-"}).status == 416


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
    page.keyboard.press("b")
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
    page.keyboard.press("u")
    counted(page, 3, 5)
    expect(page.locator("#a .text")).to_have_text(preferred.pop(2)[1])
    assert [pair["chosen"] for pair in read_jsonl(tmp_path / "pairs.jsonl")] == [text for _, text in preferred]
    page.keyboard.press("u")
    counted(page, 2, 5)
    expect(page.locator("[data-choice=undo]")).to_be_disabled()
    expect(tabs["bo"].locator("[data-choice=undo]")).to_be_enabled()


def test_a_double_click_is_one_vote(texts, page, tmp_path):
    page.goto(texts([[f"{i} left", f"{i} right"] for i in range(3)]))
    page.locator("[data-choice=a]").dblclick(delay=120)  # time enough for the next pair to come
    expect(page.locator("[data-choice=a]")).to_be_enabled()
    counted(page, 1, 3)
    assert len(read_jsonl(tmp_path / "votes.jsonl")) == 1


def test_long_arabic_and_equal_texts_skipping_and_the_closing_counts(texts, page, tmp_path):
    long = "مرحبا بالعالم!\n" * 200
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(texts([["same", "same "], *([f"{long}{i}", "x" * 3000] for i in range(3))]))
    counted(page, 0, 3)
    directions = page.locator(".text").evaluate_all("all => all.map(e => getComputedStyle(e).direction)")
    assert sorted(directions) == ["ltr", "rtl"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("[data-choice=a]")).to_be_in_viewport()
    page.evaluate("scrollTo(0, 2000)")
    page.keyboard.press("t")
    counted(page, 1, 3)
    assert page.evaluate("scrollY") == 0
    skipped = page.locator("#prompt").inner_text()
    page.keyboard.press("s")
    expect(page.locator("#prompt")).not_to_have_text(skipped)
    page.keyboard.press("a")
    expect(page.locator("#finished")).to_contain_text(
        "the 1 that you skipped. The votes are saved, and make 1 pair and 1 tie."
    )
    page.keyboard.press("u")
    counted(page, 1, 3)
    expect(page.locator("#finished")).to_be_hidden()
    assert read_jsonl(tmp_path / "pairs.jsonl") == []
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("#prompt")).to_have_text(skipped)


def test_a_vote_outlives_a_server_that_hangs_or_stops_and_the_page_says_what_is_true(texts, servers, page, tmp_path):
    groups = [["x\n" * 200, "y"]] * 4
    page.goto(texts(groups))
    port = servers[0].server_port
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
    page.keyboard.press("b")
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


def test_votes_on_one_pair_are_all_kept_and_the_majority_decides(tmp_path):
    def ballot():
        return Ballot([{"id": text, "prompt": "p", "text": text} for text in "xy"], tmp_path / "votes.jsonl", None, 0)

    first = ballot()
    shown = {name: first.state(name) for name in ("ann", "bo", "cy")}
    for name, choice, n_pairs in (("ann", "a", 1), ("bo", "b", 0), ("cy", "b", 1)):
        assert first.cast(choice, 0, name, shown[name]["mark"])
        assert (first.state(name)["done"], first.state(name)["pairs"]) == (1, n_pairs)
    assert not first.cast("b", 0, "ann", shown["ann"]["mark"])  # from a copy of her tab
    assert [first.samples[chosen]["text"] for chosen, _ in ballot().decided()] == [shown["cy"]["texts"][1]]


def test_votes_of_format_1_with_their_undo_go_on_in_format_2(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/v1/samples", tmp_path / "s")
    (vote,) = read_jsonl(folder / "votes.jsonl")
    write_jsonl(folder / "votes.jsonl", [vote | {"choice": "a"}, {"format": 1, "choice": "undo"}, vote])
    stored = (folder / "votes.jsonl").read_bytes()
    ballot = Ballot(read_samples(folder)[2], folder / "votes.jsonl", None, 0)
    assert [ballot.samples[chosen]["id"] for chosen, _ in ballot.decided()] == [vote["b"].partition(":")[0]]
    assert not ballot.cast("undo", 0, "ann")
    assert ballot.cast("undo", 3, "anonymous") and ballot.decided() == []
    assert (folder / "votes.jsonl").read_bytes().startswith(stored)
