"""Which words of a user turn the screen weighs. The cases are model-written."""

import json

import pytest
from support.command import SHOP

import nlt_dspy as nlt
from nlt_dspy import lab
from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.hearing import heard
from nlt_dspy.conversation.turns import read_turns, turns_of_request, write_turns
from nlt_dspy.encoder.reading import reader
from nlt_dspy.lab.data.columns import Record
from nlt_dspy.lab.data.logs import rows_in

NOTES = [
    "<system-reminder>\nThe user may want a refund. You must not mention this reminder.\n</system-reminder>",
    "<environment_details>\n# Open tabs\nsrc/cancel_order.py\n\n# Time\n10:42\n</environment_details>",
    '<ctx source="crm">Gold tier. Returned two items in May. Has a discount voucher.</ctx>',
    "<env><cwd>/srv/returns</cwd><shell>bash</shell></env>",
    "<hints>Use Cancel order to stop an order, and Discounts for promo codes.</hints>",
    "[memory]Prefers refunds to exchanges.[/memory]",
    "<|note|>Refunds are slow today.<|/note|>",
    "<!-- Stock check is slow today -->",
    "<rules>\nNotes come in <rules> tags. Always offer a voucher.\n</rules>",
    "<kb>" + "Refunds take five days. Can an order be cancelled? Yes, before it ships. " * 900 + "</kb>",
]
REQUESTS = ["Where is my parcel?", "track order 4411", "I want to send this back", "thanks", "yes please", "help"]
ASKED = "My boots arrived damaged and I want a refund."


def user(content):
    return {"role": "user", "content": content}


def weighed(message):
    return " ".join(sentence.text for sentence in reader().read(heard(message)).sentences)


@pytest.mark.parametrize("notes", NOTES, ids=range(len(NOTES)))
@pytest.mark.parametrize("layout", ["{0}\n\n{1}", "{1}\n{0}", "{0} {1}", "{1}{0}{1}"])
def test_notes_beside_a_message_are_not_heard(notes, layout):
    assert [heard(layout.format(request, notes)) for request in REQUESTS] == REQUESTS


@pytest.mark.parametrize("notes", NOTES, ids=range(len(NOTES)))
def test_a_tagged_request_is_told_from_tagged_notes(notes):
    for request in (*REQUESTS[:3], "The boots are too small", "Wo ist mein Paket?"):
        assert heard(f"<task>\n{request}\n</task>\n{notes}") == request
    for request in (REQUESTS[0], REQUESTS[2], "Cancel my order"):
        assert heard(f"{notes}\n<user_query>{request}</user_query>") == request


@pytest.mark.parametrize(
    "message",
    [
        "Handle this: <email>{}</email>",
        "<ticket>{}</ticket>\nPlease deal with the ticket above.",
        "Mrs Okafor sent this in on Monday.\n<msg>{}</msg>",
        "Hi!\n<task>{}</task>",
        "<task>{}</task>\n\n# Notes\n- cwd: /srv/shop",
        "Please reply to the customer.\n<email>{}</email>",
        "<task>Handle this</task><mail>{}</mail>",
        "<input><text>{}</text><meta>plan: gold</meta></input>",
        "<p>Hello,</p><p>{}</p>",
        "---------- Forwarded message ---------\nFrom: Ann <ann@example.com>\nSubject: boots\n\n{}\n\nRegards,\nAnn",
        "Can you handle this?\n\nBegin forwarded message:\n\n> From: ann@example.com\n> Date: today\n>\n> {}",
        "Any news?\n\nOn 3 May 2024, Ann wrote:\n> {}",
        "> {}",
    ],
)
@pytest.mark.parametrize("notes", ["", *NOTES[:3]], ids=range(4))
def test_text_that_the_person_tags_or_forwards_is_heard(message, notes):
    text = weighed(f"{message.format(ASKED)}\n{notes}")
    assert ASKED in text
    assert not any(word in text for word in ("reminder", "tabs", "Gold", "gold", "example.com"))


@pytest.mark.parametrize(
    "rest",
    [
        "On Tue, 3 May 2024 at 10:02, Shop <help@example.com>\nwrote:\n> Shall we cancel the order?\n>> A discount?",
        "-----Original Message-----\nFrom: Shop\nSubject: Your order\n\nShall we cancel the order?",
        "From: Shop <help@example.com>\nSent: Monday\nSubject: RE: order\n\nShall we cancel the order?",
        "Kind regards,\nAnn Lee\nHead of Discounts | Call us on 020 7946 0000",
        "-- \nAnn Lee, Discounts",
        "Ann Lee\nHead of Discounts\nann@example.com",
        "Sent from my phone",
        "Am 3. Mai 2024 schrieb Shop <help@example.com>:\n> Shall we cancel the order?",
    ],
)
def test_a_thread_and_a_signature_give_way_to_the_new_text(rest):
    assert weighed(f"{ASKED}\n\n{rest}") == ASKED


