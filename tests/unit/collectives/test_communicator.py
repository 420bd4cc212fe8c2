"""The channels of a gRPC group."""

from unittest.mock import MagicMock

import pytest

from elastic.collectives.errors import CollectiveError
from elastic.collectives.grpc.communicator import Communicator


def test_a_send_that_outlives_its_group_opens_no_channel():
    peers = MagicMock(address=["id", "host"])
    communicator = Communicator(MagicMock(rank=0), key="group", peers=peers, store=MagicMock())
    communicator.close(timeout=0)

    with pytest.raises(CollectiveError, match="has been closed"):
        communicator.channel_to(1, "p2p", check=lambda: None)
    peers.open_send_channel.assert_not_called()
