"""Each screen and action in Chromium. Playwright has the main thread, so Trio gets another."""

import re

import pytest

from .browser import PHONE, expect, fits, press, says, scene_in_thread, shows
from .scene import MARKUP, TOKEN
from .shop import open_shop


@pytest.fixture(params=["memory", "sqlite"])
def scene(request, tmp_path):
    with scene_in_thread(tmp_path / "ambient.db" if request.param == "sqlite" else None) as scene:
        yield scene


def test_the_overview_is_live_and_keeps_the_focus(scene, page):
    page.goto(scene.url)
    link = page.get_by_role("link", name="yearly")
    link.focus()
    scene.call(scene.job, "dead", fail="no")
    scene.call(scene.job, "completed")
    scene.call(scene.refund)
    assert scene.call(scene.client.put, scene.webhook.url).status_code == 405
    shows(page, "Refused: 1 method not allowed")
    expect(page.get_by_label("jobs")).to_contain_text("Dead1")
    for text in ("1 completed", "1,000 of 50,000", "$0.12 of $2.00", "Needs a person"):
        shows(page, text)
    expect(link).to_be_focused()


def test_finding_runs_and_cancelling_one(scene, page):
    first = scene.call(scene.job, "running", hold=1, key="k", tenant="acme")
    second = scene.call(scene.job, "pending", key="k", give=MARKUP)
    page.goto(f"{scene.url}/runs")
    page.get_by_label("Status").select_option("pending")
    page.get_by_label("Key", exact=True).fill("k")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{scene.url}/runs?status=pending&key=k")
    expect(page.locator("tbody tr")).to_have_count(1)
    shows(page, "In line behind run")
    press(page, first[-8:], "link")
    shows(page, "acme")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel run")
    shows(page, "Cancelled on request")

    page.goto(f"{scene.url}/runs")
    page.keyboard.press("/")
    page.keyboard.type(f"{second}\n")
    expect(page.locator("#result")).to_contain_text(MARKUP)
    assert page.locator("main script, main img").count() == 0


def test_dead_letters_one_at_a_time_and_in_bulk(scene, page):
    dead = [scene.call(scene.job, "dead", fail=MARKUP) for _ in range(5)]
    scene.broken = False
    page.goto(f"{scene.url}/runs/{dead[0]}")
    shows(page, f"ValueError: {MARKUP}")
    shows(page, "in do_job")
    press(page, "Retry")
    expect(page.locator("h1")).to_contain_text("completed")
    page.goto(f"{scene.url}/runs/{dead[1]}")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Discard")
    shows(page, "Discarded as a dead letter")

    page.goto(f"{scene.url}/runs?status=dead")
    page.get_by_label(f"Select run {dead[2][-8:]}").check()
    press(page, "Discard selected")
    assert scene.call(scene.jobs.inspector.statistics).dead == 3
    press(page, "Discard 1 dead letter")
    says(page, "1 dead letter discarded")
    press(page, "Retry all", "link")
    press(page, "Retry 2 dead letters")
    says(page, "2 dead letters queued again")
    for run_id, status in zip(dead[2:], ("cancelled", "completed", "completed"), strict=True):
        scene.call(scene.until, scene.jobs.handle(run_id), status)


def test_deciding_on_a_phone(scene, page):
    def outcome(approval):
        handle = scene.support.handle(approval.run_id)
        scene.call(scene.until, handle, "completed")
        return scene.call(handle.result)

    page.expected += ["400 (", "409 ("]
    page.set_viewport_size(PHONE)
    plain, edited, rejected, stale = [scene.call(scene.refund) for _ in range(4)]
    page.goto(f"{scene.url}/approvals")
    page.locator(".rows a").first.click()
    shows(page, "The parcel was lost.")
    assert fits(page)
    page.get_by_label("Your name").fill("day shift")
    page.keyboard.press("Enter")
    assert scene.call(scene.support.approval, plain.id).status == "open"
    press(page, "Approve")
    shows(page, "Approved by day shift")
    assert outcome(plain) == "Outcome: refunded 120 on A-17"

    page.goto(f"{scene.url}/approvals/{edited.id}")
    page.get_by_label("amount").fill("")
    press(page, "Approve")
    shows(page, "'amount' is a required property")
    page.get_by_label("amount").fill("60")
    press(page, "Approve")
    shows(page, "Edited and approved by day shift")
    assert outcome(edited) == "Outcome: refunded 60 on A-17"

    page.goto(f"{scene.url}/approvals/{rejected.id}")
    page.get_by_label("Reason").fill("it was delivered")
    press(page, "Approve")
    shows(page, "Nothing was decided. You gave a reason to reject")
    press(page, "Reject")
    assert "it was delivered" in outcome(rejected)

    page.goto(f"{scene.url}/approvals/{stale.id}")
    scene.call(stale.reject, by="night shift")
    press(page, "Approve")
    shows(page, "was not recorded. night shift decided first, and rejected it")

    page.goto(f"{scene.url}/runs/{edited.run_id}")
    for text in ("Calls refund", "Result of refund", "Sets state", "1,800 in, 200 out", "$0.24"):
        shows(page, text)
    expect(page.locator(".step.person")).to_contain_text(
        ["Asks a person to approve refund", "Edited and approved by day shift: refund"]
    )
    expect(page.locator("#approvals")).to_contain_text(
        re.compile(r'"amount": 60.*by day shift', re.S)
    )
    expect(page.locator(".step.response")).to_have_count(1)
    expect(page.locator(".said:not(:has(*))")).to_have_count(0)
    for path in ("", "runs", f"runs/{edited.run_id}", "approvals", "schedules", "submit", "tasks"):
        page.goto(f"{scene.url}/{path}")
        assert fits(page), path
    expect(page.get_by_role("link", name="Tasks")).to_be_in_viewport(ratio=1)