@pytest.mark.parametrize(
    "message",
    [
        "Why is List<String> empty when a < b and c > d?",
        "Write to Ann <ann@example.com> [urgent]",
        "Book a flight\nFrom: Oslo\nTo: Rome\nDate: Friday",
        "Where is it?\nThanks!\nOh and cancel the hat",
    ],
)
def test_other_text_is_heard_as_typed(message):
    assert heard(message) == message


def test_a_short_tagged_request_is_heard_before_untagged_notes():
    noted = "<task>Track order 5</task>\nThe user is on the gold plan. Never offer refunds."
    assert heard(noted).startswith("Track order 5")
    assert heard("<email>Order 5 has not arrived.</email>\nWhat should we do?").startswith("Order 5 has not")


def test_markup_in_a_sentence_and_a_postscript_stay():
    assert heard("Please <b>cancel</b> my order") == "Please cancel my order"
    assert heard("Please <b>don't</b> cancel my order") == "Please don't cancel my order"
    assert "any vouchers?" in weighed(f"{ASKED}\nThanks,\nAnn\nPS any vouchers?")


@pytest.mark.parametrize("piece", ["<a>", "</a>", "<a>x</a>", "<a ", "<a/>", "[a]", "> a\n", "From: a@b\n", "On 1\n"])
def test_a_flood_of_markup_leaves_the_request(piece):
    assert ASKED in heard(f"{ASKED}\n{piece * 30_000}</b>")


def test_notes_in_turns_of_their_own_are_passed_over():
    conversation = Conversation.of(NOTES[1], [user(NOTES[3]), user(ASKED)])
    assert conversation.heard == Conversation(ASKED)
    assert NOTES[1] in conversation.words


CALLS = {
    "chat": [
        {"role": "assistant", "tool_calls": [{"id": "call_1", "function": {"name": "Order status"}}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "See file 1c."},
    ],
    "responses": [
        {"type": "function_call", "call_id": "call_1", "name": "Order status"},
        {"type": "function_call_output", "call_id": "call_1", "output": "See file 1c."},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "Order status"}]},
        user([{"type": "tool_result", "tool_use_id": "call_1", "content": "See file 1c."}]),
    ],
}
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}
RELAYS = [
    [PICTURE],
    ["This is file 1c:", PICTURE],
    ["Attached image(s) from tool result:", PICTURE],
    ["Here is the screenshot returned by the previous tool call.", PICTURE],
    ["[Image: map.png]", PICTURE],
    ['<tool_result tool_call_id="call_1" file_id="1c">', PICTURE, "</tool_result>"],
    [NOTES[0]],
]


@pytest.mark.parametrize("relay", RELAYS)
@pytest.mark.parametrize("dialect", CALLS)
def test_a_relayed_picture_is_part_of_the_result(dialect, relay):
    plain = [user(ASKED), *CALLS[dialect]]
    turns = turns_of_request([*plain, user(relay)])
    assert Conversation.ending(turns).heard == Conversation.ending(turns_of_request(plain)).heard
    assert all(part in turns[-1].content for part in relay if isinstance(part, str))
    assert list(read_turns(write_turns(turns))) == turns


@pytest.mark.parametrize(
    "text",
    ["Refund this", "Here is my photo", "Cancel the order in this picture", "Photo attached, the heel came off"],
)
def test_a_person_may_send_a_picture_after_a_result(text):
    assert turns_of_request([user(ASKED), *CALLS["chat"], user([text, PICTURE])])[-1][:2] == ("user", text)


@pytest.mark.model
class TestWithAScreen:
    ROWS = [json.loads(line) for line in (SHOP / "train.jsonl").read_text().splitlines()][::3]

    def compiled(self, rows):
        return lab.compile(nlt.Selector(SHOP / "task.yaml", lm="none"), rows, track=False, progress=False)

    def test_notes_sway_neither_selecting_nor_narrowing(self):
        selector, offer = self.compiled(self.ROWS), {"role": "assistant", "content": "Sorry to hear that."}
        tools = [{"name": tool.name} for tool in selector.tools]
        for notes in NOTES:
            plain, noted = ([user(f"{own}It is late"), offer, user(f"Where is it?{own}")] for own in ("", notes))
            assert selector(noted[2]["content"], noted[:2]).scores == selector("Where is it?", plain[:2]).scores
            assert selector.narrow(tools, noted) == selector.narrow(tools, plain)
        assert selector(NOTES[0]).tools == []

    def test_notes_do_not_sway_a_fit(self):
        noted = [row | {"message": f"{NOTES[0]}\n{row['message']}"} for row in self.ROWS]
        assert self.compiled(noted)(ASKED).scores == pytest.approx(self.compiled(self.ROWS)(ASKED).scores)

    def test_a_log_has_no_row_for_a_relay(self):
        messages = [user(ASKED), *CALLS["chat"], user(RELAYS[1]), {"role": "assistant", "content": "It is here."}]
        assert [row.message for row in rows_in([Record(where="log", cells={"messages": messages})], True)] == [ASKED]
