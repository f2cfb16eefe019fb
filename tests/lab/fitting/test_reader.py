"""A compile reads each conversation once."""

import numpy as np
import pytest

from nlt_dspy.conversation.conversation import Conversation
from nlt_dspy.conversation.turns import Turn
from nlt_dspy.lab.fitting import reader
from nlt_dspy.screen.encoder import Encoder, Window

CALL = Conversation("Please call me.")
CONVERSATIONS = [CALL, Conversation("Where is my parcel?"), CALL, Conversation(CALL.message, (Turn("user", "Hi"),))]


class Letters(Encoder):
    name = fingerprint = "letters"

    def __init__(self):
        self.read = []

    def windows(self, texts):
        self.read += texts
        tokens = (np.eye(128)[list(text.encode())] for text in texts)
        return [[Window(own.sum(axis=0), own)] for own in tokens]


@pytest.mark.parametrize(("room", "readings"), [(10**6, 3), (0, 6)])
def test_a_conversation_is_read_again_only_if_there_was_no_room_for_it(room, readings, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_BYTES", room)
    own = reader.CachingReader(Letters())
    own.look_at(CONVERSATIONS)
    assert [seen.whole.text for seen in own.look_at(CONVERSATIONS)] == [item.message for item in CONVERSATIONS]
    assert len(own.encoder.read) == readings


def test_a_tools_text_is_embedded_once():
    own = reader.CachingReader(Letters())
    first = own.embed(["refund", "parcel", "refund"])
    assert np.array_equal(own.embed(["parcel", "fax"])[0], first[1]) and own.encoder.read == ["refund", "parcel", "fax"]