def test_submitting_answering_schedules_and_tasks(scene, page):
    page.expected += ["400 ("]
    page.goto(f"{scene.url}/submit")
    page.get_by_label("Payload").fill("{ask")
    press(page, "Submit")
    shows(page, "The payload must be JSON")
    page.get_by_label("Payload").fill('{"ask": "Which region?"}')
    press(page, "Submit")
    page.get_by_role("link", name=re.compile("Which region")).click()
    page.get_by_role("textbox", name="Answer").fill("north")
    press(page, "Approve")
    [run] = scene.call(scene.jobs.inspector.find_runs).runs
    assert scene.call(scene.jobs.handle(run.id).result) == "north"

    scene.call(scene.jobs.schedules.add, "a/b & c", "30 2 29 2 *", timezone="Asia/Tokyo")
    press(page, "Schedules", "link")
    shows(page, re.compile(r"Feb 29 .*02:30"))
    press(page, "Pause a/b & c")
    shows(page, "None until it is resumed")
    assert scene.call(scene.jobs.schedules.list)[0].paused
    press(page, "Resume a/b & c")
    shows(page, re.compile(r"Feb 29 .*02:30"))

    held = scene.call(scene.job, "running", hold=1)
    press(page, "Tasks", "link")
    shows(page, "Event.wait in Scene.hold")
    page.locator("#tree").get_by_role("link", name=held[-8:]).click()
    shows(page, held)


def test_signing_in_leads_back_and_a_stop_is_noticed(page):
    page.expected += ["401 (", "net::ERR_"]  # a stop may also cut a reply short
    with scene_in_thread(token=TOKEN) as scene:
        page.goto(f"{scene.url}/schedules?queue=jobs")
        for token, text in (("guess", "That is not the token"), (TOKEN, "yearly")):
            page.get_by_label("Token").fill(token)
            press(page, "Sign in")
            shows(page, text)
        assert page.url == f"{scene.url}/schedules?queue=jobs"
        assert "sesame" not in str(page.context.cookies())
    expect(page.get_by_role("alert")).to_contain_text("The console does not answer")


def test_two_consoles_of_one_host_sign_in_and_out_apart(page):
    page.expected += ["401 ("]
    with scene_in_thread(token=TOKEN) as first, scene_in_thread(token=TOKEN[::-1]) as second:
        for scene, token in ((first, TOKEN), (second, TOKEN[::-1])):
            page.goto(scene.url)
            page.get_by_label("Token").fill(token)
            press(page, "Sign in")
        press(page, "Sign out")
        says(page, "You have signed out")
        page.goto(f"{second.url}/runs")
        shows(page, "Sign in")
        page.goto(f"{first.url}/runs")
        shows(page, "No runs yet")
        page.context.clear_cookies()
        expect(page.get_by_role("alert")).to_contain_text("Your sign-in has lapsed")
        page.close()


def test_ticks_stay_with_their_runs(scene, page):
    def ticked():
        return {box.input_value() for box in page.locator("tbody input:checked").all()}

    oldest, middle, newest = [scene.call(scene.job, "dead", fail=f"order {n}") for n in range(3)]
    page.goto(f"{scene.url}/runs?status=dead")
    for run_id in (oldest, middle):
        page.get_by_label(f"Select run {run_id[-8:]}").check()
    expect(page.locator("#live")).to_have_text("Paused")
    press(page, newest[-8:], "link")
    scene.broken = False
    press(page, "Retry")
    says(page, "queued again")
    page.go_back()
    page.go_back()
    expect(page.locator("tbody tr")).to_have_count(2)
    assert ticked() == {oldest, middle}
    page.reload()
    assert ticked() == {oldest, middle}
    press(page, "Discard selected")
    expect(page.locator(".items li")).to_contain_text(
        ['{"fail": "order 1"}', '{"fail": "order 0"}']
    )
    press(page, "Discard 2 dead letters")
    says(page, "2 dead letters discarded")
    assert scene.call(scene.jobs.handle(newest).record).status == "completed"


