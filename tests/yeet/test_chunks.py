import pytest

from ezpz.yeet import chunks


@pytest.mark.parametrize("cores", [2, 64])
@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 300 << 20, (8 << 30) + 5])
def test_the_lanes_cover_every_byte_once(size, cores):
    indexes = sorted(
        index for lane in chunks.chunk_indexes_by_connection(size, cores) for index in lane
    )
    end = 0
    for offset, length in (chunks.chunk_span(size, index) for index in indexes):
        assert offset == end and length > 0
        end += length
    assert end == size


def test_more_cores_give_a_large_image_more_lanes_and_no_lane_mixes_the_stripes():
    few, many = (chunks.chunk_indexes_by_connection(8 << 30, cores) for cores in (2, 64))
    assert (len(few), len(many)) == (2, 16)
    assert all({index % 2 for index in lane} == {n % 2} for n, lane in enumerate(many))
