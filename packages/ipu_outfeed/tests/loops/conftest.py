import pytest

from trainrig.ipu_outfeed import OutfeedQueue


@pytest.fixture
def queue():
    return OutfeedQueue()