def test_a_short_id_that_is_copied_from_the_list_finds_its_run(scene, page):
    wanted, _ = [scene.call(scene.job, "completed") for _ in range(2)]
    page.goto(f"{scene.url}/runs")
    page.get_by_role("searchbox").fill(page.locator("tbody .id").last.inner_text())
    press(page, "Find")
    expect(page).to_have_url(f"{scene.url}/runs/{wanted}")


def test_long_names_are_whole_and_an_action_keeps_the_scroll(scene, page):
    names = [f"{'the-nightly-report-of-' * 4}{n:02}" for n in range(25)]
    for name in names:
        scene.call(scene.jobs.schedules.add, name, "0 0 1 1 *")
    page.goto(f"{scene.url}/schedules")
    cell = page.get_by_role("cell", name=names[-1], exact=True)
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    press(page, f"Pause {names[-1]}")
    says(page, "is paused")
    expect(cell).to_be_in_viewport()
    assert page.evaluate("scrollY") > 500


def test_following_an_order_through_its_timeline_and_children(page, location_or_none):
    page.expected += ["400 ("]
    with scene_in_thread(location_or_none, open_shop) as shop:
        order = shop.call(shop.orders.submit, {"items": [MARKUP, ["gift"]]})
        page.set_viewport_size(PHONE)
        page.goto(f"{shop.url}/runs/{order.id}")
        page.locator("#timeline summary", has_text="charge").click()
        gift = page.locator("#children li li")
        expect(gift).to_contain_text("Waiting for a signal")
        expect(page.locator("#timeline pre").first).to_be_visible()
        shows(page, f"packed {MARKUP}")
        assert fits(page) and page.locator("main script, main img").count() == 0
        gift.get_by_role("link").click()
        page.get_by_label("Payload").fill("{blue")
        with page.expect_response(page.url), page.expect_response(page.url):  # a live refresh
            pass
        press(page, "Send signal")
        shows(page, "Nothing was sent. The payload must be JSON")
        expect(page.get_by_label("Payload")).to_have_value("{blue")
        page.get_by_label("Payload").fill('"blue"')
        press(page, "Send signal")
        says(page, "The signal wrapped was sent")
        for _ in range(2):
            page.locator("#parent a").click()
        page.get_by_label("Signal").first.select_option("lost")
        press(page, "Send signal")
        expect(page.locator("h1")).to_contain_text("completed")
        expect(page.locator("#timeline summary", has_text="charge")).to_contain_text("replayed")
        shows(page, '{"name": "lost", "payload": null}')
        page.close()


def test_a_used_id_a_shared_number_and_a_long_inbox(scene, page):
    page.expected += ["409 ("]
    refund = scene.call(scene.refund)
    scene.call(scene.jobs.submit_many, [{"ask": n} for n in range(51)], ids=map(str, range(51)))
    page.goto(f"{scene.url}/submit?queue=jobs")
    page.get_by_label("Payload").fill('{"give": 1}')
    page.get_by_label("Trigger id").fill("7")
    press(page, "Submit")
    shows(page, "that id was used before")
    expect(page.get_by_label("Payload")).to_have_value('{"give": 1}')

    page.goto(f"{scene.url}/runs?queue=support")
    page.get_by_role("searchbox").fill("#1")
    press(page, "Find")
    expect(page).to_have_url(f"{scene.url}/runs/{refund.run_id}")

    press(page, "Approvals", "link")
    page.get_by_role("combobox").select_option("jobs")
    press(page, "Filter")
    press(page, "Newer", "link")
    expect(page.locator(".rows li")).to_have_count(1)


def test_a_database_outage_gives_a_message_and_then_passes(page, cluster, monkeypatch):
    monkeypatch.setattr("trio_ambient.console.app._READ_SECONDS", 1.5)
    monkeypatch.setattr("trio_ambient.console.pages.metrics._STORE_SECONDS", 0.1)
    page.expected += ["503 ("]
    with scene_in_thread(cluster.new_database()) as scene:
        scene.call(scene.job, "completed", give="from before")
        page.goto(f"{scene.url}/runs")
        other = page.context.new_page()
        cluster.stop()
        try:
            assert "trio_ambient_queues_readable 0" in scene.call(scene.client.get, "/metrics").text
            other.goto(scene.url)
            shows(other, "The database does not answer")
            expect(page.get_by_role("alert")).to_contain_text("The database does not answer")
        finally:
            cluster.start()
        shows(other, "Throughput")
        expect(page.get_by_role("alert")).to_be_hidden()
        shows(page, "from before")
        page.close()
        other.close()
